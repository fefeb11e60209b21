"""Graphs of operators: their structure, shapes and gradients, and a plain way to run them."""
