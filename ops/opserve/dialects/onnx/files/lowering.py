"""Rules that spell an operator in ONNX's. A rule is traced, so it may use NumPy and other operators too."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from opserve.base.errors import InvalidGraph
from opserve.dialects.onnx.operators.operator import PREFIX, OnnxOperator
from opserve.expr.nodes import Undecidable
from opserve.operators.function import as_list
from opserve.operators.purposes import meant_to
from opserve.operators.registry import registry
from opserve.operators.shapes import product
from opserve.program.folding import contents_of
from opserve.program.form import Step, Symbol
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import Expanding, Expansion
from opserve.tracing.stand_in import StandIn, as_stand_in
from opserve.tracing.trace import Trace, current_trace

F = TypeVar("F", bound=Callable[..., Any])

LOWEST_OPSET = 18  # that rules may count on
RULES: dict[str, Callable[..., Any]] = {}
COMPLEX, OTHERS = "on complex numbers", "without a rule"  # the keys of two rules for many operators
_MOST_FOLDED = 1024


class Target(NamedTuple):
    opset: int
    sizes: Mapping[Any, tuple[Symbol, int]]  # for a named size, a written tensor and its axis


target: ContextVar[Target] = ContextVar("target")


def exports(*ops: str) -> Callable[[F], F]:
    """Register a rule. It takes the inputs by position, None if absent, and the kwargs that it names.

    It may also name the `whole` step, or its `call` and its `outputs`, which have the specs to give.
    Results are cast.
    """

    def decorate(rule: F) -> F:
        for op in ops:
            if RULES.setdefault(registry.builtins[op].name, rule) is not rule:
                raise ValueError(f"{op} has two ONNX forms")
        return rule

    return decorate


def no_form(reason: str) -> NoReturn:
    raise InvalidGraph(reason)


def emit(op_type: str, /, *inputs: Tensor, output_count: int = 1, **attributes: Any) -> Tensor:
    """Record a node of ONNX's. An input that is None is left out. Gives one stand-in, or a tuple."""
    given = [None if x is None else as_stand_in(x).symbol for x in inputs]
    while given and given[-1] is None:
        given.pop()
    symbols, trace = [x for x in given if x is not None], current_trace()
    absent = tuple(place for place, x in enumerate(given) if x is None)
    kwargs = {key: value for key, value in attributes.items() if value is not None}
    kwargs |= {"opset": target.get().opset, "output_count": output_count, "absent": absent}
    call = trace.bind(registry.builtins[PREFIX + op_type], kwargs, len(symbols))
    assert isinstance(call.own, OnnxOperator)
    is_shaped = all(x.shape is not None and x.dtype is not None for x in symbols)
    found = call.guard(call.own.expand, call.env, symbols).outputs if is_shaped else None
    step = Step(call, [*symbols], [])
    for like in found or [Symbol(None, None)] * output_count:
        step.outputs.append(Symbol(like.shape, like.dtype, step))
    trace.steps.append(step)
    results = tuple(map(StandIn, step.outputs))
    return results[0] if output_count == 1 else results


def lowered(step: Step) -> Expansion:
    """One call as simpler ones, by its rule or its own body. Its `inputs` stand for the step's."""
    call = step.call
    rule = RULES.get(call.operator.name) if call.trusted else None
    if rule is None and isinstance(call.own, Expanding):
        with meant_to("export"):
            expansion: Expansion = call.guard(call.own.expand, call.env, step.inputs)
        if expansion.reason:
            no_form(f"it runs by value: {expansion.reason}")
        if expansion.outputs is None or expansion.wanted:
            no_form("it depends on shapes or values that aren't known; give `shapes` as numbers")
        return _folded(expansion)
    if any(x.shape is None for x in step.outputs):
        no_form("the rank of its result isn't known; give `shapes` as numbers")
    if any(map(is_complex, (*step.reads, *step.outputs))):
        rule = RULES[COMPLEX]
    if all(x.is_static and 0 in (x.shape or ()) for x in step.outputs):  # which not every node may give
        rule = _empty
    symbols = [x and _as_written(x) for x in step.inputs]
    with Trace() as trace:
        inputs = [None if x is None else StandIn.of_input(x) for x in symbols]
        try:
            results = as_list(_apply(rule or RULES[OTHERS], step, inputs))
        except Undecidable as error:
            no_form(f"{error}; give `shapes` as numbers")
        pairs = zip(map(as_stand_in, results), map(_as_written, step.outputs), strict=False)
        outputs = [
            x if like.dtype is None or x.symbol.dtype is None else x.astype(like.dtype, copy=False)
            for x, like in pairs
        ]
        return _folded(Expansion.of(trace, symbols, [x.symbol for x in outputs]))


def _empty(*_: Tensor, outputs: Any) -> list[Tensor]:
    return [np.zeros(x.shape, x.dtype) for x in map(_as_written, outputs)]


def is_complex(value: Any) -> bool:
    return value.dtype is not None and value.dtype.kind == "c"


def _as_written(symbol: Symbol) -> Symbol:
    """A complex tensor is written as a real one, with its two parts along a last axis."""
    if not is_complex(symbol) or symbol.shape is None:
        return symbol
    if symbol.digest is not None and symbol.contents is not None:
        return Trace().constant(np.stack([symbol.contents.real, symbol.contents.imag], -1))
    return Symbol((*symbol.shape, 2), np.zeros((), symbol.dtype).real.dtype)


def _folded(expansion: Expansion) -> Expansion:
    """The expansion, with small results that depend only on constants replaced by constants."""
    kept = []
    for step in expansion.steps:
        is_constant = step.is_pure and step.is_static and all(x.digest for x in step.reads)
        if is_constant and all(x.is_known and _is_small(x) for x in step.outputs):
            for symbol in step.outputs:
                symbol.digest = Trace().constant(np.asarray(contents_of(symbol))).digest
        else:
            kept.append(step)
    return replace(expansion, program=expansion.program and replace(expansion.program, steps=kept))


def _is_small(symbol: Symbol) -> bool:
    return symbol.is_static and int(product(symbol.shape or ())) <= _MOST_FOLDED


def _apply(rule: Callable[..., Any], step: Step, inputs: Sequence[Any]) -> Any:
    call, parameters = step.call, inspect.signature(rule).parameters.values()
    offered = {**call.kwargs, "call": call, "outputs": step.outputs, "whole": step}
    keywords = {x.name: offered[x.name] for x in parameters if x.kind == x.KEYWORD_ONLY}
    others = call.kwargs if any(x.kind == x.VAR_KEYWORD for x in parameters) else {}
    return rule(*inputs, **others | keywords)
