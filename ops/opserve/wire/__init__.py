"""Requests and replies, and how graphs are called: what the client and the server share."""
