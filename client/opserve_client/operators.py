"""An operator on a server, bound to its kwargs."""

import copy
from collections.abc import Sequence
from typing import Any

from opserve.base.arrays import Array, as_dtype
from opserve.base.bare import as_inputs
from opserve.base.progress import Listener
from opserve.operators.binding import Inferred
from opserve.operators.call import Forward
from opserve.operators.kwargs import to_native
from opserve.wire import messages as m
from opserve.wire.calling import Names, one_or_tuple
from opserve.wire.methods import How, OperatorMethods, Rest
from opserve.wire.modes import Mode, in_mode
from opserve.wire.tensors import dtype_name
from opserve_client.transport import Transport, path_of
from opserve_client.values import natives, received, received_shape, received_within


def _dtype_names(dtypes: Sequence[Any] | None) -> Any:
    return dtypes and [None if dtype is None else dtype_name(as_dtype(dtype)) for dtype in dtypes]


class RemoteOp(OperatorMethods[Mode]):
    __all__ = (*OperatorMethods.__all__, "describe", "info")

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
            fields = {"is_train": is_train, "input_count": input_count, "version": version}
            self._descriptions[key] = known = await self._post(
                "describe", m.Describe, m.Description, **fields
            )
        return known

    async def _forward(self, inputs: Sequence[Any], how: How, shared: Names = None) -> Forward:
        fields = {"inputs": as_inputs(inputs), "is_train": how.is_train or None, "seed": how.seed}
        reply: Any = await self._compute(
            "forward", m.OpForward, m.OpOutputs, how.on_progress, shared=shared, **fields
        )
        return Forward([*map(received, reply.outputs)], received_within(reply.aux), reply.seed, reply.version)

    async def _derive(
        self, action: str, inputs: Sequence[Any], how: How, **fields: Any
    ) -> tuple[list[Array], Any]:
        request, reply, field = m.OP_DERIVATIVES[action]
        fields |= {"inputs": as_inputs(inputs), "is_train": how.is_train, "seed": how.seed}
        answer = await self._compute(action, request, reply, how.on_progress, **fields)
        return received_within(getattr(answer, "outputs", [])), received_within(getattr(answer, field))

    async def _vjp(self, inputs: Sequence[Any], how: How, wrt: Names) -> tuple[Forward, Rest]:
        """Only what backward reads is kept and sent, and the states. Other inputs are a dtype and a shape."""
        arrays: list[Array] = as_inputs(inputs)
        forward = await self._forward(arrays, how)
        about: m.Description = await self._describe(how.is_train, len(arrays), forward.version)
        nothing = m.BackwardDependency(out_grads=[], inputs=[], outputs=[])
        needed: m.BackwardDependency = about.backward_dependency or nothing
        whole = {*needed.inputs, *about.aux}

        def kept(name: str, x: Array) -> Any:
            is_whole = x is None or name in whole
            return copy.copy(x) if is_whole else {"dtype": dtype_name(x.dtype), "shape": x.shape}

        pairs = zip(about.outputs, forward.outputs, strict=True)
        outputs = [y.copy() if name in needed.outputs else None for name, y in pairs]
        same: dict[str, Any] = {"inputs": [*map(kept, about.arguments + about.aux, arrays)], "wrt": wrt}
        same |= {
            "outputs": outputs,
            "is_train": how.is_train,
            "seed": forward.seed,
            "version": forward.version,
        }
        unread, states = {at for at, x in enumerate(about.outputs) if x not in needed.out_grads}, forward.aux

        async def rest(out_grads: list[Array | None]) -> tuple[Any, Any]:
            fields = same | {"out_grads": [None if at in unread else x for at, x in enumerate(out_grads)]}
            reply = await self._compute("backward", m.OpBackward, m.OpGrads, how.on_progress, **fields)
            return one_or_tuple(received_within(reply.in_grads)), received_within(reply.aux) or states

        return forward, rest

    @in_mode
    async def describe(
        self,
        shapes: Sequence[Any] | None = None,
        *,
        dtypes: Sequence[Any] | None = None,
        is_train: bool = False,
    ) -> m.Description:
        """The names of its `arguments`, `aux`, `outputs`, `resources` and `backward_dependency`.

        A traced operator also has `compiled` and `reason`, for a shape and a dtype per input.
        """
        self._descriptions.clear()
        fields = {"shapes": to_native(shapes), "dtypes": _dtype_names(dtypes), "is_train": is_train}
        return await self._post("describe", m.Describe, m.Description, **fields)  # type: ignore[no-any-return]

    @in_mode
    async def info(self) -> m.OpInfo:
        """Its `name`, `doc`, `version` and `kwargs`."""
        return await self._transport.call("GET", path_of("ops", self.name), None, m.OpInfo)  # type: ignore[no-any-return]

    @in_mode
    async def infer_shape(
        self, *shapes: Any, dtypes: Sequence[Any] | None = None, is_train: bool = False
    ) -> Inferred:
        """The `inputs`, `outputs`, `output_dtypes` and `constraints`. A dimension may be a name, or None."""
        names = _dtype_names(dtypes)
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
