"""A graph in a server's store."""

from collections.abc import Mapping, Sequence
from typing import Any

import opserve
from opserve.base.arrays import TENSOR_DTYPES, Array, Precision, as_dtype
from opserve.base.bare import Bare, exact, settle_named
from opserve.base.progress import Listener
from opserve.base.specs import Spec
from opserve.wire import messages as m
from opserve.wire.calling import GraphShapes, Named, Names, Outcome, Results, named_tensors, one_or_tuple
from opserve.wire.methods import GraphMethods, Rest
from opserve.wire.modes import Mode, in_mode
from opserve.wire.tensors import dtype_name
from opserve_client.sessions import RemoteSession
from opserve_client.transport import Transport, path_of
from opserve_client.values import natives, received_by_name, received_graph, received_shape, received_within

# The server chooses a list's dtype. Past this many numbers, asking it first and sending an array is cheaper.
_LONG_LIST = 1 << 16
_DERIVATIVES = ("grads", "tangents", "hvp", "jacobian", "hessian")


def sent_samples(samples: Sequence[Mapping[str, Any]] | None) -> dict[str, Any]:
    """The field of a request, if there are any."""
    if samples is None:
        return {}
    calls = list(samples)
    if not all(isinstance(sample, Mapping) for sample in calls):
        raise opserve.InvalidInput("samples must be a list of {input name: array}")
    return {"samples": [named_tensors(sample) for sample in calls]}


class RemoteGraph(GraphMethods[Mode]):
    """Calls reach whatever is stored under the name then, unless they name a `digest`."""

    __all__ = (*GraphMethods.__all__, "apply_passes", "digest", "download", "info", "name", "reports")

    def __init__(self, transport: Transport, mode: Mode, name: str, stored: Any = None) -> None:
        self.name = name
        self.digest: str | None = stored and stored.digest  # as this client stored it
        self.reports: list[dict[str, Any]] = (stored and stored.reports) or []  # of the passes that made it
        self._transport: Transport = transport
        self.mode = mode

    def __repr__(self) -> str:
        return f"<RemoteGraph {self.name}>"

    async def _post(self, action: str, message: Any, reply: Any, repeatable: bool = True) -> Any:
        return await self._transport.call(
            "POST", path_of("graphs", self.name, action), message, reply, repeatable=repeatable
        )

    async def execute(
        self, inputs: Named, on_progress: Listener | None, action: str, **fields: Any
    ) -> Outcome:
        long = {
            name: x for name, x in inputs.items() if type(x) is Bare and exact(x.numbers).size > _LONG_LIST
        }
        if long:
            info: Any = await self._transport.call("GET", path_of("graphs", self.name), None, m.GraphInfo)
            dtypes = {x.name: TENSOR_DTYPES[x.dtype] for x in info.inputs if not x.dtype_assumed}
            inputs = {**inputs, **settle_named({name: long[name] for name in long.keys() & dtypes}, dtypes)}
        message = m.GRAPH_CALLS[action](inputs=dict(inputs), **fields)
        reply = await self._transport.compute(
            "graphs", self.name, action, message, m.GraphOutputs, on_progress
        )
        return Outcome(
            received_within(reply.outputs),
            reply.output_names,
            received_by_name(reply.aux),
            seed=reply.seed,
            digest=reply.digest,
            profile=reply.profile,
            versions=reply.versions,
            **{
                field: received_within(x)
                for field in _DERIVATIVES
                if (x := getattr(reply, field)) is not None
            },
        )

    async def _vjp(
        self, inputs: Named, wrt: list[str], seed: int | None, **mode: Any
    ) -> tuple[Outcome, Rest]:
        forward = await self.execute(inputs, None, "forward", seed=seed, **mode)

        async def rest(out_grads: list[Array | None]) -> tuple[Any, Any]:
            fields = {"out_grads": out_grads, "wrt": wrt, **mode, **forward.pinned()}
            outcome = await self.execute(inputs, None, "backward", **fields)
            return outcome.grads or {}, outcome.aux

        return forward, rest

    async def output_specs(self, inputs: Mapping[str, Spec], is_train: bool = False) -> list[Spec]:
        """The outputs' shapes and dtypes, before any run. None is unknown."""
        shapes = natives({name: x.shape for name, x in inputs.items()})
        dtypes = {name: dtype_name(as_dtype(x.dtype)) for name, x in inputs.items()}
        reply = await self._post(
            "infer_shape", {"shapes": shapes, "dtypes": dtypes, "is_train": is_train}, m.GraphShapes
        )
        found = zip(reply.outputs, reply.output_dtypes, strict=True)
        return [Spec(received_shape(shape), name and TENSOR_DTYPES[name]) for shape, name in found]

    @in_mode
    async def __call__(self, /, **inputs: Any) -> Any:
        """The output, or a tuple of several."""
        return one_or_tuple((await self.execute(named_tensors(inputs), None, "forward")).outputs)

    @in_mode
    async def run(
        self,
        inputs: Named,
        *,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        profile: bool = False,
        digest: str | None = None,
        on_progress: Listener | None = None,
    ) -> Results:
        """The outputs by name. `inputs` may override parameters, and `outputs` may name any nodes'."""
        mode = {"outputs": outputs, "is_train": is_train, "seed": seed, "profile": profile, "digest": digest}
        return (await self.execute(named_tensors(inputs), on_progress, "forward", **mode)).results()

    def session(
        self, state: Mapping[str, str], initial: Named | None = None, *, idle_seconds: float | None = None
    ) -> RemoteSession[Mode]:
        """`state` has, for some inputs, the output that is each one's next value. They stay there."""
        start = m.SessionStart(dict(state), named_tensors(initial or {}), idle_seconds)
        return RemoteSession(self._transport, self.mode, self.name, start)

    @in_mode
    async def infer_shape(self, shapes: Named, *, outputs: Names = None) -> GraphShapes:
        """Shapes throughout, from those of some inputs. A dimension may be a name, or None."""
        reply: Any = await self._post(
            "infer_shape", {"shapes": natives(shapes), "outputs": outputs}, m.GraphShapes
        )
        arguments = {name: received_shape(shape) for name, shape in reply.arguments.items()}
        aux = {name: received_shape(shape) for name, shape in reply.aux.items()}
        return GraphShapes(arguments, aux, [*map(received_shape, reply.outputs)], reply.constraints)

    @in_mode
    async def info(self) -> m.GraphInfo[Any]:
        """Its `digest`, `inputs`, `output_names`, `missing_ops`, batching and `symbol`, as they are now."""
        return await self._transport.call("GET", path_of("graphs", self.name), None, m.GraphInfo)  # type: ignore[no-any-return]

    @in_mode
    async def download(self) -> "opserve.Graph":
        path = path_of("graphs", self.name) + "?params=true"
        return received_graph(await self._transport.call("GET", path, None, m.GraphInfo))

    @in_mode
    async def apply_passes(
        self,
        *passes: str | tuple[str, Mapping[str, Any]],
        save_as: str,
        shapes: Named | None = None,
        verify: bool | float = False,
        samples: Sequence[Mapping[str, Any]] | None = None,
        batch_size: int | None = None,
        batch_wait: float | None = None,
        pad: Named | None = None,
        precision: Precision | None = None,
    ) -> "RemoteGraph[Any]":
        """Apply passes, each a name or a name with options, and store the result. It has their `reports`.

        Batching or a precision that isn't given is that of the graph which it replaces, or else this one's.
        """
        choices = [
            {"name": x} if isinstance(x, str) else {"name": x[0], "options": natives(x[1])} for x in passes
        ]
        message = {"passes": choices, "save_as": save_as, "shapes": natives(shapes), "verify": verify}
        settings: dict[str, Any] = {
            "batch_size": batch_size,
            "batch_wait": batch_wait,
            "pad": pad and natives(pad),
            "precision": precision,
        }
        message |= {key: x for key, x in settings.items() if x is not None} | sent_samples(samples)
        stored = await self._post("passes", message, m.GraphInfo, repeatable=save_as != self.name)
        return RemoteGraph(self._transport, self.mode, save_as, stored)
