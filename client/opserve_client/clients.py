"""`Client` and `AsyncClient`, which have the same methods."""

import ssl
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import httpx

import opserve
from opserve.base.arrays import Precision
from opserve.wire import messages as m
from opserve.wire.modes import Awaiting, Blocking, HasMode, Mode, in_mode
from opserve_client.address import Address
from opserve_client.graphs import RemoteGraph, sent_samples
from opserve_client.operators import RemoteOp
from opserve_client.transport import AwaitingTransport, BlockingTransport, Progress, Transport, path_of
from opserve_client.values import natives, received_graph, sent_graph


class _Client(HasMode[Mode]):
    __all__ = (
        "apply_pass", "close", "define_op", "delete_graph", "delete_op", "graph", "list_graphs", "list_ops",
        "list_passes", "op", "put_graph",
    )  # fmt: skip

    _http_class: Any
    _transport_class: type[Transport]

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = 300,
        retries: int = 5,
        progress: Progress | bool | None = None,
        verify: ssl.SSLContext | bool = True,
    ) -> None:
        """`api_key` defaults to $OPSERVE_API_KEY. Large uploads and long calls show `progress` on a terminal.

        `timeout` is the longest silence that is waited out. During a long call the server is never silent for
        more than 15 seconds.
        """
        address = Address(url, api_key)
        del url, api_key  # a traceback may show this frame's locals
        patience = httpx.Timeout(timeout, connect=10)
        connect = partial(address.connect, self._http_class, timeout=patience, verify=verify)
        self._transport = self._transport_class(connect, retries, progress)

    def op(self, name: str, /, **kwargs: Any) -> RemoteOp[Mode]:
        """An operator bound to its kwargs. Nothing is sent until it is used."""
        return RemoteOp(self._transport, self.mode, name, kwargs)

    def graph(self, name: str) -> RemoteGraph[Mode]:
        """A stored graph. Nothing is sent until it is used."""
        return RemoteGraph(self._transport, self.mode, name)

    @in_mode
    async def list_ops(self) -> list[m.OpSummary]:
        return list((await self._transport.call("GET", path_of("ops"), None, m.OpList)).ops)

    @in_mode
    async def list_passes(self) -> list[m.PassInfo]:
        return list((await self._transport.call("GET", path_of("passes"), None, m.PassList)).passes)

    @in_mode
    async def list_graphs(self) -> list[m.GraphEntry]:
        return list((await self._transport.call("GET", path_of("graphs"), None, m.GraphList)).graphs)

    @in_mode
    async def define_op(
        self,
        name: str,
        arguments: Sequence[str],
        formula: str,
        kwargs: Mapping[str, float | None] | None = None,
    ) -> RemoteOp[Any]:
        """Define an operator by a formula. `kwargs` gives defaults, or None for one that is required."""
        message = {"arguments": arguments, "formula": formula, "kwargs": kwargs}
        await self._transport.call("PUT", path_of("ops", name), message, m.OpInfo)
        return self.op(name)

    @in_mode
    async def delete_op(self, name: str) -> None:
        await self._transport.call("DELETE", path_of("ops", name), None, m.OpInfo, repeatable=False)

    @in_mode
    async def apply_pass(
        self,
        name: str,
        graph: "opserve.Graph",
        /,
        *,
        shapes: Mapping[str, Any] | None = None,
        verify: bool | float = False,
        samples: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> "opserve.Graph":
        """The graph as the server's pass leaves it, with the pass's `report`."""
        message = {
            "graph": sent_graph(graph),
            "options": natives(options),
            "shapes": natives(shapes),
            "verify": verify,
            **sent_samples(samples),
        }
        reply = await self._transport.call("POST", path_of("passes", name), message, m.PassResult)
        result = received_graph(reply.graph)
        result.report = reply.report
        return result

    @in_mode
    async def put_graph(
        self,
        name: str,
        graph: "opserve.Graph | RemoteGraph[Any]",
        *,
        if_match: str | None = None,
        replace: bool = True,
        batch_size: int | None = None,
        batch_wait: float | None = None,
        pad: Mapping[str, Any] | None = None,
        samples: Sequence[Mapping[str, Any]] | None = None,
        precision: Precision | None = None,
    ) -> RemoteGraph[Any]:
        """Store a graph, or a copy of a stored one.

        With `if_match`, only in place of that digest; without `replace`, only if the name is free.
        Batching or a precision that isn't given stays as the name has it; a copy takes its source's. The
        server checks that batching changes no result, on `samples` or else on random inputs. `pad` has a
        value for each input that may be made longer, so that calls of unequal lengths share a batch.
        """
        source = {"copy_of": graph.name} if isinstance(graph, RemoteGraph) else sent_graph(graph)
        message = source | {"batch_size": batch_size, "batch_wait": batch_wait} | sent_samples(samples)
        message |= {
            key: x
            for key, x in {"pad": pad and natives(pad), "precision": precision}.items()
            if x is not None
        }
        headers = {} if if_match is None else {"if-match": if_match}
        if not replace:
            headers["if-none-match"] = "*"
        path = path_of("graphs", name)
        stored = await self._transport.call(
            "PUT", path, message, m.GraphInfo, repeatable=not headers, headers=headers
        )
        return RemoteGraph(self._transport, self.mode, name, stored)

    @in_mode
    async def delete_graph(self, name: str) -> None:
        await self._transport.call("DELETE", path_of("graphs", name), None, m.Done, repeatable=False)


class Client(_Client[Blocking]):
    """A client whose calls block. Threads may share one, and a forked process may go on using it."""

    mode, _http_class, _transport_class = Blocking(), httpx.Client, BlockingTransport

    def close(self) -> None:
        self._transport.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Client[Awaiting]):
    """A client whose calls are awaited. `op` and `graph` send nothing, and aren't."""

    mode, _http_class, _transport_class = Awaiting(), httpx.AsyncClient, AwaitingTransport

    async def close(self) -> None:
        await self._transport.http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
