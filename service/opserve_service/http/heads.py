"""A request's line and headers, as httptools reads them, checked against RFC 9112."""

import ipaddress
import re
from contextlib import suppress
from urllib.parse import unquote

import httptools

from opserve.base.errors import BadBody, Forbidden, TooLarge, excerpt
from opserve_service.app.application import HEALTH_PATHS
from opserve_service.app.requests import Headers, read_request
from opserve_service.handlers.routes import match

MAX_HEAD = 64 << 10
_HOST = re.compile(rb"(?:\[([\w:.%~-]+)\]|([\w.%~!$&'()*+,;=-]*))(?::\d*)?")


class TargetTooLong(TooLarge):
    status = 414


class HeadersTooLarge(TooLarge):
    status = 431


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def check_unfinished(text: bytes) -> None:
    """Refuse the start of a head that is too long, or that may never end as a head does."""
    if len(text) > MAX_HEAD:
        if b"\n" not in text[:MAX_HEAD]:
            raise TargetTooLong(f"the request's first line has more than {MAX_HEAD:,} bytes")
        raise HeadersTooLarge(f"the headers have more than {MAX_HEAD:,} bytes")
    if text and (not text[:1].isalpha() or b"\n\n" in text):
        raise BadBody("the request is not HTTP/1.1")


class Head:
    """Requests may share one, so it never changes."""

    def __init__(self, hosts: tuple[str, ...] | None, text: bytes) -> None:
        """`hosts` are the server's names besides those of loopback. None accepts any."""
        check_unfinished(text)
        self.fields: list[tuple[bytes, bytes]] = []
        self._target = b""
        parser = httptools.HttpRequestParser(self)
        try:
            with suppress(httptools.HttpParserUpgrade):  # Java's client offers HTTP/2 unasked
                parser.feed_data(text + b"\r\n\r\n")
            url = httptools.parse_url(self._target)
        except httptools.HttpParserError as error:
            raise BadBody(f"the request is not HTTP/1.1: {error}") from None
        if (version := parser.get_http_version()) not in ("1.0", "1.1"):
            raise BadBody(f"the request is HTTP/{version}, not HTTP/1.1")
        headers, self.is_current = Headers(self.fields), version == "1.1"
        if headers.ambiguous:
            raise BadBody(f"the header {headers.ambiguous.decode().title()} is given twice")
        self.is_chunked = b"transfer-encoding" in headers
        if self.is_chunked and (headers[b"transfer-encoding"].lower() != b"chunked" or not self.is_current):
            raise BadBody("the only Transfer-Encoding that this server reads is HTTP/1.1's chunked")
        self.keeps_alive = self.is_current and b"close" not in headers.get(b"connection", b"").lower()
        self.expects_continue = self.is_current and headers.get(b"expect", b"").lower() == b"100-continue"

        method, path, self.query = parser.get_method().decode(), unquote(url.path or b"/"), url.query or b""
        self.request = read_request(method, path, self.query, headers, *match(method, path))
        # A web page can point a name of its own at 127.0.0.1, but it can't choose the Host header.
        self.foreign: Forbidden | None = None
        host = self._host(headers, url.host)
        if not (hosts is None or host is None or is_loopback(host) or host in hosts or path in HEALTH_PATHS):
            self.foreign = Forbidden(f"Host {excerpt(host)} isn't this server; --allow-host adds names")

    def _host(self, headers: Headers, in_target: bytes | None) -> str | None:
        """The request's host, without its port. Only HTTP/1.0 may leave it out."""
        if b"host" not in headers:
            if self.is_current:
                raise BadBody("the header Host is missing")
            return in_target.decode("latin-1").lower() if in_target else None
        if not (found := _HOST.fullmatch(headers[b"host"])):
            raise BadBody(f"Host {excerpt(headers[b'host'].decode('latin-1'))} is not a host and a port")
        return (in_target or found[1] or found[2]).decode("latin-1").lower()

    def on_url(self, target: bytes) -> None:
        self._target = target

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name.lower(), value.rstrip()))
