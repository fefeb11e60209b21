"""A user's `if`, `for` and `while` on traced values, as `np::branch` and `np::loop`."""
