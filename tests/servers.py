"""Real server processes on loopback, for tests and benchmarks."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

from opserve_client import Client

ROOT = Path(__file__).parents[1]
OPSERVE = [sys.executable, "-m", "opserve_service"]
DOORS = {"serve": OPSERVE, "app": [sys.executable, "-P", ROOT / "tests" / "app_server.py"]}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=60):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} seconds"
        time.sleep(0.02)
    return value


class Process:
    """A program that listens on `port`, with its output in a file. It is ended with the `with` block."""

    def __init__(self, command, port, log, env=None, ready_path=None, **options):
        self.port, self.log, self.url = port, Path(log), f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        with self.log.open("ab") as output:
            variables = {
                k: v
                for k, v in os.environ.items()
                if not k.startswith("OPSERVE_") or k == "OPSERVE_CACHE_DIR"
            }
            command = list(map(str, command))
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, env=variables | (env or {}), **options
            )
        if ready_path is not None:
            try:
                wait_for(lambda: self._answers(ready_path))
            except BaseException:
                self.stop()
                raise

    def _answers(self, path):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.http.get(path).status_code < 500
        except httpx.TransportError:
            return False

    @property
    def family(self):
        return [main := psutil.Process(self.process.pid), *main.children(recursive=True)]

    def memory(self):
        """Proportional set size of all its processes, which counts shared pages once."""
        return sum(member.memory_full_info().pss for member in self.family)

    def stop(self):
        self.http.close()
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            try:
                self.process.wait(20)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


class Server(Process):
    def __init__(self, folder, *flags, port=None, env=None, ready_path="/readyz", command=OPSERVE, **options):
        port, self.store = port or free_port(), Path(folder) / "store"
        command = [*command, "serve", "--port", port, "--store", self.store, *flags]
        super().__init__(command, port, Path(folder) / f"server-{port}.log", env, ready_path, **options)

    def client(self, **options):
        return Client(self.url, **{"retries": 0, **options})

    def post(self, path, **body):
        return self.http.post(path, json=body)

    @property
    def workers(self):
        return psutil.Process(self.process.pid).children()

    @property
    def events(self):
        return [json.loads(line) for line in self.log.read_text().splitlines() if line.startswith("{")]

    def metric(self, series):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"opserve_{series}"))


def address_of(server):
    """Its gRPC door's."""
    return f"127.0.0.1:{next(x['grpc_port'] for x in server.events if x['event'] == 'listening')}"


def nginx(folder, *servers, site=None):
    """deploy/nginx.conf, or another site that listens on 8000, in front of the servers."""
    port, folder, site = free_port(), Path(folder), site or (ROOT / "deploy" / "nginx.conf").read_text()
    site = site.replace("listen 8000", f"listen 127.0.0.1:{port}")
    for name, server in zip(("first", "second"), (servers * 2)[:2], strict=True):
        site = site.replace(f"{name}:8000", f"127.0.0.1:{server.port}")
    temporary = "".join(
        f"{kind}_temp_path {folder}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    main = f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}}"
    main += f"http {{ access_log off; {temporary} {site} }}"
    (folder / "nginx.conf").write_text(main)
    command = [shutil.which("nginx") or "/usr/sbin/nginx", "-e", "stderr", "-c", folder / "nginx.conf"]
    return Process(command, port, folder / "nginx.log", ready_path="/readyz")
