"""Operators that read or write where a tensor of indices says."""
