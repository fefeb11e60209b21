"""The client behind a proxy: what it sends again, and that it shows no key or password."""

import base64
import http.server
import io
import logging
import subprocess
import threading
import traceback

import msgpack
import pytest
from rich.console import Console
from rich.traceback import Traceback

import opserve
from opserve_client import Client, transport
from opserve_service import create_app
from opserve_service.app.requests import Headers, read_request
from tests.servers import OPSERVE, free_port

SECRET = "made-up-secret"


class Proxy(http.server.BaseHTTPRequestHandler):
    """Answers with its server's `status`, or else drops the connection. The default body quotes the key."""

    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(self.headers["authorization"])
        if self.server.status:
            body = self.server.body or f"no way for {self.headers['authorization']}".encode()
            self.send_response(self.server.status)
            self.send_header("content-length", len(body))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_PUT = do_DELETE = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(monkeypatch):
    monkeypatch.setattr(transport, "_FIRST_DELAY", 0)
    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.seen, server.status, server.body = [], None, b""
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


ONCE_ONLY = [
    lambda client: client.graph("m").apply_passes("optimize", save_as="m"),
    lambda client: client.put_graph("m", client.graph("other"), if_match="digest"),
    lambda client: client.put_graph("m", client.graph("other"), replace=False),
    lambda client: client.delete_graph("m"),
    lambda client: client.delete_op("f"),
]


def attempts(proxy, call, problem=None):
    proxy.seen.clear()
    with (
        Client(f"http://{proxy.address}", retries=2) as client,
        pytest.raises(opserve.OpserveError, match=problem),
    ):
        call(client)
    return len(proxy.seen)


@pytest.mark.parametrize(("status", "harmless"), [(429, 3), (502, 3), (503, 3), (504, 1), (None, 3)])
def test_a_proxys_failure_repeats_only_harmless_calls(proxy, status, harmless):
    proxy.status = status
    assert [attempts(proxy, call, "may have run") for call in ONCE_ONLY] == [1] * len(ONCE_ONLY)
    assert attempts(proxy, lambda client: client.op("relu")([1])) == harmless


@pytest.mark.parametrize(
    ("status", "code", "count"), [(429, "overloaded", 3), (503, "unavailable", 3), (504, "timeout", 1)]
)
def test_the_servers_own_refusal_says_whether_a_call_ran(proxy, status, code, count):
    proxy.status, proxy.body = status, msgpack.packb({"error": {"code": code, "message": "not now"}})
    assert [attempts(proxy, call, "^not now$") for call in ONCE_ONLY] == [count] * len(ONCE_ONLY)


def all_that_shows(error):
    """Its traceback below the test's own frame, with locals and with every exception that it holds."""
    assert error.__context__ is None or not error.__suppress_context__
    frames, console = error.__traceback__.tb_next, Console(file=io.StringIO(), width=1000)
    console.print(
        Traceback.from_exception(type(error), error, frames, show_locals=True, locals_max_string=1000)
    )
    plain = traceback.TracebackException(type(error), error, frames, capture_locals=True)
    return console.file.getvalue() + "".join(plain.format()) + repr(error)


@pytest.mark.parametrize(
    ("url", "key", "status"),
    [
        ("http://{proxy}", f"{SECRET}\n", None),
        ("http://{proxy}", SECRET, 400),
        ("http://{proxy}", f"{SECRET}\nsecond line", None),
        ("http://{proxy}", f"{SECRET}\udcff", None),
        ("http://{proxy}", SECRET.encode(), None),
        ("http://{proxy}", f"é{SECRET}", None),
        ("http://{nobody}", SECRET, None),
        ("{proxy}", SECRET, None),
        (f"http://me:{SECRET}@{{proxy}}", None, 400),
        (f"http://me:{SECRET}@{{nobody}}", None, None),
        (f"http://me:{SECRET}/@{{proxy}}", None, None),
        (f"me:{SECRET}@{{proxy}}", None, None),
    ],
)
def test_no_failure_shows_a_key_or_a_password(proxy, caplog, url, key, status):
    caplog.set_level(logging.DEBUG)
    proxy.status = status
    with pytest.raises(opserve.OpserveError) as caught:
        Client(
            url.format(proxy=proxy.address, nobody=f"127.0.0.1:{free_port()}"), api_key=key, retries=0
        ).list_ops()
    shown = all_that_shows(caught.value) + caplog.text
    assert SECRET not in shown and base64.b64encode(f"me:{SECRET}".encode()).decode() not in shown


def test_a_password_in_the_url_is_sent_and_never_printed(proxy):
    command = [*OPSERVE, "ops", "--url", f"http://me:{SECRET}%2F@{proxy.address}"]
    proxy.status = 400
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stderr == "opserve: HTTP 400: no way for Basic [secret]\n"
    assert proxy.seen == ["Basic " + base64.b64encode(f"me:{SECRET}/".encode()).decode()]


def test_a_key_from_a_file_works_on_both_sides(start, monkeypatch):
    server = start("--access-log", plugins=(), env={"OPSERVE_API_KEY": f"{SECRET}\n"})
    monkeypatch.setenv("OPSERVE_API_KEY", f"{SECRET}\r\n")
    assert server.client().op("relu")([-1, 2]).tolist() == [0, 2]
    with pytest.raises(opserve.Unauthorized):
        server.client(api_key=f"not-{SECRET}").list_ops()
    assert SECRET not in server.log.read_text()


def test_the_servers_objects_show_no_key(tmp_path):
    with pytest.raises(opserve.InvalidInput) as caught:
        create_app(store=tmp_path, api_key=SECRET, write_key=SECRET, max_call_bytes="much")
    headers = Headers([(b"authorization", f"Bearer {SECRET}".encode())])
    request = read_request("GET", "/", b"", headers, None, "")
    assert SECRET not in all_that_shows(caught.value) + repr(request) + repr(headers)
