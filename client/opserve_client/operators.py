"""An operator on a server, bound to its kwargs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from opserve.base.arrays import Array, as_dtype
from opserve.base.bare import as_inputs, settle_like
from opserve.base.progress import Listener
from opserve.base.specs import Spec
from opserve.operators.binding import Inferred
from opserve.operators.call import Forward
from opserve.operators.kwargs import to_native
from opserve.wire import messages as m
from opserve.wire.calling import (
    BackwardFunction,
    all_but,
    one_or_tuple,
    optional_grads,
    spread_grads,
    tensor_list,
)
from opserve.wire.tensors import dtype_name
from opserve_client.modes import HasMode, Mode, remote
from opserve_client.transport import Transport, path_of
from opserve_client.values import natives, received, received_blocks, received_shape


@dataclass
class Saved:
    """What backward needs of one forward call, and the states. Other inputs are a dtype and a shape."""

    description: m.Description
    inputs: list[Any]
    outputs: list[Array | None]
    is_train: bool
    seed: int | None
    version: str | None
    aux: list[Array] | None = None  # if forward changed them, or the latest backward did


def _received_each(tensors: Sequence[Any]) -> Any:
    return one_or_tuple([*map(received, tensors)])


class RemoteOp(HasMode[Mode]):
    __all__ = (
        "describe", "grad", "hessian", "hvp", "infer_shape", "info", "jacobian", "jvp", "kwargs", "map",
        "name",
        "run", "vjp",
    )  # fmt: skip

    def __init__(self, transport: Transport, mode: Mode, name: str, kwargs: dict[str, Any]) -> None:
        self.name, self.kwargs = name, natives(kwargs)
        self._transport: Transport = transport
        self.mode = mode
        self._descriptions: dict[tuple[bool, int | None], m.Description] = {}

    def __repr__(self) -> str:
        return f"<RemoteOp {self.name} {self.kwargs}>"

    async def _post(self, action: str, request: Any, reply: Any, **fields: Any) -> Any:
        message = request(kwargs=self.kwargs or None, **fields)
        return await self._transport.call("POST", path_of("ops", self.name, action), message, reply)

    async def _compute(
        self, action: str, request: Any, reply: Any, on_progress: Listener | None, **fields: Any
    ) -> Any:
        message = request(kwargs=self.kwargs or None, **fields)
        return await self._transport.compute("ops", self.name, action, message, reply, on_progress)

    async def _describe(
        self, is_train: bool, input_count: int | None = None, version: str | None = None
    ) -> m.Description:
        key = (is_train, input_count)
        known = self._descriptions.get(key)
        if known is None or version not in (None, known.version):
            self._descriptions[key] = known = await self._post(
                "describe",
                m.Describe,
                m.Description,
                is_train=is_train,
                input_count=input_count,
                version=version,
            )
        return known

    async def _forward(
        self, inputs: Sequence[Array], is_train: bool, seed: int | None, on_progress: Listener | None = None
    ) -> Forward:
        reply: Any = await self._compute(
            "forward",
            m.OpForward,
            m.OpOutputs,
            on_progress,
            inputs=inputs,
            is_train=is_train or None,
            seed=seed,
        )
        return Forward(
            [*map(received, reply.outputs)],
            reply.aux and [*map(received, reply.aux)],
            reply.seed,
            reply.version,
        )

    async def forward_saving(
        self, inputs: list[Array], is_train: bool, seed: int | None, on_progress: Listener | None = None
    ) -> tuple[list[Array], Saved]:
        result = await self._forward(inputs, is_train, seed, on_progress)
        described: m.Description = await self._describe(is_train, len(inputs), result.version)
        nothing = m.BackwardDependency(out_grads=[], inputs=[], outputs=[])
        needed: m.BackwardDependency = described.backward_dependency or nothing
        whole: set[str] = {*needed.inputs, *described.aux}
        kept = [
            x if x is None or name in whole else {"dtype": dtype_name(x.dtype), "shape": x.shape}
            for name, x in zip(described.arguments + described.aux, inputs, strict=False)
        ]
        outputs = [
            x if name in needed.outputs else None
            for name, x in zip(described.outputs, result.outputs, strict=True)
        ]
        return result.outputs, Saved(
            described, kept, outputs, is_train, result.seed, result.version, result.aux
        )

    async def backward_from(
        self,
        saved: Saved,
        out_grads: Sequence[Array],
        wrt: Sequence[str] | None,
        on_progress: Listener | None = None,
    ) -> list[Array]:
        needed = saved.description.backward_dependency
        pairs = zip(saved.description.outputs, out_grads, strict=False)
        declared = [grad if needed and name in needed.out_grads else None for name, grad in pairs]
        tensors = {
            "out_grads": declared + list(out_grads[len(declared) :]),
            "inputs": saved.inputs,
            "outputs": saved.outputs,
        }
        mode = {"is_train": saved.is_train, "seed": saved.seed, "version": saved.version}
        reply: Any = await self._compute(
            "backward", m.OpBackward, m.OpGrads, on_progress, **tensors, **mode, wrt=wrt
        )
        if reply.aux:
            saved.aux = [*map(received, reply.aux)]
        return [*map(received, reply.in_grads)]

    async def push_forward(
        self, inputs: list[Array], tangents: Sequence[Any], on_progress: Listener | None = None, **env: Any
    ) -> tuple[list[Array], list[Array | None]]:
        """The outputs and their tangents. `env` may have `is_train`, `seed` and `version`."""
        given = settle_like(tensor_list(tangents, "tangents"), inputs)
        reply: Any = await self._compute(
            "jvp", m.OpJvp, m.OpTangents, on_progress, inputs=inputs, tangents=given, **env
        )
        return [*map(received, reply.outputs)], [*map(received, reply.tangents)]

    @remote
    async def __call__(self, *inputs: Any, is_train: bool = False, seed: int | None = None) -> Any:
        """The output, or a tuple of several. Inputs are the arguments, then any auxiliary states."""
        return one_or_tuple((await self._forward(as_inputs(inputs), is_train, seed)).outputs)

    @remote
    async def run(
        self,
        *inputs: Any,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> Forward:
        """The `outputs`, the new `aux` if any changed, the `seed` if one was used, and the `version`."""
        return await self._forward(as_inputs(inputs), is_train, seed, on_progress)

    @remote
    async def map(
        self, *inputs: Any, shared: Sequence[str] = (), is_train: bool = False, seed: int | None = None
    ) -> Any:
        """A call for each row of the inputs outside `shared`, with the outputs stacked. It is one request."""
        described = await self._describe(is_train, len(inputs))
        fields = {"inputs": as_inputs(inputs), "is_train": is_train, "seed": seed}
        mapped = all_but(described.arguments + described.aux, shared)
        reply = await self._compute("forward", m.OpForward, m.OpOutputs, None, **fields, mapped=mapped)
        return _received_each(reply.outputs)

    @remote
    async def grad(
        self,
        *inputs: Any,
        wrt: Sequence[str] | None = None,
        out_grads: Sequence[Any] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> tuple[Any, Any]:
        """The output and the arguments' gradients; tuples of several. Those outside `wrt` are None."""
        fields = {"inputs": as_inputs(inputs), "out_grads": optional_grads(out_grads), "wrt": wrt}
        reply = await self._compute(
            "grad", m.OpGrad, m.OpOutputsAndGrads, on_progress, **fields, is_train=is_train, seed=seed
        )
        return _received_each(reply.outputs), _received_each(reply.in_grads)

    @remote
    async def vjp(
        self,
        *inputs: Any,
        wrt: Sequence[str] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> tuple[Any, BackwardFunction]:
        """The output, and a function from its gradient to the arguments', with this call's mode and seed."""
        outputs, saved = await self.forward_saving(as_inputs(inputs), is_train, seed, on_progress)
        # Copies, so that the caller is free to change its arrays before it calls backward.
        saved.inputs = [None if x is None else x.copy() for x in saved.inputs]
        saved.outputs = [None if x is None else x.copy() for x in saved.outputs]
        likes = [Spec(x.shape, x.dtype) for x in outputs]

        async def backward(*out_grads: Any) -> Any:
            this_call = replace(saved)
            grads = await self.backward_from(this_call, spread_grads(out_grads, likes), wrt, on_progress)
            pullback.aux = this_call.aux
            return one_or_tuple(grads)

        pullback: BackwardFunction = BackwardFunction(self.as_mode_calls(backward), saved.aux)
        return one_or_tuple(outputs), pullback

    @remote
    async def jvp(
        self,
        inputs: Sequence[Any],
        tangents: Sequence[Any],
        *,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> tuple[Any, Any]:
        """The output and its derivative along a tangent per input; tuples of several. None is zero."""
        outputs, pushed = await self.push_forward(
            as_inputs(tensor_list(inputs, "inputs")), tangents, on_progress, is_train=is_train, seed=seed
        )
        return one_or_tuple(outputs), one_or_tuple(pushed)

    @remote
    async def hvp(
        self,
        inputs: Sequence[Any],
        tangents: Sequence[Any],
        *,
        wrt: Sequence[str] | None = None,
        out_grads: Sequence[Any] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> Any:
        """The derivative of each argument's gradient along a tangent per input. None is zero."""
        arrays = as_inputs(tensor_list(inputs, "inputs"))
        fields = {"inputs": arrays, "tangents": settle_like(tensor_list(tangents, "tangents"), arrays)}
        more = {"out_grads": optional_grads(out_grads), "wrt": wrt, "is_train": is_train, "seed": seed}
        reply = await self._compute("hvp", m.OpHvp, m.OpHessianProduct, on_progress, **fields, **more)
        return _received_each(reply.hvp)

    @remote
    async def hessian(
        self,
        *inputs: Any,
        wrt: Sequence[str] | None = None,
        out_grads: Sequence[Any] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> dict[str, dict[str, Array]]:
        """By two arguments, an array of the first's shape followed by the second's."""
        fields = {"inputs": as_inputs(inputs), "out_grads": optional_grads(out_grads), "wrt": wrt}
        reply = await self._compute(
            "hessian", m.OpHessianRequest, m.OpHessian, on_progress, **fields, is_train=is_train, seed=seed
        )
        return received_blocks(reply.hessian)

    @remote
    async def jacobian(
        self,
        *inputs: Any,
        wrt: Sequence[str] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> dict[str, dict[str, Array]]:
        """By output and then by argument, an array of the output's shape followed by the argument's."""
        fields = {"inputs": as_inputs(inputs), "wrt": wrt, "is_train": is_train, "seed": seed}
        reply: Any = await self._compute("jacobian", m.OpJacobianRequest, m.OpJacobian, on_progress, **fields)
        return received_blocks(reply.jacobian)

    @remote
    async def describe(self, *, is_train: bool = False) -> m.Description:
        """The names of its `arguments`, `aux`, `outputs`, `resources` and `backward_dependency`."""
        self._descriptions.clear()
        return await self._describe(is_train)

    @remote
    async def info(self) -> m.OpInfo:
        """Its `name`, `doc`, `version` and `kwargs`."""
        return await self._transport.call("GET", path_of("ops", self.name), None, m.OpInfo)  # type: ignore[no-any-return]

    @remote
    async def infer_shape(
        self, *shapes: Any, dtypes: Sequence[Any] | None = None, is_train: bool = False
    ) -> Inferred:
        """The `inputs`, `outputs`, `output_dtypes` and `constraints`. A dimension may be a name, or None."""
        names = dtypes and [None if dtype is None else dtype_name(as_dtype(dtype)) for dtype in dtypes]
        reply: Any = await self._post(
            "infer_shape", m.OpInfer, m.OpShapes, shapes=to_native(shapes), dtypes=names, is_train=is_train
        )
        found = [name and as_dtype(name) for name in reply.output_dtypes]
        return Inferred(
            [*map(received_shape, reply.inputs)],
            [*map(received_shape, reply.outputs)],
            found,
            reply.constraints,
        )
