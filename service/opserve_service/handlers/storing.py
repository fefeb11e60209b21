"""Storing a new version under a name: the settings that it gets, and the check of its batching."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from opserve.base.arrays import Array
from opserve.base.bare import settle
from opserve.base.errors import Conflict, InvalidGraph, InvalidInput
from opserve.graph.graph import Graph
from opserve.graph.interface import input_dtypes
from opserve_service.handlers.context import Context
from opserve_service.handlers.independence import (
    RowsMix,
    Undecided,
    check_graph,
    check_padding,
    log_unchecked,
)
from opserve_service.handlers.jobs import Job
from opserve_service.handlers.padding import paddings
from opserve_service.handlers.readiness import prepare
from opserve_service.store.graphs import SETTINGS, Conditions, Record

_TURN_OFF = "batch_size=1 to turn batching off"


def conditions(job: Job) -> Conditions:
    def tags(header: str | None) -> list[str] | None:
        return None if header is None else [tag.strip().strip('"') for tag in header.split(",")]

    return Conditions(tags(job.extras.get("if-match")), tags(job.extras.get("if-none-match")))


def settings_of(holder: Any) -> dict[str, Any]:
    """The settings that a record has, or that a request gives."""
    settings = {key: value for key in SETTINGS if (value := getattr(holder, key, None)) is not None}
    return settings | ({"pad": tuple(sorted(dict(settings["pad"]).items()))} if "pad" in settings else {})


def read_samples(
    context: Context, graph: Graph, samples: Sequence[Mapping[str, Any]] | None
) -> list[dict[str, Array]]:
    dtypes = input_dtypes(graph) if samples else {}
    calls = (context.named_arrays(x, f"samples[{index}]") for index, x in enumerate(samples or ()))
    return [{name: settle(x, dtypes.get(name)) for name, x in call.items()} for call in calls]


def store_version(
    context: Context,
    job: Job,
    name: str,
    graph: Graph,
    request: Any,
    samples: Sequence[Mapping[str, Array]],
    *,
    copy_of: Record | None = None,
    made_from: Record | None = None,
    shapes: Mapping[str, Any] | None = None,
) -> Record:
    """Settings that the request lacks are a copy's source's, or the name's, or those it was `made_from`."""
    current = context.store.graphs.matching(name, conditions(job))
    settings = settings_of(copy_of or (None if current else made_from)) | settings_of(request)
    wanted = settings_of(current) | settings
    size, precision = wanted.get("batch_size", 1), wanted.get("precision", "float32")
    pad = wanted.get("pad", ())
    checked = bool(copy_of and copy_of.batch_checked and not samples and pad == copy_of.pad)
    inherits = f"graph {name!r} would inherit batch_size={size}"
    try:
        if pad and (size > 1 or request.pad) and not checked:
            _check_padding(context, name, graph, dict(pad), samples, shapes or {}, request, bool(copy_of))
        if size > 1 and not checked:
            check_graph(context, graph, size, samples, shapes or {})
            checked = True
    except RowsMix as error:
        if request.batch_size is None:
            raise Conflict(f"{inherits}, but {error}; send {_TURN_OFF}") from None
        raise InvalidGraph(f"graph {name!r} can't be batched: {error}") from None
    except Undecided as error:
        if request.batch_size is None and not copy_of:  # nobody has made the promise for this model
            raise Conflict(
                f"{inherits}, which can't be checked: {error}; send samples of its inputs, {_TURN_OFF}, "
                f"or batch_size={size} to promise that its rows are independent"
            ) from None
        log_unchecked(name, error)
    runner = context.runner(graph, precision, partial(context.store.graphs.digest_of, graph))
    was_in_time = prepare(context, runner, samples)
    record = context.store.graphs.put(name, graph, conditions(job), batch_checked=checked, **settings)
    context.forget_stale_graphs()
    if was_in_time and runner.is_slow_to_plan and not record.missing_ops:
        prepare(context, context.graph(name).runner, samples)  # this one's weights outlive the request
    return record


def _check_padding(
    context: Context,
    name: str,
    graph: Graph,
    pad: dict[str, Any],
    samples: Sequence[Mapping[str, Array]],
    shapes: Mapping[str, Any],
    request: Any,
    is_copy: bool,
) -> None:
    inherits = f"graph {name!r} would inherit pad={pad}"
    try:
        check_padding(context, graph, paddings(graph, pad), samples, shapes)
    except Undecided as error:
        if request.pad is None and not is_copy:
            raise Conflict(
                f"{inherits}, which can't be checked: {error}; send samples of its inputs, or pad={{}}"
            ) from None
        log_unchecked(name, error)
    except InvalidInput as error:
        if request.pad is None:
            raise Conflict(f"{inherits}, but {error}; send another pad, or pad={{}} to turn it off") from None
        raise InvalidGraph(f"graph {name!r} can't be padded: {error}") from None
