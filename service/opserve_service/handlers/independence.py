"""Checking the promise behind batching: that joined calls give each the result that it would have alone."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product, zip_longest
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opserve.base.arrays import BYTES, Array, is_text
from opserve.base.errors import InvalidGraph, InvalidInput, OpserveError, excerpt
from opserve.composites.subgraphs import draws
from opserve.graph.graph import Graph
from opserve.graph.nodes import with_inner
from opserve.graph.runner import GraphRunner
from opserve.passes.inputs import random_inputs
from opserve_service.handlers.context import Context, Loaded
from opserve_service.handlers.jobs import unbatched
from opserve_service.handlers.padding import Padding, corner
from opserve_service.log import log
from opserve_service.store.graphs import Record

Inputs: TypeAlias = Mapping[str, Array]
Outputs: TypeAlias = list[Array]

TOLERANCE = 1e-3  # of an output's largest value
_OWN_ROWS = (1, 1, 2)  # of the calls that are made up where there are no samples
_MOST_JOINED = 8
_ADDED = (1, 13)  # elements of padding
_TIMEOUTS_ALLOWED = 16  # a check is about so many runs
MAY_HANG_OR_CRASH = ("Custom", "onnx::Loop", "_while_loop")

_looked_at: set[Record] = set()


class RowsMix(InvalidGraph):
    """The promise is false."""


class Undecided(InvalidInput):
    """The promise can't be checked on these inputs."""


class _Kind(NamedTuple):
    """How inputs of some dtypes are made unlike the usual ones. Each of these runs beside a usual call."""

    letters: str  # NumPy's, for kinds of dtypes
    smaller: Callable[[Array], Array]
    larger: Sequence[Callable[[Array], Array]]


def _edited(text: Array, edit: Callable[[Any], Any]) -> Array:
    return np.array([*map(edit, text.flat)], text.dtype).reshape(text.shape)


def _longer(text: Array) -> Array:
    space = b" " if text.dtype == BYTES else " "
    return _edited(text, lambda item: space.join([item[::-1], item, item]))


# Beside numbers 256 times as large, eight bits have no step left for the usual ones. Integers are often
# counts or sizes, so they grow less, and they shrink towards 1, so that a mask stays a mask.
_KINDS = (
    _Kind("fc", lambda x: x / 256, [lambda x: x * 256, lambda x: x * -256]),
    _Kind("iu", lambda x: x // 16 + (x % 16 > 0), [lambda x: x * 16, np.negative]),
    _Kind("OT", lambda x: _edited(x, lambda item: item[: len(item) // 2 + 1]), [_longer]),
)


def joined(calls: Sequence[Sequence[Array]], paddings: Sequence[Padding | None] = ()) -> list[Array]:
    wholes = []
    for parts, padding in zip_longest(zip(*calls, strict=True), paddings):
        if padding:
            longest = [*map(max, zip(*(x.shape[1:] for x in parts), strict=True))]
            parts = [padding.to(x, (len(x), *longest)) for x in parts]
        wholes.append(np.concatenate(parts))
    return wholes


def split(outputs: Outputs, rows: Sequence[int]) -> list[Outputs]:
    """Each call's rows of the joined outputs."""
    ends = np.cumsum(rows).tolist()
    return [[x[end - count : end] for x in outputs] for count, end in zip(rows, ends, strict=True)]


def cut(outputs: Outputs, shapes: Sequence[Any]) -> Outputs:
    """Without what padding has added."""
    return [
        x[corner(shape)] if 0 < x.ndim == len(shape) else x for x, shape in zip(outputs, shapes, strict=True)
    ]


def copied(outputs: Outputs) -> Outputs:
    """A plugin may reuse what it returned in its next call."""
    return [x.copy() for x in outputs]


def largest_values(calls: Sequence[Outputs]) -> list[float]:
    """Of each output, over several calls. One call's may be a lone number that happens to be near zero."""

    def largest(x: Array) -> float:
        return 0.0 if is_text(x.dtype) else float(np.abs(_wide(x[np.isfinite(x)])).max(initial=0))

    return [max(map(largest, arrays)) for arrays in zip(*calls, strict=True)]


def _wide(x: Array) -> Array:
    return x if x.dtype.kind == "c" else x.astype("float64")


def require_own(names: Sequence[str], alone: Outputs, among_others: Outputs, scales: Sequence[float]) -> None:
    """Raises RowsMix unless a call's results are the same both ways. The message has none of their values."""
    for name, own, found, scale in zip(names, alone, among_others, scales, strict=True):
        if own.shape != found.shape:
            fault = f"has the shape {own.shape} alone, and {found.shape} beside another call"
        elif _agree(own, found, scale):
            continue
        else:
            fault = "changes when another call is in its batch"
        raise RowsMix(f"the output {excerpt(name)} {fault}")


def _agree(own: Array, found: Array, scale: float) -> bool:
    if is_text(own.dtype):
        return bool(own.tolist() == found.tolist())
    with np.errstate(all="ignore"):
        return np.allclose(_wide(own), _wide(found), rtol=0, atol=TOLERANCE * scale, equal_nan=True)


def check_graph(
    context: Context, graph: Graph, batch_size: int, samples: Sequence[Inputs], shapes: Mapping[str, Any]
) -> None:
    """Raises RowsMix or Undecided, or the error of a sample that doesn't run."""
    trials, usual = _begun(context, graph, samples, shapes)
    trials.check(usual, min(batch_size, _MOST_JOINED))


def check_padding(
    context: Context,
    graph: Graph,
    paddings: Mapping[str, Padding],
    samples: Sequence[Inputs],
    shapes: Mapping[str, Any],
) -> None:
    """As `check_graph`, for the promise that padding changes no result."""
    trials, usual = _begun(context, graph, samples, shapes)
    names = sorted({name for padding in paddings.values() for name in padding.axes.values()})
    for case in usual[:_MOST_JOINED]:
        for longer, more in product(dict.fromkeys([tuple(names), *((x,) for x in names)]), _ADDED):
            trials.compare_padded(case, paddings, longer, more)


def _begun(
    context: Context, graph: Graph, samples: Sequence[Inputs], shapes: Mapping[str, Any]
) -> tuple["_Trials", list["_Case"]]:
    if draws(graph, is_train=False):
        raise Undecided("it draws random numbers")
    calls = (node.call for node in with_inner(graph.nodes) if node.op == "Custom")
    own_timeouts = sum(call.operator.call_timeout or 0 for call in calls if call is not None)
    context.set_timeout((context.settings.timeout + own_timeouts) * _TIMEOUTS_ALLOWED)
    trials = _Trials(GraphRunner(graph, context.open_device()))
    return trials, trials.given(samples) if samples else trials.made_up(shapes)


def check_late(context: Context, name: str, loaded: Loaded) -> None:
    """Check a graph that was stored without it, once in each worker. If it fails, it runs unbatched.

    A check that hung or crashed would take every call of the graph with it. So a graph where that could
    happen is left to the audits of its real batches.
    """
    record, graph = loaded.record, loaded.graph
    if record in _looked_at:
        return
    _looked_at.add(record)
    if not _survives_any_input(graph):
        return
    try:
        check_graph(context, graph, record.batch_size, (), {})
    except RowsMix as error:
        unbatched.add(record)
        log_unbatched(name, error)
    except Undecided as error:
        log_unchecked(name, error)


def _survives_any_input(graph: Graph) -> bool:
    return not any(node.op in MAY_HANG_OR_CRASH for node in with_inner(graph.nodes))


def log_unbatched(name: str, error: RowsMix) -> None:
    log("rows aren't independent, so it runs unbatched", logging.WARNING, name=name, reason=str(error))


def log_unchecked(name: str, error: Undecided) -> None:
    log("batching will be checked on real calls only", logging.WARNING, name=name, reason=str(error))


class _Case(NamedTuple):
    inputs: Inputs
    alone: Outputs | None = None  # None for one that is only there as a neighbour
    scales: Sequence[float] = ()


class _Trials:
    def __init__(self, runner: GraphRunner) -> None:
        self._runner, self._names = runner, runner.graph.output_names

    def _run(self, inputs: Inputs) -> Outputs:
        return copied(self._runner.execute(inputs).outputs)

    def given(self, samples: Sequence[Inputs]) -> list[_Case]:
        results = []
        for index, sample in enumerate(samples):
            try:
                results.append(self._run(sample))
            except OpserveError as error:
                raise error.at(f"samples[{index}]") from None
        return _cases(samples, results)

    def made_up(self, shapes: Mapping[str, Any]) -> list[_Case]:
        """Random calls; with positive numbers if the graph fails on others, or gives NaN for them."""
        graph = self._runner.graph
        try:
            drawn = [random_inputs(graph, shapes, rows=rows, seed=i) for i, rows in enumerate(_OWN_ROWS)]
        except OpserveError as error:
            raise Undecided(f"no inputs could be made up for it ({error})") from None
        for calls in drawn, [_changed(call, "f", np.abs) for call in drawn]:
            try:
                results = [*map(self._run, calls)]
            except OpserveError as error:
                reason = f"it fails on random inputs ({error})"
                continue
            outputs = (pair for result in results for pair in zip(self._names, result, strict=True))
            if not (blank := [name for name, x in outputs if x.dtype.kind in "fc" and np.isnan(x).any()]):
                return _cases(calls, results)
            reason = f"on random inputs, the output {excerpt(blank[0])} has NaN"
        raise Undecided(reason)

    def check(self, usual: Sequence[_Case], most: int) -> None:
        alike: dict[Any, list[_Case]] = defaultdict(list)
        for case in usual:
            if len(rows := {x.shape[:1] for x in case.inputs.values()}) != 1 or () in rows:
                raise Undecided("its inputs have no first axis in common")
            alike[frozenset((name, x.shape[1:], x.dtype) for name, x in case.inputs.items())].append(case)
        reason: str | None = "no two different calls could be made of its inputs"
        for batch in (batch for cases in alike.values() for batch in self._batches(cases, most)):
            try:
                self._compare(batch)
                reason = None
            except RowsMix:
                raise
            except OpserveError as error:  # the server would run these calls alone
                reason = reason and f"joined calls fail ({error})"
        if reason:
            raise Undecided(reason)

    def _batches(self, cases: Sequence[_Case], most: int) -> Iterator[Sequence[_Case]]:
        """The usual calls together, and then the first one before and after unusual ones."""
        for start in range(0, len(cases) - 1, most - 1):
            yield cases[start : start + most]
        first, last = cases[0], cases[-1].inputs
        for kind in _KINDS:
            if not any(x.dtype.kind in kind.letters for x in last.values()):
                continue
            others = [_Case(_changed(last, kind.letters, change)) for change in kind.larger]
            # Rounding may grow without bound on large values, so only a small call's own results count.
            for other in self._measured(_changed(last, kind.letters, kind.smaller)), *others:
                yield from ([first, other], [other, first])
        # A weight of zero hides every neighbour but NaN.
        if any(x.dtype.kind in "fc" for x in last.values()) and _survives_any_input(self._runner.graph):
            yield [first, _Case(_changed(last, "fc", lambda x: x * np.nan))]

    def compare_padded(
        self, case: _Case, paddings: Mapping[str, Padding], names: Sequence[str], more: int
    ) -> None:
        """With so many more elements along the dimensions of these names."""
        inputs, alone = dict(case.inputs), case.alone or []
        for name in paddings.keys() & inputs.keys():
            sizes = [
                x + more * (paddings[name].axes.get(at) in names) for at, x in enumerate(inputs[name].shape)
            ]
            inputs[name] = paddings[name].to(inputs[name], sizes)
        try:
            found = cut(self._run(inputs), [x.shape for x in alone])
        except OpserveError as error:
            if more == min(_ADDED) and len(names) == len(
                {x for p in paddings.values() for x in p.axes.values()}
            ):
                raise Undecided(f"it fails on padded inputs ({error})") from None
            return  # it may have a longest length, or sizes that go together; such calls would run alone
        for name, own, padded, scale in zip(self._names, alone, found, case.scales, strict=True):
            if own.shape != padded.shape or not _agree(own, padded, scale):
                raise RowsMix(f"the output {excerpt(name)} changes when its inputs are padded")

    def _measured(self, inputs: Inputs) -> _Case:
        try:
            return _cases([inputs], [self._run(inputs)])[0]
        except OpserveError:
            return _Case(inputs)

    def _compare(self, batch: Sequence[_Case]) -> None:
        names = list(batch[0].inputs)
        inputs = joined([[case.inputs[name] for name in names] for case in batch])
        outputs = self._runner.execute(dict(zip(names, inputs, strict=True))).outputs
        rows = [len(case.inputs[names[0]]) for case in batch]
        for name, output in zip(self._names, outputs, strict=True):
            if output.shape[:1] != (sum(rows),):
                raise RowsMix(
                    f"the output {excerpt(name)} has the shape {output.shape} for {sum(rows)} rows of input"
                )
        for case, found in zip(batch, split(outputs, rows), strict=True):
            if case.alone is not None:
                require_own(self._names, case.alone, found, case.scales)


def _cases(calls: Sequence[Inputs], results: Sequence[Outputs]) -> list[_Case]:
    scales = largest_values(results)
    return [_Case(inputs, alone, scales) for inputs, alone in zip(calls, results, strict=True)]


def _changed(inputs: Inputs, letters: str, change: Callable[[Array], Array]) -> Inputs:
    with np.errstate(all="ignore"):
        return {name: np.asarray(change(x)) if x.dtype.kind in letters else x for name, x in inputs.items()}
