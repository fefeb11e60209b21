"""/v1/sessions: state that stays in a worker between calls."""

import hashlib
import time
from functools import partial
from typing import Any

from opserve.base.arrays import is_text
from opserve.base.errors import Conflict
from opserve.graph.state import State
from opserve.wire import messages as m
from opserve.wire.tensors import to_bytes
from opserve_service.handlers.context import Context
from opserve_service.handlers.graphs import outputs_reply
from opserve_service.handlers.jobs import Job
from opserve_service.handlers.live import Session
from opserve_service.handlers.routes import route

_IDLE_SECONDS = 600


@route("POST", "/v1/graphs/{name}/sessions", body=m.SessionStart, reply=m.Started)
def start_session(context: Context, job: Job, body: m.SessionStart[Any]) -> m.Started:
    """Begin a session: a graph whose state stays on the server from call to call."""
    loaded = context.graph(job.name)
    state = State.first(loaded.runner, body.state, context.named_arrays(body.initial, "initial"))
    idle_seconds = body.idle_seconds or _IDLE_SECONDS
    session = Session(state, loaded.record.digest, loaded.own_timeouts, idle_seconds)
    return m.Started(session=context.sessions.add(session), digest=session.digest)


@route("POST", "/v1/sessions/{id}/forward", body=m.SessionStep, reply=m.GraphOutputs)
def forward_session(context: Context, job: Job, body: m.SessionStep[Any]) -> m.GraphOutputs[Any]:
    """Take a session's next step. The last one, sent again, gets its reply again."""
    session = context.sessions.find(job.name)
    inputs = session.state.runner.settled(context.named_arrays(body.inputs, "inputs"))
    request = _fingerprint(inputs, body.outputs, body.seed)
    if body.step == session.steps - 1 and session.reply:
        if request != session.request:
            raise Conflict(f"step {body.step} has run on other inputs; send those again, or read the state")
        return session.reply
    if body.step != session.steps:
        raise Conflict(f"the session's next step is {session.steps}, not {body.step}")
    if session.own_timeouts:
        context.set_timeout(context.settings.timeout + session.own_timeouts)
    try:
        outcome, state = session.state.step(
            inputs, body.outputs, body.seed, partial(context.check_result, job)
        )
    finally:
        session.used_at = time.monotonic()
    context.check_result(job, outcome.outputs)
    reply = outputs_reply(outcome, session.digest)
    context.sessions.advance(session, state, request, reply)
    return reply


def _fingerprint(inputs: Any, *options: Any) -> bytes:
    digest = hashlib.sha256(repr(options).encode())
    for name, x in sorted(inputs.items()):
        digest.update(repr((name, x.shape, x.dtype.char, is_text(x.dtype) and x.tolist())).encode())
        digest.update(b"" if is_text(x.dtype) else to_bytes(x))
    return digest.digest()


@route("GET", "/v1/sessions/{id}", reply=m.SessionState)
def get_session(context: Context, job: Job, body: None) -> m.SessionState[Any]:
    """Read a session's state, and the number of its next step."""
    session = context.sessions.find(job.name)
    context.check_result(job, [*session.state.arrays.values()])
    return m.SessionState(state=session.state.by_name(), step=session.steps, digest=session.digest)


@route("DELETE", "/v1/sessions/{id}", reply=m.Done)
def end_session(context: Context, job: Job, body: None) -> m.Done:
    """End a session. One that is lost already is no error."""
    context.sessions.remove(job.name)
    return m.Done()
