"""A function's loops and branches, rewritten so that a trace can take both sides, or one turn for all.

`break`, `continue` and `return` become flags, which guard what would have been skipped. Then each `if` and
each loop asks a *frame*, which reaches the function's variables through the cells of a closure.
"""

import ast
import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

HOOKS = "\0hooks"  # a constant that stands for them until the code is compiled
OURS = "\0"  # begins every name that is added
RESULT, _DONE, _FRAME = f"{OURS}result", f"{OURS}done", f"{OURS}frame"
_MADE, _ITEM = f"{OURS}made", f"{OURS}item"
DRAINING = (sum, max, min, list, math.fsum)

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LEFT_ALONE = (ast.Try, ast.TryStar, ast.Match, ast.Yield, ast.YieldFrom, ast.Await, ast.Global)
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)
_DRAINING = [x.__name__ for x in DRAINING]
_LAZY = (
    "range",
    "enumerate",
    "zip",
    "reversed",
    "product",
    "pairwise",
    "combinations",
    "ndindex",
    "ndenumerate",
)


def hook(name: str, *arguments: ast.expr, of: ast.expr | None = None) -> ast.Call:
    return ast.Call(ast.Attribute(of or ast.Constant(HOOKS), name, ast.Load()), [*arguments], [])


def is_hook(call: ast.Call) -> bool:
    match call.func:
        case ast.Attribute(ast.Constant(name) | ast.Name(name)):
            return name in (HOOKS, _FRAME)
    return False


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _set(name: str, value: Any) -> ast.stmt:
    return ast.Assign(
        [ast.Name(name, ast.Store())], value if isinstance(value, ast.expr) else ast.Constant(value)
    )


def _later(value: ast.expr) -> ast.expr:
    """Its parameter tells it from the user's own lambdas."""
    return ast.Lambda(ast.arguments([], [], ast.arg(OURS), [], [], None, []), value)


def _frame(name: str, *arguments: Any) -> Any:
    given = (x if isinstance(x, ast.expr) else ast.Constant(x) for x in arguments)
    return hook(name, *given, of=_load(_FRAME))


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """In the order in which they run, and without those of inner scopes."""
    for node in nodes:
        yield node
        if isinstance(node, ast.Assign | ast.For):
            first = node.value if isinstance(node, ast.Assign) else node.iter
            yield from _own_nodes([first, *(x for x in ast.iter_child_nodes(node) if x is not first)])
        elif not isinstance(node, _SCOPES):
            yield from _own_nodes(ast.iter_child_nodes(node))


def _names(nodes: Iterable[ast.AST]) -> list[ast.Name]:
    return [x for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)]


def _join_truths(test: ast.expr) -> None:
    """`stack and stack[-1] < x` may be a list or a bool, but a test needs only its truth."""
    if isinstance(test, ast.BoolOp):
        for operand in test.values:
            _join_truths(operand)
        test.values = [ast.copy_location(hook("truth", x), x) for x in test.values]


class _Expressions(ast.NodeTransformer):
    def generic_visit(self, node: Any) -> Any:
        is_movable = not (
            isinstance(node, ast.expr) and any(isinstance(x, ast.NamedExpr) for x in ast.walk(node))
        )
        if not is_movable or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return node
        if isinstance(node, ast.If | ast.While | ast.IfExp | ast.Assert):
            _join_truths(node.test)
        super().generic_visit(node)
        return ast.copy_location(self._lowered(node), node) if isinstance(node, ast.expr) else node

    def _lowered(self, node: ast.expr) -> Any:
        match node:
            case ast.IfExp(test, body, orelse):
                return hook("choose", test, _later(body), _later(orelse))
            case ast.UnaryOp(ast.Not(), operand):
                return hook("negation", operand)
            case ast.BoolOp(op, [first, *rest]):
                second = rest[0] if len(rest) == 1 else self._lowered(ast.BoolOp(op, rest))
                return hook("both" if isinstance(op, ast.And) else "either", first, _later(second))
            case ast.Compare(left, [op, *ops], [middle, *rest]) if ops and isinstance(middle, ast.Name):
                second = self._lowered(ast.Compare(_load(middle.id), ops, rest))
                return hook("both", ast.Compare(left, [op], [middle]), _later(second))
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [right]):
                return ast.Compare(hook("comparable", left), [op], [hook("comparable", right)])
            case (
                ast.List(_, ast.Load())
                | ast.Call(ast.Name("list"))
                | ast.BinOp(ast.Call(args=[ast.List(), _]), ast.Mult())
            ) if not hasattr(node, "is_hooked"):
                node.is_hooked = True  # type: ignore[union-attr]  # a lambda's body is visited twice
                return hook(
                    "new_list", node, ast.Constant(f"{node.lineno}:{node.col_offset}-{node.end_col_offset}")
                )
        return node


class _Comprehensions(ast.NodeTransformer):
    """A comprehension becomes a call of a function, which has it as a loop too, for many items.

    So does a generator or a `map` that is given straight to a function that takes all of it.
    """

    def __init__(self, takes_lists: bool = True) -> None:
        self.functions: list[ast.stmt] = []
        self._takes_lists = takes_lists  # or only those that are given to such a function

    def generic_visit(self, node: Any) -> Any:
        return node if isinstance(node, (*_SCOPES, *_COMPREHENSIONS)) else super().generic_visit(node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        if not self._takes_lists or node.generators[1:] or not _can_be_copied(node):
            return node
        items, node.generators[0].iter = node.generators[0].iter, _load(OURS)
        return self._called(node, items, copy.deepcopy(node), _load(_MADE), [])

    def visit_Call(self, node: Any) -> Any:
        name = _name_of(node.func)
        if name not in _DRAINING or not node.args or node.keywords or not _can_be_copied(node):
            return self.generic_visit(node)
        twin: Any
        match node.args[0]:
            case ast.GeneratorExp(_, [first, *_]) | ast.ListComp(_, [first, *_]):
                items, first.iter = first.iter, _load(OURS)
                twin, callees = copy.deepcopy(node.args[0]), [node.func]
            case ast.Call(ast.Name("map") as mapping, [function, items], []) if (
                _name_of(function) and type(items) is not ast.Starred
            ):
                node.args[0].args[1], callees = _load(OURS), [node.func, mapping]
                each = ast.comprehension(ast.Name(_ITEM, ast.Store()), _load(OURS), [], 0)
                twin = ast.ListComp(ast.Call(copy.deepcopy(function), [_load(_ITEM)], []), [each])
            case _:
                return self.generic_visit(node)
        (drained := copy.deepcopy(node)).args[0] = _load(_MADE)
        return self._called(node, items, twin, drained.args[0] if name == "list" else drained, callees)

    def _called(self, node: ast.expr, items: ast.expr, twin: Any, result: ast.expr, callees: Any) -> ast.expr:
        items, inner = self.visit(items), _Comprehensions(takes_lists=False)
        append = ast.Attribute(_load(_MADE), "append", ast.Load())
        turn: ast.stmt = ast.Expr(ast.Call(append, [twin.elt], []))
        for clause in reversed(twin.generators):
            for test in reversed(clause.ifs):
                turn = ast.If(test, [turn], [])
            turn = ast.copy_location(ast.For(clause.target, clause.iter, [turn], []), node)
        turn = inner.visit(ast.fix_missing_locations(turn))
        body = [
            ast.If(hook("are_few", _load(OURS), *copy.deepcopy(callees)), [ast.Return(node)], []),
            *inner.functions,
            _set(_MADE, ast.copy_location(ast.List([], ast.Load()), node)),
            turn,
            ast.Return(result),
        ]
        name = f"{OURS}list{len(self.functions)}"
        function = ast.FunctionDef(name, ast.arguments([], [ast.arg(OURS)], None, [], [], None, []), body, [])
        self.functions.append(ast.fix_missing_locations(ast.copy_location(function, node)))
        return ast.copy_location(ast.Call(_load(name), [_lazily(items)], []), node)


def _can_be_copied(node: ast.expr) -> bool:
    return not any(isinstance(x, ast.NamedExpr | ast.Lambda) for x in ast.walk(node))


def _name_of(function: ast.expr) -> str | None:
    """If it may be looked up more than once."""
    match function:
        case ast.Name(name) | ast.Attribute(ast.Name(), name):
            return name
    return None


class _Statements:
    def __init__(self, function: ast.FunctionDef) -> None:
        self._uses, self._serial = _names(function.body), itertools.count()
        self._shared = {name for x in function.body if isinstance(x, ast.Nonlocal) for name in x.names}
        self._loops: list[tuple[str, str]] = []  # each one's flags, for skipping a turn and for stopping

    def block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        """What follows a statement that may jump is done only if it hasn't."""
        lowered: list[ast.stmt] = []
        for at, statement in enumerate(statements):
            may_jump, rest = _may_jump(statement), statements[at + 1 :]
            lowered += (ast.copy_location(x, statement) for x in self._statement(statement))
            if may_jump and rest:
                flag, dead = self._loops[-1][0] if self._loops else _DONE, self._dead(rest)
                return lowered + _branch(_load(flag), [], self.block(rest), dead)
        return lowered

    def _dead(self, statements: Sequence[ast.stmt]) -> tuple[str, ...]:
        """Names that seem to be of no use outside these. To read one there after all is refused."""
        inside, firsts = set(map(id, _names(statements))), dict[str, bool]()
        for node in _own_nodes(statements):
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                firsts.setdefault(node.target.id, False)
            elif isinstance(node, ast.Name):
                firsts.setdefault(node.id, isinstance(node.ctx, ast.Store))
        outside = {x.id for x in self._uses if id(x) not in inside} | self._shared
        return tuple(name for name, is_stored in firsts.items() if is_stored and name not in outside)

    def _statement(self, node: ast.stmt) -> list[Any]:
        match node:
            case ast.Continue():
                return [_set(self._loops[-1][0], True)]
            case ast.Break():
                return [_set(flag, True) for flag in self._loops[-1]]
            case ast.Return(value):
                return [
                    _set(RESULT, value),
                    *(_set(x, True) for x in (_DONE, *itertools.chain(*self._loops))),
                ]
            case ast.Raise(error) if error:
                return [ast.Expr(hook("fail", _later(error)))]
            case ast.Assert(test, message):
                error = ast.Call(_load("AssertionError"), [message] if message else [], [])
                return _branch(test, [], [ast.Expr(hook("fail", _later(error)))], ())
            case ast.If(test, body, orelse):
                dead = self._dead([node])
                return _branch(test, self.block(body), self.block(orelse), dead)
            case ast.With():
                node.body = self.block(node.body)
            case ast.For() | ast.While():
                return self._loop(node)
        return [node]

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        skip, stop, turn, test = (f"{OURS}{x}{next(self._serial)}" for x in ("skip", "stop", "turn", "test"))
        dead = (*self._dead([node]), skip, turn)
        self._loops.append((skip, stop))
        body = [_set(skip, False), *self.block(node.body)]
        self._loops.pop()
        if isinstance(node, ast.For):
            turns = _frame("each", _lazily(node.iter), stop, dead)
            body.insert(0, ast.Assign([node.target], _load(turn)))
        else:  # its turns are by turns for the test and for the body
            turns, testing = _frame("whilst", test, stop, dead), [_set(test, hook("truth", node.test))]
            body = [ast.If(_load(turn), body, _branch(_load(stop), [], testing, ()))]
        loop = ast.For(ast.Name(turn, ast.Store()), turns, body, [])
        otherwise = _branch(_load(stop), [], self.block(node.orelse), ()) if node.orelse else []
        flags = (
            (skip, False),
            (stop, False),
            (test, True),
            (turn, None),
        )  # the same after it, so none is carried
        return [*itertools.starmap(_set, flags), loop, *otherwise, *itertools.starmap(_set, flags)]


def _may_jump(node: ast.AST, is_in_loop: bool = False) -> bool:
    if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not is_in_loop):
        return True
    if isinstance(node, ast.For | ast.While):
        return any(_may_jump(x, True) for x in node.body) or any(
            _may_jump(x, is_in_loop) for x in node.orelse
        )
    return not isinstance(node, _SCOPES) and any(_may_jump(x, is_in_loop) for x in ast.iter_child_nodes(node))


def _branch(test: ast.expr, body: list[ast.stmt], orelse: list[ast.stmt], dead: tuple[str, ...]) -> list[Any]:
    return [
        ast.If(_frame("then", test, dead), body or [ast.Pass()], []),
        ast.If(_frame("otherwise"), orelse or [ast.Pass()], []),
        ast.Expr(_frame("join")),
    ]


def _lazily(items: ast.expr) -> Any:
    """`enumerate(zip(a, b))` and the like, as something that a traced number can index."""
    match items:
        case ast.Call(function, arguments, keywords) if _name_of(function) in _LAZY:
            return ast.Call(hook("lazy", function), [*map(_lazily, arguments)], keywords)
    return items


def lower(function: ast.FunctionDef | ast.Lambda) -> None:
    """In place. One with a statement whose jumps can't be flags keeps Python's own control flow."""
    if isinstance(function, ast.Lambda):
        function.body = _Expressions().visit(function.body)
        return
    own = [*_own_nodes(function.body)]
    if any(isinstance(node, _LEFT_ALONE) for node in own):
        return
    if not function.name.startswith(OURS):
        comprehensions = _Comprehensions()
        body = [*map(comprehensions.visit, function.body)]
        function.body = [*comprehensions.functions, *body]
    function.body = [*map(_Expressions().visit, function.body)]
    if any(isinstance(node, ast.If | ast.For | ast.While | ast.Assert | ast.Raise) for node in own):
        done = ast.Constant(True) if _never_ends(function.body[-1]) else _load(_DONE)
        body = _Statements(function).block(function.body)
        names = {x.id for x in _names(body)} - {_FRAME, "super"}
        cells = _later(ast.Tuple([*map(_load, sorted({*names, RESULT, _DONE}))], ast.Load()))
        declared = [x for x in own if isinstance(x, ast.Nonlocal)]
        start = [_set(_FRAME, hook("frame", cells)), _set(RESULT, None), _set(_DONE, False)]
        function.body = [*declared, *start, *_without(declared, body), ast.Return(_frame("result", done))]


def _never_ends(last: ast.stmt) -> bool:
    """Whether nothing after this statement could run."""
    match last:
        case ast.While(ast.Constant(test), body):
            return bool(test) and not any(isinstance(x, ast.Break) for x in _own_nodes(body))
    return isinstance(last, ast.Return | ast.Raise)


def _without(statements: Sequence[ast.stmt], body: list[ast.stmt]) -> list[ast.stmt]:
    return [x for x in body if x not in statements]
