"""Jacobians and Hessians: a derivative, mapped over unit vectors a few at a time."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.progress import reporting
from opserve.base.specs import Spec
from opserve.execution.question import Question
from opserve.execution.rows import in_chunks, reserved, rows_at_once
from opserve.execution.runner import Vet
from opserve.operators.differences import is_floating
from opserve.program.form import Program, Symbol
from opserve.wire.calling import Blocks, Outcome, distinct

Symbols = Mapping[str, Symbol]


def jacobian(forward: Question, wrt: tuple[str, ...], vet: Vet) -> Outcome:
    """By output, then by input. It is computed by rows or by columns, whichever are fewer."""
    program = forward.stage.whole
    outputs = dict(zip(distinct(forward.stage.names), forward.results, strict=True))
    ys, xs = {name: y for name, y in outputs.items() if is_floating(y)}, {x: forward.input(x) for x in wrt}
    blocks = _zeros(ys, xs, forward.results, vet, "for its Jacobian")

    def by_rows(units: dict[str, Array]) -> Question:
        return forward.anew().backward(wrt, [*map(units.get, outputs)], has_rows=True).last(len(wrt))

    def by_columns(units: dict[str, Array]) -> Question:
        return forward.anew().along(units, has_rows=True).last(len(outputs))

    with reporting(None):  # what is reported is the rows or columns
        outcome = forward.answer()
    if _size(ys) <= _size(xs) and _suits_reverse_mode(program, [*ys.values(), *xs.values()]):
        _fill(blocks, ys, by_rows, wrt, are_rows=True)
    else:
        _fill(blocks, xs, by_columns, [*outputs], are_rows=False)
    return replace(outcome, jacobian={name: blocks.get(name, {}) for name in outputs})


def hessian(forward: Question, wrt: tuple[str, ...], out_grads: Sequence[Any] | None, vet: Vet) -> Outcome:
    """`[a][b]` is the derivative of a's gradient by b."""

    def by_columns(units: dict[str, Array]) -> Question:
        gradients = forward.anew().backward(wrt, out_grads).last(len(wrt))
        return gradients.along(units, has_rows=True).last(len(wrt))

    xs = {name: forward.input(name) for name in wrt}
    _fill(blocks := _zeros(xs, xs, [], vet, "for its Hessian"), xs, by_columns, wrt, are_rows=False)
    return Outcome([], forward.stage.names, seed=forward.reached.seed, hessian=blocks)


def _size(symbols: Symbols) -> int:
    return sum(math.prod(x.shape) for x in symbols.values())


def _suits_reverse_mode(program: Program, ends: Sequence[Symbol]) -> bool:
    """A loss head's backward isn't its output's derivative, and differences are taken an input at a time."""
    is_real = all(x.dtype is not None and x.dtype.kind == "f" for x in ends)
    return is_real and not any(step.call.is_approximate or step.call.is_loss_head for step in program.steps)


def _zeros(ys: Symbols, xs: Symbols, beside: Sequence[Symbol], vet: Vet, purpose: str) -> Blocks:
    pairs = itertools.product(ys.values(), xs.values())
    specs = [Spec((*y.shape, *x.shape), np.result_type(y.dtype, x.dtype)) for y, x in pairs]
    blocks = iter(reserved(specs, lambda results: vet([*beside, *results]), purpose))
    return {row: {column: next(blocks) for column in xs} for row in ys}


def _fill(
    blocks: Blocks,
    basis: Symbols,
    ask: Callable[[dict[str, Array]], Question],
    results: Sequence[str],
    are_rows: bool,
) -> None:
    """Each unit vector is one element of one tensor of `basis`. Its results are a row, or else a column."""
    spans, total = {}, 0
    for name, x in basis.items():
        spans[name] = range(total, total := total + math.prod(x.shape))

    def for_units(chunk: range) -> Question:
        units = {}
        for name, x in basis.items():
            flat = np.eye(len(chunk), len(spans[name]), chunk.start - spans[name].start, x.dtype)
            units[name] = flat.reshape(len(chunk), *x.shape)
        return ask(units)

    def compute(chunk: range) -> Outcome:
        return for_units(chunk).answers(range(len(chunk)), {})

    held = [block for row in blocks.values() for block in row.values()]
    most = rows_at_once(for_units(range(0)), held)
    for chunk, part in in_chunks(total, most, compute) if any(x.size for x in held) else ():
        for name, span in spans.items():
            low, high = max(chunk.start, span.start), min(chunk.stop, span.stop)
            for other, found in zip(results, part.outputs, strict=True):
                if low < high and (are_rows or other in blocks):
                    block = blocks[name][other] if are_rows else blocks[other][name]
                    matrix = block.reshape(len(span), -1) if are_rows else block.reshape(-1, len(span)).T
                    own = found.reshape(len(chunk), -1)[low - chunk.start : high - chunk.start]
                    matrix[low - span.start : high - span.start] = own
