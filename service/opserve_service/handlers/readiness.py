"""Planning a model before it gets traffic. Other workers, and later ones, read its plans from the cache."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np

from opserve.base.arrays import Array
from opserve.base.deadline import PastDeadline, check_deadline, within
from opserve.base.errors import OpserveError, note_fallback
from opserve.execution.runner import Request
from opserve.graph.nodes import with_inner
from opserve.graph.runner import GraphRunner
from opserve.graph.sizing import guessed_shapes
from opserve.passes.inputs import SizeChooser, Style, drawn
from opserve_service.handlers.context import GRAPHS_KEPT, Context
from opserve_service.handlers.independence import MAY_HANG_OR_CRASH

_PLANNING_SECONDS = 30  # beyond --timeout
_ROWS = (1, 2)  # one row has a plan of its own


def prepare(context: Context, runner: GraphRunner, samples: Sequence[Mapping[str, Array]] = ()) -> bool:
    """For the samples, and for any sizes that its inputs can have. A failure here is left to a real call.

    False if it has given up for lack of time. The kernels that it has compiled by then are kept.
    """
    if not runner.is_slow_to_plan:
        return True
    risky = {node.op for node in with_inner(runner.graph.nodes)}.intersection(MAY_HANG_OR_CRASH)
    context.set_timeout(2 * (context.settings.timeout + _PLANNING_SECONDS))  # for what has hung
    try:
        with within(context.settings.timeout + _PLANNING_SECONDS / 2):
            for sample in samples:
                runner.execute(sample, seed=0)
            if "Custom" not in risky:  # a user's code gets no inputs that are made up
                _prepare_for_any_size(runner, may_run=not risky)
    except OpserveError as error:
        note_fallback("a model is planned at its first call", str(error))
    except PastDeadline:
        note_fallback("a model is planned at its first call", "compiling it takes too long")
        return False
    return True


def _prepare_for_any_size(runner: GraphRunner, may_run: bool) -> None:
    shapes = guessed_shapes(runner.graph, {})
    runner.varying_axes = {
        (name, axis) for name, dims in shapes.items() for axis, x in enumerate(dims) if type(x) is not int
    }
    chooser, rng = SizeChooser(runner.graph, shapes), np.random.default_rng(0)
    for rows in _ROWS:
        check_deadline()
        inputs = drawn(chooser.first(rows, is_large=True), Style(sign=1, is_tame=True), rng)
        if not runner.begin(inputs, Request()).stage.is_last and may_run:
            runner.execute(inputs, seed=0)  # later stages need the values of earlier ones


def prepare_stored(context: Context) -> None:
    """For a worker that is starting. One model that takes too long must not keep all from being served."""
    for entry in context.store.graphs.entries()[:GRAPHS_KEPT]:
        try:
            if entry.digest and not context.store.graphs.record(entry.name).missing_ops:
                runner = context.graph(entry.name).runner
                planning = threading.Thread(target=prepare, args=(context, runner), daemon=True)
                planning.start()
                planning.join(context.settings.timeout + _PLANNING_SECONDS)
                if planning.is_alive():
                    return
        except OpserveError as error:
            note_fallback(f"graph {entry.name!r} is planned at its first call", str(error))
