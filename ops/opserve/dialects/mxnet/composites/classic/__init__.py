"""MXNet's classic operators, in which no tensor is 0-d."""
