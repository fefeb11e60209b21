"""Tensor operators, their gradients, and MXNet's graphs."""

from opserve import expr, library
from opserve.errors import InvalidInput, OpserveError
from opserve.operators.base import EnvArguments, Operator
from opserve.operators.function import op
from opserve.operators.registry import register
from opserve.operators.resources import Random, TempSpace
from opserve.operators.schema import Aux

__all__ = [
    "Aux",
    "EnvArguments",
    "InvalidInput",
    "Operator",
    "OpserveError",
    "Random",
    "TempSpace",
    "expr",
    "library",
    "op",
    "register",
]
