"""Expressions: symbolic dimensions, and the formulas that operators can be made from."""

from opserve.expr.nodes import Expr, FloatImm, IntImm, PrimExpr, Var
from opserve.expr.parser import parse

__all__ = ["Expr", "FloatImm", "IntImm", "PrimExpr", "Var", "parse"]
