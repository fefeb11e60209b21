"""Symbols, parameters and checkpoints."""
