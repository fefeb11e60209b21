"""Operators that move elements without computing on them. They return views wherever one will do."""
