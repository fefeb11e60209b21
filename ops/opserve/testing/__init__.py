"""Checks for operators, the same that the built-in ones pass."""

from opserve.testing.checks import check_op

__all__ = ["check_op"]
