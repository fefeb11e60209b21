"""Joining calls along their first axis. Whatever can't be joined, or fails when joined, runs alone."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opserve.base.arrays import Array, is_text
from opserve.base.errors import OpserveError
from opserve.base.specs import is_fixed
from opserve.operators.call import Forward
from opserve.wire.calling import Outcome
from opserve_service.handlers import graphs, operators
from opserve_service.handlers.context import Context
from opserve_service.handlers.execute import answer_to, decode, execute
from opserve_service.handlers.grouping import Timings
from opserve_service.handlers.independence import (
    RowsMix,
    copied,
    cut,
    joined,
    largest_values,
    log_unbatched,
    require_own,
    split,
)
from opserve_service.handlers.jobs import Answer, Job, answer_with, is_batched
from opserve_service.handlers.open_inference.infer import Inference
from opserve_service.handlers.pending import GraphCall, OperatorCall, PendingCall

_Reply: TypeAlias = Callable[[list[Array]], Answer]  # from a call's own outputs


_FIRST_AUDITED = 4  # batches; after those, the 8th, the 16th and so on
_MOST_HISTORIES = 256


@dataclass
class _History:
    """Of the batches of one operator with its kwargs, or of one graph with the outputs that are asked for."""

    mixes_rows: bool = False
    # Equal calls hide most kinds of mixing, and equal lengths hide padding, so those are counted apart.
    batches: Counter[tuple[bool, bool]] = field(default_factory=Counter)
    timings: Timings = field(default_factory=Timings)


_histories: dict[Hashable, _History] = {}


class _Member(NamedTuple):
    place: int  # among the jobs
    call: PendingCall
    reply: _Reply
    shapes: list[Any]  # of the outputs that it would have alone
    rows: int
    length: int  # of a row


def _read_operator_call(context: Context, job: Job) -> tuple[PendingCall, _Reply] | None:
    if (body := decode(job)).has_rows:
        return None
    call, inputs = operators.read_call(context, job, body)

    def reply(own: list[Array]) -> Answer:
        return answer_with(operators.reply(call, Forward(own, None, None)), job.accept, target=call.operator)

    return OperatorCall(context, job, call, inputs), reply


def _read_graph_call(context: Context, job: Job) -> tuple[PendingCall, _Reply] | None:
    body, loaded = decode(job), context.graph(job.name)
    loaded.require(job.name, body.digest, body.versions)
    if body.is_train or body.profile or body.has_rows:
        return None
    call = GraphCall(context, job, loaded, context.named_arrays(body.inputs, "inputs"), body.outputs)

    def reply(own: list[Array]) -> Answer:
        outcome = Outcome(own, call.output_names, versions=loaded.versions or None)
        return answer_with(
            graphs.outputs_reply(outcome, loaded.record.digest), job.accept, target=loaded.record
        )

    return call, reply


def _read_inference(context: Context, job: Job) -> tuple[PendingCall, _Reply]:
    inference = Inference(context, job)
    return inference.call, inference.answer


_READERS = {
    "forward_op": _read_operator_call,
    "forward_graph": _read_graph_call,
    "model_infer": _read_inference,
}


def execute_together(
    context: Context, jobs: Sequence[Job], next_run: Callable[[], None]
) -> tuple[list[Answer], list[int]]:
    """The answers to calls of one operator or graph, and the sizes of the batches that were run."""
    kinds: dict[Hashable, list[_Member]] = defaultdict(list)
    for index, job in enumerate(jobs):
        with suppress(OpserveError):
            if member := _member(context, job, index):
                kinds[_kind_of(member.call)].append(member)
    answers: dict[int, Answer] = {}
    sizes = []
    for members in kinds.values():
        history = _history_of(members[0].call.key)
        members.sort(key=lambda member: member.length)
        for span in history.timings.groups([x.rows for x in members], [x.length for x in members]):
            group = members[span.start : span.stop]
            with suppress(OpserveError):
                if len(group) > 1 and (parts := _run_audited(jobs[0].name, group, history, next_run)):
                    answers |= {x.place: _detached(x.reply(own)) for x, own in zip(group, parts, strict=True)}
                    sizes.append(len(group))
        for member in (x for x in members if x.place not in answers):
            next_run()
            try:
                answers[member.place] = _detached(member.reply(_timed([member], member.call.inputs, history)))
            except Exception as error:
                answers[member.place] = answer_to(context, jobs[member.place], error)
            sizes.append(1)
    for index in range(len(jobs)):
        if index not in answers:
            next_run()
            answers[index] = _detached(execute(context, jobs[index]))
            sizes.append(1)
    return [answers[index] for index in range(len(jobs))], sizes


def _kind_of(call: PendingCall) -> Hashable:
    """Equal for calls that can be joined."""
    kinds = [
        (
            x.dtype,
            *(None if padding and at in padding.axes else size for at, size in enumerate(x.shape) if at),
        )
        for x, padding in zip_longest(call.inputs, call.paddings)
    ]
    return call.key, *kinds


def _history_of(key: Hashable) -> _History:
    if key not in _histories:
        if len(_histories) >= _MOST_HISTORIES:
            _histories.clear()
        _histories[key] = _History()
    return _histories[key]


def _member(context: Context, job: Job, place: int) -> _Member | None:
    if (read := _READERS[job.route](context, job)) is None:
        return None
    call, reply = read
    shapes = call.shapes_alone() if is_batched(call.target) else None
    if not shapes or not _keeps_rows(call.inputs, shapes):
        return None
    # Text is padded further in, as by a tokenizer.
    lengths = (
        max(map(len, x.flat), default=0) if is_text(x.dtype) else math.prod(x.shape[1:]) for x in call.inputs
    )
    return _Member(place, call, reply, shapes, len(call.inputs[0]), max(sum(lengths), 1))


def _keeps_rows(inputs: list[Array], output_shapes: list[Any]) -> bool:
    """Whether all inputs and outputs are known to have the same number of rows.

    Where a size depends on the data, nothing tells whose rows are whose. And a lone vector of numbers is
    more likely one sample than a batch.
    """
    shapes = [*(x.shape for x in inputs), *output_shapes]
    if not all(map(is_fixed, shapes)) or all(x.ndim < (1 if is_text(x.dtype) else 2) for x in inputs):
        return False
    return len({shape[:1] for shape in shapes}) == 1


def _run_audited(
    name: str, members: list[_Member], history: _History, next_run: Callable[[], None]
) -> list[list[Array]]:
    """Each member's outputs, or nothing if they must run alone.

    An audit runs the members alone as well, and compares. That is all the check that an operator gets, and
    it also covers a graph's inner outputs, a plugin that has changed, and what made-up inputs didn't reach.
    """
    calls = [member.call for member in members]
    next_run()
    parts = [] if history.mixes_rows else _run_joined(members, history)
    if not parts or not is_batched(calls[0].target):  # that may have been the run that checked a graph
        return []
    are_equal = all(all(map(np.array_equal, call.inputs, calls[0].inputs)) for call in calls[1:])
    kind = are_equal, members[0].length == members[-1].length
    number = history.batches[kind] + 1
    if number <= _FIRST_AUDITED or number.bit_count() == 1:
        parts, alone = [*map(copied, parts)], []
        for member in members:
            next_run()
            alone.append(copied(_timed([member], member.call.inputs, history)))
        scales = largest_values(alone)
        try:
            for own, found in zip(alone, parts, strict=True):
                require_own(calls[0].output_names, own, found, scales)
        except RowsMix as error:
            history.mixes_rows = True
            log_unbatched(name, error)
            return []
    history.batches[kind] = number
    return parts


def _timed(members: list[_Member], inputs: list[Array], history: _History) -> list[Array]:
    start, outputs = time.perf_counter(), members[0].call.run(inputs)
    history.timings.add(max(len(inputs[0]), 1) * members[-1].length, time.perf_counter() - start)
    return outputs


def _run_joined(members: list[_Member], history: _History) -> list[list[Array]]:
    """Each member's rows of the outputs; nothing if they aren't shaped as they would be alone."""
    rows, paddings = [member.rows for member in members], members[0].call.paddings
    outputs = _timed(members, joined([member.call.inputs for member in members], paddings), history)
    if any(output.shape[:1] != (sum(rows),) for output in outputs):
        return []
    parts = split(outputs, rows)
    if paddings:
        parts = [cut(own, member.shapes) for own, member in zip(parts, members, strict=True)]
    return parts if [[x.shape for x in own] for own in parts] == [m.shapes for m in members] else []


def _detached(answer: Answer) -> Answer:
    """The answer with its bytes copied, since a plugin may reuse what it returned in its next call."""
    answer.pieces = list(map(bytes, answer.pieces))
    return answer
