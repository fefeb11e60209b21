"""Operators that are written in terms of others, and those that hold graphs."""
