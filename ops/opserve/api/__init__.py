"""The public functions and classes, and the list of the built-ins."""
