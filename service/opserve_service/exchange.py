"""One request, from its head to its answer."""

import time
from collections.abc import Callable
from functools import lru_cache
from urllib.parse import unquote

import httptools

from opserve.errors import OpserveError
from opserve_service.bodies import Body
from opserve_service.jobs import Answer, Job, failure
from opserve_service.media import negotiate
from opserve_service.routes import Route


class Exchange:
    job: Job  # once the gateway has admitted it to a route of the table
    request_id = ""
    route: Route | None = None
    body: Body | None = None  # None while what arrives isn't wanted
    answer: Answer | None = None
    is_served = False  # it has been handed on, and its answer will come
    is_abandoned = False  # its client has left

    def __init__(
        self, method: bytes, target: bytes, headers: dict[bytes, bytes], on_answer: Callable[[], None]
    ) -> None:
        self.began = time.monotonic()
        self.method, self.headers, self._on_answer = method.decode(), headers, on_answer
        self.path, self.query = _split(target)
        self.declared_length = int(headers.get(b"content-length", 0))
        self.media_type, self.accept = negotiate(
            headers.get(b"content-type", b""), headers.get(b"accept", b"")
        )

    def failure(self, error: OpserveError) -> Answer:
        return failure(error, self.accept, self.path.startswith("/v2"))

    def refuse(self, error: OpserveError) -> None:
        """Answer before it is served. The rest of its body is dropped."""
        self.answer = self.answer or self.failure(error)
        if self.body:
            self.body.release()
            self.body = None

    def resolve(self, answer: Answer) -> None:
        self.answer = answer
        self._on_answer()


@lru_cache(maxsize=256)
def _split(target: bytes) -> tuple[str, bytes]:
    url = httptools.parse_url(target)
    return unquote(url.path or b"/"), url.query or b""
