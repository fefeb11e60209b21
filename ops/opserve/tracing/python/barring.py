"""Inputs whose gradient a trace would get wrong without noticing. Asking for one is made an error."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from traceback import FrameSummary
from typing import Any

import numpy as np

from opserve.operators.differences import is_floating
from opserve.program.form import Step, Symbol
from opserve.tracing.owners import shown
from opserve.tracing.stand_in import apply
from opserve.tracing.trace import current_trace

_FEWEST_ROUNDS = 8  # of a search
_NARROWING = 30


def lost_at(line: FrameSummary | None, what: str) -> str:
    return f"{shown(line)}: the gradient would pass through {what}, which can't be followed"


def barred(inputs: Sequence[Symbol | None], outputs: list[Any]) -> list[Any]:
    """The outputs, as depending on such inputs through `np::unfollowed`."""
    trace = current_trace()
    if not (trace.user.escapes or trace.user.searching or len(trace.user.comparisons) >= _FEWEST_ROUNDS):
        return outputs
    ends = [y.symbol for y in outputs]  # reading a view may take a step
    varying = [x for x in inputs if x is not None and is_floating(x)]
    sources = _sources([*spelled_out(trace.steps)], varying, trace.user.comparisons)
    reasons = {
        source: lost_at(line, what)
        for symbol, (line, what) in reversed(trace.user.escapes.items())
        for source in sources[symbol]
    }
    followed = frozenset().union(*(sources[y] for y in ends))
    for step in *_searches(trace.steps, trace.user.comparisons, bool(trace.on_values)), *trace.user.searching:
        for source in frozenset().union(*map(sources.__getitem__, step.reads)) - followed:
            reasons[source] = (
                f"{shown(trace.user.comparisons[step])}: an input is only compared with the state of a "
                "loop, as in bisection, so its gradient would be 0; scipy.optimize.brentq has the derivative "
                "of its root"
            )
    for source, reason in reasons.items():
        pairs = ((y, type(y)(source)) for y in outputs)
        outputs = [apply("np::unfollowed", y, x, reason=reason) if is_floating(y) else y for y, x in pairs]
    return outputs


def spelled_out(steps: Sequence[Step]) -> Iterator[Step]:
    """With the insides of loops and branches in their place."""
    spelled = current_trace().user.spelled
    for step in steps:
        yield from spelled_out(spelled[step]) if step in spelled else [step]


def _sources(steps: Sequence[Step], inputs: Sequence[Symbol], flat: Any) -> dict[Symbol, frozenset[Symbol]]:
    """For each value, the inputs that it has a derivative by."""
    found = defaultdict[Symbol, frozenset[Symbol]](frozenset, {x: frozenset([x]) for x in inputs})
    for step in steps:
        if step not in flat:
            joined = frozenset().union(*map(found.__getitem__, step.reads))
            found.update((y, joined) for y in step.results if y.dtype is None or is_floating(y))
    return found


def _searches(steps: Sequence[Step], comparisons: Any, has_values: bool) -> list[Step]:
    """The comparisons that steer a search: each depends on the one before, or their two sides close in."""
    rounds, by_line = defaultdict[Symbol, int](int), defaultdict[Any, list[Step]](list)
    for step in steps:
        count = max(map(rounds.__getitem__, step.reads), default=0) + (step in comparisons)
        rounds.update((y, count) for y in step.results)
    for step, line in comparisons.items():
        by_line[line and (line.filename, line.lineno)].append(step)
    return [
        made[-1]
        for made in by_line.values()
        if len(made) >= _FEWEST_ROUNDS
        and (
            rounds[made[-1].results[0]] - rounds[made[0].results[0]] >= _FEWEST_ROUNDS - 1
            or (has_values and _close_in(made))
        )
    ]


def _close_in(made: Sequence[Step]) -> bool:
    def margin(step: Step) -> float:
        comparison: Any = step.call.own
        sides = [*comparison.operands(step.call.env, [x.contents for x in step.reads]), 0]  # `sign` has one
        with np.errstate(all="ignore"):
            return float(np.abs(sides[0] - sides[1]).max(initial=0))

    return _NARROWING * statistics.median(map(margin, made[-3:])) < statistics.median(map(margin, made[:3]))
