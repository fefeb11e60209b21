"""An operator alone, as a `Point`: its tensors come and go by position."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput, OpserveError, ShapeMismatch, unknown_name
from opserve.base.specs import Spec
from opserve.execution.engine import Engine
from opserve.execution.point import Point
from opserve.execution.runner import Vet, accept
from opserve.operators.builtin import refuse_withheld, withheld
from opserve.operators.call import Call, Context, Forward
from opserve.operators.resources import choose_seed, inner_seed
from opserve.wire.calling import Outcome

T = TypeVar("T")
Blocks: TypeAlias = dict[str, dict[str, Array]]


class CallPoint:
    """A gradient is None for an argument that is outside `wrt`, or has none. By default `wrt` is all."""

    def __init__(
        self,
        engine: Engine,
        call: Call,
        inputs: Sequence[Array],
        seed: int | None = None,
        mapped: Sequence[str] | None = None,
        vet: Vet = accept,
    ) -> None:
        self._call, self._inputs = call, call.guard(call.complete, inputs)
        named = {name: x for name, x in zip(call.inputs, self._inputs, strict=True) if x is not None}
        for name in mapped or ():
            if name not in call.inputs:
                raise InvalidInput(f"{call.operator.name}: {unknown_name('input', name, call.inputs)}")
            if name in named and not named[name].ndim:
                raise ShapeMismatch(
                    f"{call.operator.name}: {name} is mapped, so it needs a first axis of rows"
                )
        rows = [
            x if x is None or name not in (mapped or ()) else Spec(x.shape[1:], x.dtype)
            for name, x in zip(call.inputs, self._inputs, strict=True)
        ]
        call.expect(rows)  # it says best what is wrong with them
        expands = call.own.inner_names(call.env) == call.inputs
        self._seed = seed = choose_seed(seed) if call.is_random else None
        if expands and call.is_random:
            seed = inner_seed(call.env_in(Context(seed)))
        mapped = mapped and [name for name in mapped if name in named]
        self._point = Point(engine.for_call(call, expands), named, None, call.is_train, seed, mapped, vet)

    def _ask(self, method: Callable[..., T], *arguments: Any) -> T:
        try:
            return method(*arguments)
        except OpserveError as error:
            raise error.at(self._call.operator.name) from error.__cause__

    def _wanted(self, wrt: Sequence[str] | None) -> list[str]:
        call = self._call
        refuse_withheld(call, wrt)
        names = [x for x in call.differentiable(self._inputs, wrt) if x not in withheld(call)]
        if call.dependency(names) is None:
            raise InvalidInput(f"{call.operator.name}: has no backward")
        return names

    def _named(self, tangents: Sequence[Any]) -> dict[str, Any]:
        call = self._call
        given = dict(zip(call.inputs, call.guard(call.padded, tangents, call.inputs, "tangent"), strict=True))
        for name, x in zip(call.inputs, self._inputs, strict=True):
            if x is None and given[name] is not None:
                raise InvalidInput(f"{call.operator.name}: {name} has a tangent, but is absent")
        names = [name for name in call.arguments if given[name] is not None]
        return {name: given[name] for name in (self._wanted(names) if names else ())}

    def _forward(self, outcome: Outcome) -> Forward:
        states = zip(self._call.aux, self._inputs[len(self._call.arguments) :], strict=True)
        aux = [outcome.aux.get(name, x) for name, x in states] if outcome.aux else None
        return Forward(outcome.outputs, aux, self._seed, str(self._call.operator.version))

    def _listed(self, outcome: Outcome) -> tuple[Forward, list[Array | None]]:
        return self._forward(outcome), [*map((outcome.hvp or outcome.grads or {}).get, self._call.arguments)]

    def _padded(self, out_grads: Sequence[Any] | None) -> list[Any] | None:
        call = self._call
        return None if out_grads is None else call.guard(call.padded, out_grads, call.outputs, "gradient")

    def forward(self) -> Forward:
        return self._forward(self._ask(self._point.forward))

    def grad(
        self, wrt: Sequence[str] | None, out_grads: Sequence[Any] | None, with_outputs: bool = True
    ) -> tuple[Forward, list[Array | None]]:
        request = self._wanted(wrt), self._padded(out_grads), with_outputs
        return self._listed(self._ask(self._point.grad, *request))

    def vjp(
        self, wrt: Sequence[str] | None
    ) -> tuple[Forward, Callable[..., tuple[Forward, list[Array | None]]]]:
        forward, rest = self._ask(self._point.vjp, self._wanted(wrt))
        return self._forward(forward), lambda grads: self._listed(self._ask(rest, self._padded(grads)))

    def jvp(self, tangents: Sequence[Any]) -> tuple[Forward, list[Array | None]]:
        outcome = self._ask(self._point.jvp, self._named(tangents))
        return self._forward(outcome), outcome.tangents or []

    def hvp(
        self, tangents: Sequence[Any], wrt: Sequence[str] | None, out_grads: Sequence[Any] | None
    ) -> tuple[Forward, list[Array | None]]:
        request = self._named(tangents), self._wanted(wrt), self._padded(out_grads)
        return self._listed(self._ask(self._point.hvp, *request))

    def jacobian(self, wrt: Sequence[str] | None) -> tuple[Forward, Blocks]:
        outcome = self._ask(self._point.jacobian, self._wanted(wrt))
        return self._forward(outcome), outcome.jacobian or {}

    def hessian(self, wrt: Sequence[str] | None, out_grads: Sequence[Any] | None) -> tuple[Forward, Blocks]:
        outcome = self._ask(self._point.hessian, self._wanted(wrt), self._padded(out_grads))
        return self._forward(outcome), outcome.hessian or {}
