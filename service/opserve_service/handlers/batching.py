"""Joining calls along their first axis. Whatever can't be joined, or fails when joined, runs alone."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from opserve.arrays import Array
from opserve.errors import OpserveError
from opserve.formats.messages import GraphOutputs, OpOutputs
from opserve_service.handlers import graphs
from opserve_service.handlers.context import Context
from opserve_service.handlers.execute import decode, execute
from opserve_service.jobs import Answer, Job, answer_with


class _Member(NamedTuple):
    key: Hashable  # equal for calls that may be joined
    inputs: list[Array]
    # Runs joined inputs. It gives the outputs and a way to make one caller's reply, or None if it mustn't.
    run: Callable[[list[Array]], tuple[list[Array], Callable[[list[Array]], Any]] | None]
    policy: tuple[int, float]


def _op_member(context: Context, job: Job) -> _Member | None:
    body = decode(job)
    call, inputs = context.call(job.name, body, len(body.inputs)), context.arrays(body.inputs, "inputs")
    context.check_result(job, call.expect(inputs))
    if call.is_random or call.aux or call.is_train or any(x is None for x in inputs):
        return None

    def run(joined: list[Array]) -> Any:
        return context.device.forward(call, joined, None).outputs, lambda own: OpOutputs(outputs=own)

    return _Member(call, inputs, run, (call.operator.batch_size, call.operator.batch_wait))


def _graph_member(context: Context, job: Job, loaded: Any) -> _Member | None:
    body, record = decode(job), loaded.record
    record.require_digest(job.name, body.digest)
    named = dict(sorted(context.named_arrays(body.inputs, "inputs").items()))
    if (
        body.is_train
        or body.profile
        or any(name in loaded.graph.args or name in loaded.graph.aux for name in named)
    ):
        return None

    def run(joined: list[Array]) -> Any:
        outcome = graphs.run(
            context, job, loaded, dict(zip(named, joined, strict=True)), outputs=body.outputs
        )
        names, pure = outcome.output_names, outcome.seed is None and not outcome.aux
        return pure and (
            outcome.outputs,
            lambda own: GraphOutputs(outputs=own, output_names=names, digest=record.digest),
        )

    key = (tuple(named), body.outputs and tuple(body.outputs))
    return _Member(key, list(named.values()), run, (record.batch_size, record.batch_wait))


def execute_together(context: Context, jobs: Sequence[Job]) -> tuple[list[Answer], list[int]]:
    """The answers to calls of one operator or graph, and the sizes of the batches that were run."""
    groups: dict[Hashable, dict[int, _Member]] = defaultdict(dict)
    loaded = None
    for index, job in enumerate(jobs):
        with suppress(OpserveError):
            if job.route == "forward_graph":
                loaded = loaded or context.graph(job.name)
            member = _graph_member(context, job, loaded) if loaded else _op_member(context, job)
            if (
                member
                and member.policy[0] > 1
                and len({x.shape[:1] for x in member.inputs}) == 1
                and member.inputs[0].ndim
            ):
                groups[member.key, *((x.shape[1:], x.dtype) for x in member.inputs)][index] = member
    answers: dict[int, Answer] = {}
    sizes = []
    for members in groups.values():
        with suppress(OpserveError):
            if len(members) > 1 and (replies := _run_joined(list(members.values()))):
                for (index, member), reply in zip(members.items(), replies, strict=True):
                    answers[index] = answer_with(reply, jobs[index].accept)
                    answers[index].batching = member.policy
                sizes.append(len(members))
    alone = [1] * (len(jobs) - len(answers))
    return [answers.get(index) or execute(context, job) for index, job in enumerate(jobs)], sizes + alone


def _run_joined(members: list[_Member]) -> list[Any]:
    ends = np.cumsum([len(member.inputs[0]) for member in members]).tolist()
    result = members[0].run(
        [np.concatenate(parts) for parts in zip(*(m.inputs for m in members), strict=True)]
    )
    if not result or any(output.shape[:1] != (ends[-1],) for output in result[0]):
        return []
    outputs, reply = result
    return [
        reply([output[start:end] for output in outputs]) for start, end in zip([0, *ends], ends, strict=False)
    ]
