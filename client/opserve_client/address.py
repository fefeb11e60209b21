"""Where a server is, and the key or password for it, which no message, log or traceback may show."""

import base64
import os
from typing import Any

import httpx

from opserve.base.errors import InvalidInput
from opserve.wire.encoding import MSGPACK


class Address:
    """Making one never raises, so that no frame that was given a secret is part of a traceback."""

    def __init__(self, url: str, api_key: str | None) -> None:
        key = os.environ.get("OPSERVE_API_KEY", "") if api_key is None else api_key
        headers = {"content-type": MSGPACK, "accept": MSGPACK}
        self._url, self._problem = _parsed(url), ""
        if self._url is None:
            self._problem = "the URL must look like http://HOST:PORT, with any password percent-encoded"
        elif not (isinstance(key, str) and (key := key.strip()).isascii() and key.isprintable()):
            self._problem = "the API key must be one line of ASCII text"
        elif self._url.userinfo:  # httpx would log it with each request
            login = f"{self._url.username}:{self._url.password}"
            headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
            self._url = self._url.copy_with(userinfo=b"")
        elif key:
            headers["authorization"] = f"Bearer {key}"
        self._headers = httpx.Headers(headers)  # whose repr hides the key

    def connect(self, http_class: Any, **options: Any) -> Any:
        if self._problem:
            raise InvalidInput(self._problem)
        return http_class(base_url=self._url, headers=self._headers, **options)


def _parsed(text: str) -> httpx.URL | None:
    """A password with a bare / or # in it would be read as a port and a path, and then be shown as one."""
    try:
        url = httpx.URL(str(text).strip())
    except (httpx.InvalidURL, UnicodeError):
        return None
    is_whole = url.scheme in ("http", "https") and url.host and b"@" not in url.raw_path and not url.fragment
    return url if is_whole else None


def without_secret(text: str, headers: httpx.Headers) -> str:
    """What something on the way has said, which may quote the request."""
    secret = headers.get("authorization", "").partition(" ")[2]
    return text.replace(secret, "[secret]") if secret else text
