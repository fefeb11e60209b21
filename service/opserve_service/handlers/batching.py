"""Joining calls along their first axis. Whatever can't be joined, or fails when joined, runs alone."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opserve.base.arrays import Array, is_text
from opserve.base.errors import OpserveError
from opserve.base.specs import is_fixed
from opserve.operators.call import Forward
from opserve.wire.calling import Outcome
from opserve_service.handlers import graphs, operators
from opserve_service.handlers.context import Context
from opserve_service.handlers.execute import decode, execute
from opserve_service.handlers.independence import (
    RowsMix,
    copied,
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
    # Equal calls hide most kinds of mixing, so their batches are counted apart.
    batches: Counter[bool] = field(default_factory=Counter)


_histories: dict[Hashable, _History] = {}


class _Member(NamedTuple):
    call: PendingCall
    reply: _Reply
    shapes: list[Any]  # of the outputs that it would have alone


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
    groups: dict[Hashable, dict[int, _Member]] = defaultdict(dict)
    for index, job in enumerate(jobs):
        with suppress(OpserveError):
            if member := _member(context, job):
                row_specs = [(x.shape[1:], x.dtype) for x in member.call.inputs]
                groups[member.call.key, *row_specs][index] = member
    answers: dict[int, Answer] = {}
    sizes = []
    for members in groups.values():
        with suppress(OpserveError):
            if len(members) > 1 and (parts := _run_audited(jobs[0].name, list(members.values()), next_run)):
                pairs = zip(members.items(), parts, strict=True)
                answers |= {index: _detached(member.reply(own)) for (index, member), own in pairs}
                sizes.append(len(members))
    for index in range(len(jobs)):
        if index not in answers:
            next_run()
            answers[index] = _detached(execute(context, jobs[index]))
            sizes.append(1)
    return [answers[index] for index in range(len(jobs))], sizes


def _member(context: Context, job: Job) -> _Member | None:
    if (read := _READERS[job.route](context, job)) is None:
        return None
    call, reply = read
    shapes = call.shapes_alone() if is_batched(call.target) else None
    return _Member(call, reply, shapes) if shapes and _keeps_rows(call.inputs, shapes) else None


def _keeps_rows(inputs: list[Array], output_shapes: list[Any]) -> bool:
    """Whether all inputs and outputs are known to have the same number of rows.

    Where a size depends on the data, nothing tells whose rows are whose. And a lone vector of numbers is
    more likely one sample than a batch.
    """
    shapes = [*(x.shape for x in inputs), *output_shapes]
    if not all(map(is_fixed, shapes)) or all(x.ndim < (1 if is_text(x.dtype) else 2) for x in inputs):
        return False
    return len({shape[:1] for shape in shapes}) == 1


def _run_audited(name: str, members: list[_Member], next_run: Callable[[], None]) -> list[list[Array]]:
    """Each member's outputs, or nothing if they must run alone.

    An audit runs the members alone as well, and compares. That is all the check that an operator gets, and
    it also covers a graph's inner outputs, a plugin that has changed, and what made-up inputs didn't reach.
    """
    calls = [member.call for member in members]
    if len(_histories) >= _MOST_HISTORIES and calls[0].key not in _histories:
        _histories.clear()
    history = _histories.setdefault(calls[0].key, _History())
    parts = [] if history.mixes_rows else _run_joined(members)
    if not parts or not is_batched(calls[0].target):  # that may have been the run that checked a graph
        return []
    are_equal = all(all(map(np.array_equal, call.inputs, calls[0].inputs)) for call in calls[1:])
    number = history.batches[are_equal] + 1
    if number <= _FIRST_AUDITED or number.bit_count() == 1:
        parts, alone = [*map(copied, parts)], []
        for call in calls:
            next_run()
            alone.append(copied(call.run(call.inputs)))
        scales = largest_values(alone)
        try:
            for own, found in zip(alone, parts, strict=True):
                require_own(calls[0].output_names, own, found, scales)
        except RowsMix as error:
            history.mixes_rows = True
            log_unbatched(name, error)
            return []
    history.batches[are_equal] = number
    return parts


def _run_joined(members: list[_Member]) -> list[list[Array]]:
    """Each member's rows of the outputs; nothing if they aren't shaped as they would be alone."""
    inputs = [member.call.inputs for member in members]
    rows = [len(own[0]) for own in inputs]
    outputs = members[0].call.run(joined(inputs))
    if any(output.shape[:1] != (sum(rows),) for output in outputs):
        return []
    parts = split(outputs, rows)
    return parts if [[x.shape for x in own] for own in parts] == [m.shapes for m in members] else []


def _detached(answer: Answer) -> Answer:
    """The answer with its bytes copied, since a plugin may reuse what it returned in its next call."""
    answer.pieces = list(map(bytes, answer.pieces))
    return answer
