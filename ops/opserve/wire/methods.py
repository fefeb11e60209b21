"""The methods that operators and graphs have wherever they run: on a server, or in this process."""

import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from opserve.base.arrays import Array
from opserve.base.bare import as_tensor, settle_like
from opserve.base.errors import InvalidInput
from opserve.base.progress import Listener
from opserve.base.specs import Spec
from opserve.operators.call import Forward
from opserve.wire.calling import Blocks, Named, Names, Outcome, all_but, named_tensors, one_or_tuple
from opserve.wire.modes import HasMode, Mode, in_mode

# From the outputs' gradients to the inputs', and to the states that have changed.
Rest: TypeAlias = Callable[[list[Array | None]], Awaitable[tuple[Any, Any]]]


class How(NamedTuple):
    """What every call of an operator may be told."""

    is_train: bool
    seed: int | None
    on_progress: Listener | None


def _names(names: Names) -> list[str] | None:
    return [names] if isinstance(names, str) else None if names is None else [*names]


def _listed(tensors: Any, what: str) -> list[Any]:
    if not isinstance(tensors, list | tuple):
        raise InvalidInput(f"it takes a list of {what}, as in [x]; got {type(tensors).__name__}")
    return [None if x is None else as_tensor(x) for x in tensors]


def _named(tensors: Any, what: str) -> dict[str, Any]:
    if not isinstance(tensors, Mapping):
        raise InvalidInput(f"it takes a dict of {what} by name; got {type(tensors).__name__}")
    return {name: as_tensor(x) for name, x in tensors.items() if x is not None}


def _inputs(inputs: Named | None, named: Named) -> dict[str, Any]:
    return ({} if inputs is None else _named(inputs, "inputs")) | named_tensors(named)


def _weighted(wrt: Names, out_grads: Any) -> dict[str, Any]:
    return {"wrt": _names(wrt), "out_grads": None if out_grads is None else _listed(out_grads, "out_grads")}


def _mode(outputs: Names, is_train: bool, seed: int | None) -> dict[str, Any]:
    return {"outputs": _names(outputs), "is_train": is_train, "seed": seed}


class BackwardFunction(HasMode[Mode]):
    """What `vjp` gives beside the output. `aux` has the states that forward and the latest call changed."""

    __all__ = ("aux",)

    def __init__(self, mode: Mode, forward: Forward | Outcome, rest: Rest) -> None:
        self.mode, self.aux, self._rest = mode, forward.aux, rest
        self._outputs = [Spec(y.shape, y.dtype) for y in forward.outputs]

    @in_mode
    async def __call__(self, *out_grads: Any) -> Any:
        """It takes a gradient per output, as separate arguments or as one sequence."""
        count = len(self._outputs)
        is_sequence = count > 1 and len(out_grads) == 1 and isinstance(out_grads[0], tuple | list)
        given = _listed((out_grads[0] if is_sequence else out_grads) or [None] * count, "out_grads")
        grads, self.aux = await self._rest(settle_like(given, self._outputs))
        return grads


class OperatorMethods(HasMode[Mode]):
    """Inputs are the arguments, then any auxiliary states. Several outputs or gradients come as a tuple."""

    __all__: ClassVar[tuple[str, ...]] = (
        "grad", "hessian", "hvp", "infer_shape", "jacobian", "jvp", "kwargs", "map", "name", "run", "vjp",
    )  # fmt: skip

    async def _forward(self, inputs: Sequence[Any], how: How, shared: Names = None) -> Forward:
        """With `shared`, it is mapped over the other inputs."""
        raise NotImplementedError

    async def _derive(
        self, action: str, inputs: Sequence[Any], how: How, **fields: Any
    ) -> tuple[list[Array], Any]:
        """Any outputs, and the derivative. The action and the fields are those of the HTTP API."""
        raise NotImplementedError

    async def _vjp(self, inputs: Sequence[Any], how: How, wrt: Names) -> tuple[Forward, Rest]:
        """It keeps copies, since the caller may put the next batch into its arrays before backward."""
        raise NotImplementedError

    @in_mode
    async def __call__(self, *inputs: Any, is_train: bool = False, seed: int | None = None) -> Any:
        """The output, or a tuple of several. Inputs are the arguments, then any auxiliary states."""
        return one_or_tuple((await self._forward(inputs, How(is_train, seed, None))).outputs)

    @in_mode
    async def run(
        self,
        *inputs: Any,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> Forward:
        """The `outputs`, the new `aux` if any changed, the `seed` if one was used, and the `version`."""
        return await self._forward(inputs, How(is_train, seed, on_progress))

    @in_mode
    async def map(
        self,
        *inputs: Any,
        shared: Sequence[str] = (),
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> Any:
        """A call for each row of the inputs outside `shared`, with the outputs stacked."""
        rows = await self._forward(inputs, How(is_train, seed, on_progress), _names(shared) or [])
        return one_or_tuple(rows.outputs)

    @in_mode
    async def vjp(
        self,
        *inputs: Any,
        wrt: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> tuple[Any, BackwardFunction[Any]]:
        """The output, and a function from its gradient to the arguments', with this call's mode and seed."""
        forward, rest = await self._vjp(inputs, How(is_train, seed, on_progress), _names(wrt))
        return one_or_tuple(forward.outputs), BackwardFunction(self.mode, forward, rest)

    @in_mode
    async def grad(
        self,
        *inputs: Any,
        wrt: Names = None,
        out_grads: Sequence[Any] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> tuple[Any, Any]:
        """The output and the arguments' gradients. Those outside `wrt` are None."""
        fields = _weighted(wrt, out_grads)
        outputs, grads = await self._derive("grad", inputs, How(is_train, seed, on_progress), **fields)
        return one_or_tuple(outputs), one_or_tuple(grads)

    @in_mode
    async def jvp(
        self,
        inputs: Sequence[Any],
        tangents: Sequence[Any],
        *,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> tuple[Any, Any]:
        """The output and its derivative along a tangent per input. None is zero."""
        inputs, how = _listed(inputs, "inputs"), How(is_train, seed, on_progress)
        outputs, pushed = await self._derive("jvp", inputs, how, tangents=_listed(tangents, "tangents"))
        return one_or_tuple(outputs), one_or_tuple(pushed)

    @in_mode
    async def hvp(
        self,
        inputs: Sequence[Any],
        tangents: Sequence[Any],
        *,
        wrt: Names = None,
        out_grads: Sequence[Any] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> Any:
        """The derivative of each argument's gradient along a tangent per input. None is zero."""
        inputs, how = _listed(inputs, "inputs"), How(is_train, seed, on_progress)
        fields = {"tangents": _listed(tangents, "tangents"), **_weighted(wrt, out_grads)}
        return one_or_tuple((await self._derive("hvp", inputs, how, **fields))[1])

    @in_mode
    async def jacobian(
        self,
        *inputs: Any,
        wrt: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> Blocks:
        """By output and then by argument, an array of the output's shape followed by the argument's."""
        _, blocks = await self._derive("jacobian", inputs, How(is_train, seed, on_progress), wrt=_names(wrt))
        return dict(blocks)

    @in_mode
    async def hessian(
        self,
        *inputs: Any,
        wrt: Names = None,
        out_grads: Sequence[Any] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> Blocks:
        """By two arguments, an array of the first's shape followed by the second's."""
        how = How(is_train, seed, on_progress)
        _, blocks = await self._derive("hessian", inputs, how, **_weighted(wrt, out_grads))
        return dict(blocks)


class GraphMethods(HasMode[Mode]):
    """Inputs come in a dict or as keywords, and may override parameters. `outputs` may name any nodes'."""

    __all__: ClassVar[tuple[str, ...]] = (
        "grad", "hessian", "hvp", "infer_shape", "jacobian", "jvp", "map", "run", "session", "vjp",
    )  # fmt: skip

    async def execute(
        self, inputs: Named, on_progress: Listener | None, action: str, **fields: Any
    ) -> Outcome:
        """The action and the fields are those of the HTTP API."""
        raise NotImplementedError

    async def _vjp(
        self, inputs: Named, wrt: list[str], seed: int | None, **mode: Any
    ) -> tuple[Outcome, Rest]:
        raise NotImplementedError

    @in_mode
    async def map(
        self,
        inputs: Named | None = None,
        /,
        *,
        shared: Sequence[str] = (),
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
        **named: Any,
    ) -> Any:
        """A call for each row of the inputs outside `shared`, with the outputs stacked."""
        given: dict[str, Any] = _inputs(inputs, named)
        fields = {"mapped": all_but([*given], _names(shared) or ()), **_mode(outputs, is_train, seed)}
        return one_or_tuple((await self.execute(given, on_progress, "forward", **fields)).outputs)

    @in_mode
    async def vjp(
        self,
        inputs: Named | None = None,
        /,
        *,
        wrt: Names = None,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        **named: Any,
    ) -> tuple[Any, BackwardFunction[Any]]:
        """The output, and a function from its gradient to those of `wrt` (by default, the inputs).

        That function keeps this call's mode and seed, and fails if a stored graph or a plugin is replaced.
        """
        # Backward reads the inputs, and by then the caller may have put the next batch into them.
        given: dict[str, Any] = copy.deepcopy(_inputs(inputs, named))
        names, mode = _names(wrt), _mode(outputs, is_train, seed)
        forward, rest = await self._vjp(given, [*given] if names is None else names, **mode)
        return one_or_tuple(forward.outputs), BackwardFunction(self.mode, forward, rest)

    @in_mode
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
        fields = _weighted(wrt, out_grads) | _mode(outputs, is_train, seed)
        outcome = await self.execute(_inputs(inputs, named), None, "grad", **fields)
        return one_or_tuple(outcome.outputs), outcome.grads or {}

    @in_mode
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
        fields = {"tangents": _named(tangents, "tangents"), **_mode(outputs, is_train, seed)}
        outcome = await self.execute(_named(inputs, "inputs"), None, "jvp", **fields)
        return one_or_tuple(outcome.outputs), one_or_tuple(outcome.tangents or [])

    @in_mode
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
        fields = {"tangents": _named(tangents, "tangents"), **_weighted(wrt, out_grads)}
        mode = _mode(outputs, is_train, seed)
        return (await self.execute(_named(inputs, "inputs"), None, "hvp", **fields, **mode)).hvp or {}

    @in_mode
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
    ) -> Blocks:
        """By output and then by input, an array of the output's shape followed by the input's."""
        fields = {"wrt": _names(wrt), **_mode(outputs, is_train, seed)}
        return (await self.execute(_inputs(inputs, named), on_progress, "jacobian", **fields)).jacobian or {}

    @in_mode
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
    ) -> Blocks:
        """By two inputs, an array of the first's shape followed by the second's."""
        fields = _weighted(wrt, out_grads) | _mode(outputs, is_train, seed)
        return (await self.execute(_inputs(inputs, named), on_progress, "hessian", **fields)).hessian or {}
