"""One question for many rows: at once where all have one program, in chunks where they are large."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace

import numpy as np

from opserve.base.arrays import Array, is_text, placeholder, shown
from opserve.base.errors import InvalidInput, ShapeMismatch, TooLarge, excerpt, note_fallback, unknown_name
from opserve.base.limits import limits
from opserve.base.progress import Progress, reporting
from opserve.base.specs import Spec, byte_count
from opserve.execution.question import Question
from opserve.execution.runner import Vet
from opserve.expr.sizes import filled
from opserve.operators.resources import MAX_SEED, choose_seed
from opserve.wire.calling import Outcome

_CHUNK_BYTES = 256 << 20  # of values, for the rows that are computed together
_ROWS_APART = 0x9E3779B97F4A7  # so that the rows of one seed aren't those of the next


class Rows:
    """The inputs that are `mapped`, and what each row draws from.

    That is its own of `seeds`, if given. Where no input has rows, all draw as one call with `seed` does.
    """

    def __init__(
        self,
        inputs: Mapping[str, Array],
        mapped: Sequence[str],
        seed: int | None,
        seeds: Sequence[int] | None,
    ) -> None:
        for name in mapped:
            if name not in inputs:
                raise InvalidInput(f"mapped: {unknown_name('input', name, inputs)}")
            if not inputs[name].ndim:
                raise ShapeMismatch(
                    f"{excerpt(name)} is mapped, so it needs a first axis of rows; or else make it shared"
                )
        self._inputs, self._seed, self._seeds = {x: inputs[x] for x in mapped}, choose_seed(seed), seeds
        _count(self._inputs)

    def _seed_of(self, row: int) -> int:
        if self._seeds:
            return self._seeds[row]
        return (self._seed * _ROWS_APART + row) % MAX_SEED if self._inputs else self._seed

    def _inputs_of(self, row: int) -> dict[str, Array]:
        """Without any row, a blank one tells the results' shapes."""
        return {name: x[row, ...] if len(x) else _blank(x) for name, x in self._inputs.items()}

    def answer(
        self, ask: Callable[[dict[str, Array], int], Question], before: Mapping[str, Array], vet: Vet
    ) -> Outcome:
        """`ask` takes a row's inputs and its seed. `before` has the states, for rows that leave them."""
        question = ask(self._inputs_of(0), self._seed_of(0))
        given: dict[str, Sized] = self._inputs | question.rows
        if (count := _count(given if self._seeds is None else given | {"seeds": self._seeds})) is None:
            raise InvalidInput("nothing is mapped, so there are no rows")
        specs = [Spec((count, *x.shape), x.dtype) for x in question.results]
        stacks = reserved(specs, vet, f"for the results of {count:,} rows")

        def at_once(span: range) -> Outcome:
            return question.answers(span, self._inputs, self._seed_of(span.start))

        def in_turn(span: range) -> Outcome:
            row = span.start
            alone = (ask(self._inputs_of(row), self._seed_of(row)) if row else question).answer(row)
            aux = {name: x[None] for name, x in alone.aux.items()}
            return replace(alone, outputs=[x[None] for x in alone.outputs], aux=aux)

        if count and (reason := self._why_in_turn(question)):
            note_fallback(f"{question.stage.subject} is run for each row", reason)
            parts = in_chunks(count, 1, in_turn)
        else:
            parts = in_chunks(count, rows_at_once(question, stacks), at_once)
        whole = _stacked(parts, stacks, count, before)
        whole.seed = None if question.reached.seed is None else self._seed
        return whole

    def _why_in_turn(self, question: Question) -> str | None:
        if self._seeds and question.reached.seed is not None:
            return "each has a seed of its own"
        return "some sizes depend on values" if self._inputs and question.stage.carried else None


def _blank(rows: Array) -> Array:
    """Few operators refuse empty text, the index 0 or the number 1."""
    if is_text(rows.dtype):
        return placeholder(rows.shape[1:], rows.dtype)
    return np.full(rows.shape[1:], rows.dtype.kind not in "iu", rows.dtype)


def _count(rows: Mapping[str, Sized]) -> int | None:
    counts = {len(x): name for name, x in rows.items()}
    if len(counts) > 1:
        found = " and ".join(f"{n:,} in {name.lstrip(chr(0))}" for n, name in [*counts.items()][:8])
        raise ShapeMismatch(f"what is mapped must have one number of rows, got {found}")
    return next(iter(counts), None)


def _stacked(
    parts: Iterator[tuple[range, Outcome]], stacks: list[Array], count: int, before: Mapping[str, Array]
) -> Outcome:
    for span, part in parts:
        if len(span) == count:
            return part
        if not span.start:
            whole = replace(part, outputs=stacks, aux={})
        for name, state in part.aux.items():
            if name not in whole.aux:
                whole.aux[name] = np.array(np.broadcast_to(before[name], (count, *state.shape[1:])))
            whole.aux[name][span.start : span.stop] = state
        for stack, rows in zip(whole.outputs, part.outputs, strict=True):
            if (rows.shape[1:], rows.dtype) != (stack.shape[1:], stack.dtype):
                raise ShapeMismatch(
                    f"row {span.start} gives {shown(rows.dtype)} {rows.shape[1:]}, and row 0 "
                    f"{shown(stack.dtype)} {stack.shape[1:]}, so they don't stack"
                )
            stack[span.start : span.stop] = rows
    return whole


def reserved(specs: Sequence[Spec], vet: Vet, purpose: str) -> list[Array]:
    """Zeros for results that come in chunks, or a refusal before any is computed."""
    vet(specs)
    limits.check_memory(size := byte_count(specs), purpose)
    try:
        return [np.zeros(*spec) for spec in specs]
    except (MemoryError, ValueError):
        raise TooLarge(f"needs {size:,} bytes {purpose}, which this machine doesn't have") from None


def rows_at_once(question: Question, held: Sequence[Array]) -> int:
    """As many as fit beside the arrays that are `held`."""
    if question.stage.is_approximate:
        return 1  # a row takes long, and each is reported
    added = [Spec(x.shape[1:], x.dtype) for x in question.rows.values()]
    values = filled(question.stage.value_bytes, question.reached.planned.sizes)
    size = values * (1 + len(question.chain)) + byte_count([*added, *question.results])
    room = limits.memory - sum(x.nbytes for x in held)
    return max(1, min(_CHUNK_BYTES, room) // max(size, 1))


def in_chunks(count: int, most: int, compute: Callable[[range], Outcome]) -> Iterator[tuple[range, Outcome]]:
    """Chunks of about one size, which is halved for as long as one would pass the memory limit."""
    chunks, first, progress = max(1, -(-count // most)), 0, Progress()
    size = -(-count // chunks)
    while True:
        try:
            with reporting(None):  # what is reported is the rows
                part = compute(span := range(first, min(first + size, count)))
        except TooLarge:
            if size <= 1:
                raise
            size //= 2
            continue
        if size < count:
            progress(span.stop, count)
        yield span, part
        if (first := span.stop) == count:
            return
