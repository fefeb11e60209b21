"""Compiled twins of library operators. The planner chooses them; tests hold each to its reference."""
