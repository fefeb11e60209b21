"""`opserve serve`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from opserve_service.cli.loading import read_files
from opserve_service.cli.options import Plugins, pairs


def _flag(name: str, help: str, **more: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"OPSERVE_{name.upper().replace('-', '_')}", help=help, **more)


def _size(name: str, help: str, default: str) -> Any:
    return _flag(name, f"{help} By default {default}, or less to fit a container.", metavar="SIZE")


def serve(
    host: Annotated[
        str, _flag("host", "Beyond loopback, this needs $OPSERVE_API_KEY or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, _flag("port", "0 picks a free one.", min=0, max=65535)] = 8000,
    grpc_port: Annotated[
        int | None, _flag("grpc-port", "Serve the Open Inference Protocol over gRPC too.", min=0, max=65535)
    ] = None,
    plugin: Plugins = None,
    model: Annotated[list[str] | None, _flag("model", "Store a model at start.", metavar="NAME=PATH")] = None,
    store: Annotated[Path | None, _flag("store", "By default, in your data folder.")] = None,
    workers: Annotated[
        int | None, _flag("workers", "By default, one per four cores, or per GPU.", min=1)
    ] = None,
    threads: Annotated[
        int | None, _flag("threads", "Per worker. By default, its share of the cores.", min=1)
    ] = None,
    timeout: Annotated[float, _flag("timeout", "Seconds that a call may run.", min=0.001)] = 60,
    device: Annotated[str, _flag("device", "cpu, cuda, or a list such as cuda:0,cuda:1.")] = "cpu",
    reload: Annotated[bool, _flag("reload", "Start new workers when a plugin changes.")] = False,
    warm: Annotated[bool, _flag("warm", "Compile the common kernels before becoming ready.")] = False,
    no_auth: Annotated[bool, _flag("no-auth", "Serve beyond loopback without a key.")] = False,
    allow_host: Annotated[list[str] | None, _flag("allow-host", "A Host name to accept on loopback.")] = None,
    ssl_certfile: Annotated[Path | None, _flag("ssl-certfile", "Serve TLS.", exists=True)] = None,
    ssl_keyfile: Annotated[Path | None, _flag("ssl-keyfile", "The certificate's key.", exists=True)] = None,
    access_log: Annotated[
        bool, _flag("access-log", "Log every request, not only failures and changes.")
    ] = False,
    client_timeout: Annotated[
        float, _flag("client-timeout", "Seconds that a client may stall.", min=0.1)
    ] = 30,
    max_call_bytes: Annotated[
        str | None, _size("max-call-bytes", "Of a request, and of its reply.", "256MiB")
    ] = None,
    max_graph_bytes: Annotated[
        str | None, _size("max-graph-bytes", "Of one that carries a graph.", "2GiB")
    ] = None,
    max_memory_bytes: Annotated[
        str | None, _size("max-memory-bytes", "Working memory of one call.", "4GiB")
    ] = None,
    max_queue_bytes: Annotated[
        str | None, _size("max-queue-bytes", "Of all bodies held at once.", "1GiB")
    ] = None,
    max_session_bytes: Annotated[
        str | None, _size("max-session-bytes", "Of a worker's sessions.", "a quarter of the working memory")
    ] = None,
    max_queue: Annotated[int, _flag("max-queue", "Calls that may wait.", min=0)] = 256,
    max_nodes: Annotated[int, _flag("max-nodes", "Of a graph.", min=1)] = 100_000,
    max_rank: Annotated[int, _flag("max-rank", "Dimensions of a tensor.", min=1, max=32)] = 32,
) -> None:
    """Start the server."""
    from opserve.base.errors import InvalidInput
    from opserve.base.limits import limits
    from opserve_service.calls.access import Access
    from opserve_service.handlers.context import Context
    from opserve_service.http import server
    from opserve_service.http.heads import is_loopback
    from opserve_service.log import start_logging
    from opserve_service.settings import settings_for
    from opserve_service.store.models import store_files

    open_grpc = None if grpc_port is None else _grpc_door(host, grpc_port, ssl_certfile, ssl_keyfile)
    access = Access.of()
    if not (is_loopback(host) or access.key or no_auth):
        raise InvalidInput(f"serving on {host} needs a key in OPSERVE_API_KEY, or --no-auth")
    hosts = tuple(name.lower() for name in allow_host or ()) if is_loopback(host) else None
    settings = settings_for(
        plugins=plugin or (),
        store=store,
        workers=workers,
        threads=threads,
        device=device,
        timeout=timeout,
        client_timeout=client_timeout,
        reload=reload,
        warm=warm,
        access_log=access_log,
        max_call_bytes=max_call_bytes,
        max_graph_bytes=max_graph_bytes,
        max_memory_bytes=max_memory_bytes,
        max_session_bytes=max_session_bytes,
        max_nodes=max_nodes,
        max_rank=max_rank,
        max_queue=max_queue,
        max_queue_bytes=max_queue_bytes,
    )
    context, limits.nodes = Context(settings), max_nodes
    start_logging()
    for name, path in pairs(model, "NAME=PATH").items():
        store_files(context.store.graphs, name, path, read_files)
    tls = {"ssl_certfile": ssl_certfile, "ssl_keyfile": ssl_keyfile}
    server.serve(context, access, hosts, open_grpc, host=host, port=port, **tls)


def _grpc_door(host: str, port: int, certificate: Path | None, key: Path | None) -> Any:
    from opserve.base.errors import InvalidInput

    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # workers are forked only to be executed
    try:
        from opserve_service.grpc.listener import Listener
    except ModuleNotFoundError as error:
        raise InvalidInput(f"--grpc-port needs `pip install 'opserve[grpc]'`: {error}") from None
    return lambda service: Listener(service, host, port, certificate, key)
