"""A request's body in the chunked encoding, as httptools reads it."""

import re
from itertools import pairwise

import httptools

from opserve.base.errors import BadBody
from opserve_service.http.heads import MAX_HEAD, HeadersTooLarge


class ChunkedBody:
    def __init__(self) -> None:
        self.is_complete = False
        self._since_data = 0  # bytes of trailers, which the parser holds
        self._parts: list[bytes] = []
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(b"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")

    def decode(self, received: bytes) -> tuple[bytes, bytes]:
        """The data in these bytes, and whatever follows the body."""
        # The parser doesn't say where a body ended, so it is stopped wherever one might: after an empty line,
        # which may have begun in the bytes before.
        stops = {0, 1, 2, 3, len(received), *(found.end() for found in re.finditer(b"\r\n\r\n", received))}
        for start, end in pairwise(sorted(stops)):
            try:
                self._parser.feed_data(received[start:end])
            except httptools.HttpParserError as error:
                raise BadBody(f"the body's chunks are broken: {error}") from None
            if self.is_complete:
                break
        parts, self._parts = self._parts, []
        self._since_data = 0 if parts else self._since_data + end
        if self._since_data > MAX_HEAD:
            raise HeadersTooLarge(f"the trailers have more than {MAX_HEAD:,} bytes")
        return b"".join(parts), received[end:]

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        self.is_complete = True
