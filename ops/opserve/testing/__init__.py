"""Checks for operators, the same that the built-in ones pass."""

from opserve.testing.checks import check_op, tier_of
from opserve.testing.tiers import Tier

__all__ = ["Tier", "check_op", "tier_of"]
