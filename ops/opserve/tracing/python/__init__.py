"""Following a user's Python: what it calls, what it has captured, and its loops and branches."""
