"""Running jobs: decode, call the handler, encode, and turn any failure into an answer."""

import logging
from typing import Any

from opserve.base.errors import BadBody, OpserveError
from opserve.wire import encoding as wire
from opserve.wire.messages import Describe
from opserve_service.handlers.context import Context
from opserve_service.handlers.forms import MULTIPART, read_upload
from opserve_service.handlers.jobs import Answer, Job, answer_with, failure, reported
from opserve_service.handlers.routes import ROUTES
from opserve_service.log import log


def decode(job: Job) -> Any:
    route = ROUTES[job.route]
    if route.body is None or route.is_open_inference:
        return None
    if job.media_type == MULTIPART:
        return read_upload(job.body, job.extras["content-type"])
    if not len(job.body):
        if route.body is not Describe:
            raise BadBody("the body is empty")
        return Describe()
    return wire.decode(job.body, route.body, job.media_type)


def execute(context: Context, job: Job) -> Answer:
    try:
        reply = ROUTES[job.route].handler(context, job, decode(job))
        return reply if isinstance(reply, Answer) else answer_with(reply, job.accept)
    except Exception as error:
        return answer_to(context, job, error)


def answer_to(context: Context, job: Job, error: Exception) -> Answer:
    if isinstance(error, OpserveError) and error.status >= 500:
        context.ran_out_of_memory |= isinstance(error.__cause__, MemoryError)
        log("call failed", logging.ERROR, error, request_id=job.request_id, code=error.code)
    return failure(reported(error, job.request_id), job.accept, ROUTES[job.route].is_open_inference)
