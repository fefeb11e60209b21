"""A graph in a server's store."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import opserve
from opserve.base.arrays import TENSOR_DTYPES, Array, as_dtype
from opserve.base.bare import Bare, exact, settle_named
from opserve.base.progress import Listener
from opserve.base.specs import Spec
from opserve.wire import messages as m
from opserve.wire.calling import (
    BackwardFunction,
    GraphShapes,
    Outcome,
    Results,
    all_but,
    named_tangents,
    named_tensors,
    one_or_tuple,
    optional_grads,
    spread_grads,
)
from opserve.wire.tensors import dtype_name
from opserve_client.modes import HasMode, Mode, remote
from opserve_client.transport import Transport, path_of
from opserve_client.values import (
    natives,
    received,
    received_blocks,
    received_by_name,
    received_graph,
    received_shape,
)

# The server chooses a list's dtype. Past this many numbers, asking it first and sending an array is cheaper.
_LONG_LIST = 1 << 16


def sent_samples(samples: Sequence[Mapping[str, Any]] | None) -> dict[str, Any]:
    """The field of a request, if there are any."""
    if samples is None:
        return {}
    calls = list(samples)
    if not all(isinstance(sample, Mapping) for sample in calls):
        raise opserve.InvalidInput("samples must be a list of {input name: array}")
    return {"samples": [named_tensors(sample) for sample in calls]}


_REQUESTS: dict[str, Any] = {
    "forward": m.GraphForward,
    "backward": m.GraphBackward,
    "grad": m.GraphGrad,
    "jvp": m.GraphJvp,
    "hvp": m.GraphHvp,
    "jacobian": m.GraphJacobian,
    "hessian": m.GraphHessian,
}

Names = Sequence[str] | None
Named = Mapping[str, Any]


class RemoteGraph(HasMode[Mode]):
    """Calls reach whatever is stored under the name then, unless they name a `digest`."""

    __all__ = (
        "apply_passes", "digest", "download", "grad", "hessian", "hvp", "infer_shape", "info",
        "jacobian", "jvp", "map", "name", "reports", "run", "vjp",
    )  # fmt: skip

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
        self, inputs: Mapping[str, Any], on_progress: Listener | None = None, action: str = "", **fields: Any
    ) -> Outcome:
        if long := [
            name for name, x in inputs.items() if type(x) is Bare and exact(x.numbers).size > _LONG_LIST
        ]:
            info: Any = await self._transport.call("GET", path_of("graphs", self.name), None, m.GraphInfo)
            dtypes = {x.name: TENSOR_DTYPES[x.dtype] for x in info.inputs if not x.dtype_assumed}
            inputs = {
                **inputs,
                **settle_named({name: inputs[name] for name in long if name in dtypes}, dtypes),
            }
        action = action or ("jvp" if "tangents" in fields else "backward" if "wrt" in fields else "forward")
        message = _REQUESTS[action](inputs=dict(inputs), **fields)
        reply: Any = await self._transport.compute(
            "graphs", self.name, action, message, m.GraphOutputs, on_progress
        )
        return Outcome(
            outputs=[*map(received, reply.outputs)],
            output_names=reply.output_names,
            aux=received_by_name(reply.aux),
            grads=received_by_name(reply.grads),
            seed=reply.seed,
            digest=reply.digest,
            profile=reply.profile,
            versions=reply.versions,
            tangents=reply.tangents and [*map(received, reply.tangents)],
            hvp=received_by_name(reply.hvp),
            jacobian=received_blocks(reply.jacobian),
            hessian=received_blocks(reply.hessian),
        )

    async def output_specs(self, inputs: Mapping[str, Spec], is_train: bool = False) -> list[Spec]:
        """The outputs' shapes and dtypes, before any run. None is unknown."""
        shapes = natives({name: x.shape for name, x in inputs.items()})
        dtypes = {name: dtype_name(as_dtype(x.dtype)) for name, x in inputs.items()}
        reply = await self._post(
            "infer_shape", {"shapes": shapes, "dtypes": dtypes, "is_train": is_train}, m.GraphShapes
        )
        found = zip(reply.outputs, reply.output_dtypes, strict=True)
        return [Spec(received_shape(shape), name and TENSOR_DTYPES[name]) for shape, name in found]

    @remote
    async def __call__(self, /, **inputs: Any) -> Any:
        """The output, or a tuple of several."""
        return one_or_tuple((await self.execute(named_tensors(inputs))).outputs)

    @remote
    async def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        profile: bool = False,
        digest: str | None = None,
        on_progress: Listener | None = None,
    ) -> Results:
        """The outputs by name. `inputs` may override parameters, and `outputs` may name any nodes'."""
        outcome = await self.execute(
            named_tensors(inputs),
            outputs=outputs,
            is_train=is_train,
            seed=seed,
            profile=profile,
            digest=digest,
            on_progress=on_progress,
        )
        return outcome.results()

    @remote
    async def vjp(
        self,
        inputs: Mapping[str, Any] | None = None,
        /,
        *,
        wrt: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        **named: Any,
    ) -> tuple[Any, BackwardFunction]:
        """The output, and a function from its gradient to those of `wrt` (by default, the inputs).

        That function keeps this call's mode and seed, and fails if the graph or a plugin has been replaced.
        """
        arrays = copy.deepcopy(named_tensors({**(inputs or {}), **named}))
        forward = await self.execute(arrays, outputs=outputs, is_train=is_train, seed=seed)
        same = {"outputs": outputs, "is_train": is_train, **forward.pinned()}

        async def backward(*out_grads: Any) -> dict[str, Array] | None:
            grads, names = spread_grads(out_grads, forward.outputs), list(arrays if wrt is None else wrt)
            outcome = await self.execute(arrays, out_grads=grads, wrt=names, **same)
            pullback.aux = outcome.aux
            return outcome.grads

        pullback: BackwardFunction = BackwardFunction(self.as_mode_calls(backward), forward.aux)
        return one_or_tuple(forward.outputs), pullback

    @remote
    async def map(
        self,
        inputs: Named | None = None,
        /,
        *,
        shared: Sequence[str] = (),
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        **named: Any,
    ) -> Any:
        """A call for each row of the inputs outside `shared`, with the outputs stacked. It is one request."""
        arrays: dict[str, Any] = named_tensors({**(inputs or {}), **named})
        mode = {"outputs": outputs, "is_train": is_train, "seed": seed, "mapped": all_but([*arrays], shared)}
        return one_or_tuple((await self.execute(arrays, None, "forward", **mode)).outputs)

    @remote
    async def grad(
        self,
        inputs: Named | None = None,
        /,
        *,
        wrt: Names = None,
        out_grads: Sequence[Any] | None = None,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        **named: Any,
    ) -> tuple[Any, dict[str, Array]]:
        """The output, and the gradients of `wrt` (by default, the floating inputs)."""
        arrays, mode = (
            named_tensors({**(inputs or {}), **named}),
            {"outputs": outputs, "is_train": is_train, "seed": seed},
        )
        outcome = await self.execute(
            arrays, None, "grad", wrt=wrt, out_grads=optional_grads(out_grads), **mode
        )
        return one_or_tuple(outcome.outputs), outcome.grads or {}

    @remote
    async def jvp(
        self,
        inputs: Named,
        tangents: Named,
        *,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
    ) -> tuple[Any, Any]:
        """The output, and its derivative along the tangents of some inputs and parameters."""
        mode = {"outputs": outputs, "is_train": is_train, "seed": seed}
        outcome = await self.execute(
            named_tensors(inputs), None, "jvp", tangents=named_tangents(tangents), **mode
        )
        return one_or_tuple(outcome.outputs), one_or_tuple(outcome.tangents or [])

    @remote
    async def hvp(
        self,
        inputs: Named,
        tangents: Named,
        *,
        wrt: Names = None,
        out_grads: Sequence[Any] | None = None,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
    ) -> dict[str, Array]:
        """The derivative of each gradient along the tangents."""
        fields = {"tangents": named_tangents(tangents), "wrt": wrt, "out_grads": optional_grads(out_grads)}
        mode = {"outputs": outputs, "is_train": is_train, "seed": seed}
        return (await self.execute(named_tensors(inputs), None, "hvp", **fields, **mode)).hvp or {}

    @remote
    async def jacobian(
        self,
        inputs: Named | None = None,
        /,
        *,
        wrt: Names = None,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
        **named: Any,
    ) -> dict[str, dict[str, Array]]:
        """By output and then by input, an array of the output's shape followed by the input's."""
        arrays, mode = (
            named_tensors({**(inputs or {}), **named}),
            {"outputs": outputs, "is_train": is_train, "seed": seed},
        )
        return (await self.execute(arrays, on_progress, "jacobian", wrt=wrt, **mode)).jacobian or {}

    @remote
    async def hessian(
        self,
        inputs: Named | None = None,
        /,
        *,
        wrt: Names = None,
        out_grads: Sequence[Any] | None = None,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
        **named: Any,
    ) -> dict[str, dict[str, Array]]:
        """By two inputs, an array of the first's shape followed by the second's."""
        arrays, mode = (
            named_tensors({**(inputs or {}), **named}),
            {"outputs": outputs, "is_train": is_train, "seed": seed},
        )
        outcome = await self.execute(
            arrays, on_progress, "hessian", wrt=wrt, out_grads=optional_grads(out_grads), **mode
        )
        return outcome.hessian or {}

    @remote
    async def infer_shape(
        self, shapes: Mapping[str, Any], *, outputs: Sequence[str] | None = None
    ) -> GraphShapes:
        """Shapes throughout, from those of some inputs. A dimension may be a name, or None."""
        reply: Any = await self._post(
            "infer_shape", {"shapes": natives(shapes), "outputs": outputs}, m.GraphShapes
        )
        arguments = {name: received_shape(shape) for name, shape in reply.arguments.items()}
        aux = {name: received_shape(shape) for name, shape in reply.aux.items()}
        return GraphShapes(arguments, aux, [*map(received_shape, reply.outputs)], reply.constraints)

    @remote
    async def info(self) -> m.GraphInfo[Any]:
        """Its `digest`, `inputs`, `output_names`, `missing_ops`, batching and `symbol`, as they are now."""
        return await self._transport.call("GET", path_of("graphs", self.name), None, m.GraphInfo)  # type: ignore[no-any-return]

    @remote
    async def download(self) -> "opserve.Graph":
        path = path_of("graphs", self.name) + "?params=true"
        return received_graph(await self._transport.call("GET", path, None, m.GraphInfo))

    @remote
    async def apply_passes(
        self,
        *passes: str | tuple[str, Mapping[str, Any]],
        save_as: str,
        shapes: Mapping[str, Any] | None = None,
        verify: bool | float = False,
        samples: Sequence[Mapping[str, Any]] | None = None,
        batch_size: int | None = None,
        batch_wait: float | None = None,
    ) -> "RemoteGraph[Any]":
        """Apply passes, each a name or a name with options, and store the result. It has their `reports`.

        Batching that isn't given is that of the graph which it replaces, or else this one's.
        """
        choices = [
            {"name": x} if isinstance(x, str) else {"name": x[0], "options": natives(x[1])} for x in passes
        ]
        message = {"passes": choices, "save_as": save_as, "shapes": natives(shapes), "verify": verify}
        batching = {"batch_size": batch_size, "batch_wait": batch_wait}
        message |= {key: x for key, x in batching.items() if x is not None} | sent_samples(samples)
        stored = await self._post("passes", message, m.GraphInfo, repeatable=save_as != self.name)
        return RemoteGraph(self._transport, self.mode, save_as, stored)
