"""Regular expressions in RE2's syntax. Python's own read some differently, and may take exponential time."""
