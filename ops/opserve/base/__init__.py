"""What every other folder builds on: arrays, errors, limits, text and files."""
