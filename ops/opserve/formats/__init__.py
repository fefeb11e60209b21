"""Bytes to objects and back: MXNet's two model files, and the wire."""
