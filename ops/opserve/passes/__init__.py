"""The driver, patterns, and the passes that know no format."""
