"""The operator interface, and the machinery that checks every call through it."""
