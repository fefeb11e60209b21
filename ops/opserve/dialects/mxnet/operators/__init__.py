"""MXNet's operators, a module for each family."""
