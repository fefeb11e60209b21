"""Text to expression. Python's parser finds the structure; nothing is ever evaluated."""

import ast
import math
import sys
import warnings
from collections.abc import Collection
from functools import lru_cache, reduce

from opserve.base.errors import InvalidInput, TooLarge, excerpt, unknown_name
from opserve.expr.algebra import apply, is_integer
from opserve.expr.functions import FUNCTIONS, SYNONYMS, operand_count
from opserve.expr.nodes import FLOAT, MAX_DEPTH, FloatImm, IntImm, PrimExpr, Var

MAX_LENGTH = 4096

_SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
_CONSTANTS = {"pi": math.pi, "e": math.e}


def parse(text: str) -> PrimExpr:
    """The simplified expression that `text` spells. Its names stand for integers."""
    return _Parser(text, None).parse()


def parse_formula(text: str, names: Collection[str]) -> PrimExpr:
    """A floating-point expression that may use the given names only."""
    return _Parser(text, names).parse()


@lru_cache(maxsize=1024)
def parse_dimension(text: str) -> PrimExpr:
    dimension = parse(text)
    if not is_integer(dimension):
        raise InvalidInput(f"the dimension {excerpt(text)} is not an integer; use + - * // % min max")
    return dimension


class _Parser:
    def __init__(self, text: str, formula_names: Collection[str] | None) -> None:
        self.text, self.formula_names = text, formula_names
        self.indent = len(text) - len(text.lstrip())

    def parse(self) -> PrimExpr:
        if len(self.text) > MAX_LENGTH:
            raise TooLarge(f"an expression has {len(self.text):,} characters; the limit is {MAX_LENGTH:,}")
        line = "".join(" " if character.isspace() else character for character in self.text).strip()
        for column, character in enumerate(line):
            if not " " <= character <= "~" or character in "#'\"\\":
                raise self.error(column, f"unexpected {character!r}")
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(line, mode="eval")
        except SyntaxError as error:
            if "nested" in error.msg:
                raise self.too_deep() from None
            raise self.error((error.offset or len(line) + 1) - 1, error.msg) from None
        except (RecursionError, MemoryError):
            raise self.too_deep() from None
        return self.convert(tree.body, 1)

    def error(self, column: int, problem: str) -> InvalidInput:
        return InvalidInput(f"{problem} at position {self.indent + column + 1} of {excerpt(self.text)}")

    def too_deep(self) -> TooLarge:
        return TooLarge(f"an expression is nested more than {MAX_DEPTH} levels deep")

    def convert(self, node: ast.expr, depth: int) -> PrimExpr:
        if depth > MAX_DEPTH:
            raise self.too_deep()

        def call(function: str, *operands: ast.expr) -> PrimExpr:
            converted = [self.convert(operand, depth + 1) for operand in operands]
            try:
                if function in ("min", "max"):
                    return reduce(lambda left, right: apply(function, left, right), converted)
                return apply(function, *converted)
            except InvalidInput as error:
                raise self.error(node.col_offset, str(error)) from None

        match node:
            case ast.Constant(value=int(value)) if self.formula_names is None and type(value) is int:
                return IntImm(value)
            case ast.Constant(value=int(value) | float(value)) if type(value) is not bool:
                return FloatImm(value if value <= sys.float_info.max else math.inf)
            case ast.Name():
                return self.name(node)
            case ast.UnaryOp(op=ast.UAdd()):
                return self.convert(node.operand, depth + 1)
            case ast.UnaryOp(op=ast.USub()):
                return call("neg", node.operand)
            case ast.BinOp(op=ast.BitXor()):
                raise self.error(node.left.end_col_offset or 0, "a power is written **, not ^,")
            case ast.BinOp(op=symbol) if type(symbol) in _SYMBOLS:
                return call(_SYMBOLS[type(symbol)], node.left, node.right)
            case ast.Compare(ops=[comparison]) if type(comparison) in _SYMBOLS:
                return call(_SYMBOLS[type(comparison)], node.left, node.comparators[0])
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                return call(self.function(name, node), *node.args)
        raise self.error(node.col_offset, "unsupported syntax")

    def name(self, node: ast.Name) -> PrimExpr:
        if self.formula_names is None:
            return Var(node.id)
        if node.id in self.formula_names:
            return Var(node.id, FLOAT)
        if node.id in _CONSTANTS:
            return FloatImm(_CONSTANTS[node.id])
        raise self.error(node.col_offset, unknown_name("argument or kwarg", node.id, self.formula_names))

    def function(self, name: str, node: ast.Call) -> str:
        function = SYNONYMS.get(name, name)
        if function not in FUNCTIONS:
            raise self.error(node.col_offset, unknown_name("function", name, FUNCTIONS))
        wanted, given = operand_count(function), len(node.args)
        if given != wanted and not (function in ("min", "max") and given > wanted):
            raise self.error(node.col_offset, f"{name} takes {wanted} operand(s), got {given}")
        return function
