"""The heavy layers, which have kernels. They have MXNet's names and arguments."""
