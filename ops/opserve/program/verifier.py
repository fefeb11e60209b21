"""What holds of every program. The tests check it after each transform."""

import functools
from collections.abc import Callable
from typing import ParamSpec

from opserve.base.specs import fits
from opserve.expr.nodes import PrimExpr, Var, variables
from opserve.expr.sizes import is_given
from opserve.operators.solver import has_holes
from opserve.program.form import Program, Step, Symbol
from opserve.program.printing import printed
from opserve.program.routines import Routine

P = ParamSpec("P")

after_transforms: list[Callable[[Program], None]] = []


class Malformed(AssertionError):
    """A fault of opserve's own."""


def transform(function: Callable[P, Program]) -> Callable[P, Program]:
    """Marks a function that makes a program, which is then shown to `after_transforms`."""

    @functools.wraps(function)
    def checked(*arguments: P.args, **options: P.kwargs) -> Program:
        program = function(*arguments, **options)
        for check in after_transforms:
            check(program)
        return program

    return checked


def verify(program: Program) -> None:
    """Each symbol and size is defined once, before its use, and each step gives what its shape rule says."""

    def require(holds: object, problem: str, step: Step | None = None) -> None:
        if not holds:
            raise Malformed(
                f"{step.call.operator.name + ' ' if step else ''}{problem}, in\n{printed(program)}"
            )

    defined, sizes = set[Symbol](), set[Var]()

    def define(symbols: list[Symbol], step: Step | None = None) -> None:
        require(
            defined.isdisjoint(symbols) and len({*symbols}) == len(symbols), "defines a symbol again", step
        )
        defined.update(symbols)
        for size in (size for x in symbols for size in x.shape or () if isinstance(size, PrimExpr)):
            sizes.update(variables(size))

    define([*program.inputs.values(), *program.constants])
    for step in program.steps:
        call = step.call
        require(defined.issuperset(step.reads), "reads a symbol that isn't defined", step)
        unbound = {
            x for size in step.expressions for x in variables(size) if not (has_holes(x) or is_given(x))
        } - sizes
        require(not unbound, f"reads the sizes {unbound}, which nothing has", step)
        require(len(step.inputs) == len(call.inputs), "has the wrong number of inputs", step)
        require(len(step.outputs) - len(call.outputs) in (0, len(call.aux)), "has other outputs", step)
        if step.is_static and (call.trusted or isinstance(call, Routine)):
            for symbol, (shape, dtype) in zip(step.results, call.expect(step.inputs, False), strict=True):
                is_right = fits(symbol.shape, shape) and dtype in (symbol.dtype, None)
                require(is_right or not symbol.is_static, f"gives {dtype} {shape}", step)
        for body in getattr(call, "bodies", ()):
            verify(body)
        define(step.outputs, step)
    require(defined.issuperset(program.results), "a result isn't defined")
