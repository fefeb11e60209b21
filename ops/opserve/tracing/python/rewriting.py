"""A user's function, compiled again from its source so that it asks `hooks` before it acts.

The copy has the original's globals, closure and line numbers. Nothing of the original changes.
"""

from __future__ import annotations

import ast
import copy
import linecache
import warnings
from collections import Counter
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from opserve.tracing.python.captures import codes_in
from opserve.tracing.python.statements import HOOKS, OURS, hook, is_hook, lower

_FUTURES = annotations.compiler_flag
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.MatMult: "matmul",
    ast.Pow: "pow",
}  # fmt: skip


class _Rewriter(ast.NodeTransformer):
    def __init__(self, lowers: bool) -> None:
        self._lowers = lowers

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.Lambda) -> ast.AST:
        if self._lowers:
            lower(node)
        return self.generic_visit(node)

    visit_Lambda = visit_FunctionDef

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.pattern | ast.arg):  # a call isn't allowed in one, or no use in the other
            return node
        new = super().visit(node)
        return ast.copy_location(new, node) if isinstance(new, ast.AST) else new

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return hook("seen", node) if isinstance(node.ctx, ast.Load) else node

    def visit_Subscript(self, node: ast.Subscript | ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        is_read = isinstance(node.ctx, ast.Load)
        node.value = node.value if is_read else hook("changing", node.value)
        if self._lowers and isinstance(node, ast.Subscript):
            node.value = hook("subscripted", node.value)
        return hook("seen", node) if is_read else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if isinstance(node.ctx, ast.Load) and not node.attr.startswith("__"):  # the compiler renames those
            return hook("attribute", self.visit(node.value), ast.Constant(node.attr))
        return self.visit_Subscript(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if is_hook(node):
            node.args = [*map(self.visit, node.args)]
            return node
        self.generic_visit(node)
        node.func = hook("call", node.func)
        return hook("seen", node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        name = _OPERATORS.get(type(node.op))
        return hook("binary", ast.Constant(name), node.left, node.right) if name else node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        self.generic_visit(node)
        if isinstance(node.target, ast.Name):
            node.value = hook("added_to", ast.Name(node.target.id, ast.Load()), node.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ops[0], ast.Is | ast.IsNot):
            other = node.comparators[0]
            if type(getattr(other, "value", 0)) is bool:
                node.left = hook("told_apart", node.left)
            elif self._lowers and len(node.ops) == 1 and not isinstance(other, ast.Constant):
                same = hook("identical", node.left, other)
                return same if isinstance(node.ops[0], ast.Is) else ast.UnaryOp(ast.Not(), same)
        return node

    def visit_Match(self, node: ast.Match) -> ast.stmt:
        self.generic_visit(node)
        if any(isinstance(x, ast.MatchClass | ast.MatchSingleton) for x in ast.walk(node)):
            node.subject = hook("told_apart", node.subject)
        return node

    def visit_Try(self, node: ast.Try) -> ast.stmt:
        self.generic_visit(node)
        if node.handlers:
            node.body = [ast.With([ast.withitem(hook("trying"))], node.body)]
        return node

    def visit_For(self, node: ast.For) -> ast.stmt:
        self.generic_visit(node)
        node.iter = hook("counted", node.iter)
        return node


def rewritten(function: FunctionType, hooks: Any, lowers: bool) -> FunctionType | None:
    """With `lowers`, its loops and branches ask too. None if its source is gone, or has been edited."""
    original = function.__code__
    linecache.lazycache(original.co_filename, function.__globals__)
    if (code := _rewritten_code(original, original.co_filename, hooks, lowers)) is None:
        return None
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells.get(name, CellType()) for name in code.co_freevars)
    twin = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def is_rewritten(function: FunctionType) -> bool:
    return function.__code__.co_consts[-1:] == (HOOKS,)


@lru_cache(maxsize=4096)
def _rewritten_code(code: CodeType, filename: str, hooks: Any, lowers: bool) -> CodeType | None:
    linecache.checkcache(filename)
    body = _statements("".join(linecache.getlines(filename)))
    statement = next((x for x in body if code.co_firstlineno <= (x.end_lineno or 0)), None)
    if statement is None:
        return None
    flags = code.co_flags & _FUTURES
    # A notebook compiles each statement alone, which gives other instructions than a module does.
    for statements in body, (statement,):
        if key := _keys(_compiled(statements, filename, flags)).get(code):
            twins = _keys(_compiled((_Rewriter(lowers).visit(copy.deepcopy(statement)),), filename, flags))
            return next((_with_hooks(twin, hooks) for twin, own in twins.items() if own == key), None)
    return None


@lru_cache(maxsize=32)
def _statements(source: str) -> tuple[ast.stmt, ...]:
    try:
        return tuple(ast.parse(source).body)
    except (SyntaxError, ValueError):  # the file is being edited, or isn't Python
        return ()


@lru_cache(maxsize=32)
def _compiled(statements: tuple[ast.stmt, ...], filename: str, flags: int) -> Any:
    module = ast.fix_missing_locations(ast.Module([*statements], []))
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # the user has had them once
        return compile(module, filename, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def _keys(module: CodeType) -> dict[CodeType, tuple[str, int, int]]:
    """What tells a function from the others in its file, before and after rewriting."""
    keys, counts = {}, Counter[tuple[str, int]]()
    for code in (x for x in codes_in(module) if OURS not in x.co_varnames):
        counts[place := (code.co_name, code.co_firstlineno)] += 1
        keys[code] = (*place, counts[place])
    return keys


def _with_hooks(code: CodeType, hooks: Any) -> CodeType:
    """One more constant marks it as rewritten."""

    def constant(x: Any) -> Any:
        return _with_hooks(x, hooks) if isinstance(x, CodeType) else hooks if x == HOOKS else x

    return code.replace(co_consts=(*map(constant, code.co_consts), HOOKS))
