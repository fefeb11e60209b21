"""An operator alone, as a `Point`: its tensors come and go by position."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput, OpserveError
from opserve.base.specs import Spec
from opserve.execution.engine import Engine
from opserve.execution.point import Point
from opserve.execution.runner import Vet, accept
from opserve.operators.builtin import refuse_withheld, withheld
from opserve.operators.call import Call, Context, Forward
from opserve.operators.resources import choose_seed, inner_seed
from opserve.wire.calling import Blocks, Names, Outcome

T = TypeVar("T")
Tensors: TypeAlias = Sequence[Any]
Listed: TypeAlias = tuple[Forward, list[Array | None]]


class CallPoint:
    """A gradient is None for an argument that is outside `wrt`, or has none. By default `wrt` is all."""

    def __init__(
        self,
        engine: Engine,
        call: Call,
        inputs: Sequence[Array],
        seed: int | None = None,
        mapped: Names = None,
        seeds: Sequence[int] | None = None,
        vet: Vet = accept,
    ) -> None:
        self._call, self._inputs = call, call.guard(call.complete, inputs)
        named = {name: x for name, x in zip(call.inputs, self._inputs, strict=True) if x is not None}
        runner = engine.for_call(call, expands := call.own.inner_names(call.env) == call.inputs)
        self._seed = seed = choose_seed(seed) if call.is_random else None
        if expands and call.is_random:  # as its own forward does
            seed, *own = (inner_seed(call.env_in(Context(x))) or 0 for x in (seed, *(seeds or ())))
            seeds = seeds and own
        self._has_rows = mapped is not None or seeds is not None
        self._mapped = mapped = mapped and [x for x in mapped if x in named or x not in call.inputs]
        self._point = self._ask(Point, runner, named, None, call.is_train, seed, mapped, seeds, vet)
        row = named | {name: Spec(named[name].shape[1:], named[name].dtype) for name in mapped or ()}
        call.expect([*map(row.get, call.inputs)])  # it says best what is wrong with them

    def _ask(self, method: Callable[..., T], *arguments: Any) -> T:
        try:
            return method(*arguments)
        except OpserveError as error:
            raise error.at(self._call.operator.name) from error.__cause__

    def _wanted(self, wrt: Names) -> list[str]:
        call = self._call
        refuse_withheld(call, wrt)
        names = [x for x in call.differentiable(self._inputs, wrt) if x not in withheld(call)]
        if call.dependency(names) is None:
            raise InvalidInput(f"{call.operator.name}: has no backward")
        return names

    def _named(self, tangents: Tensors) -> dict[str, Any]:
        call = self._call
        given = dict(zip(call.inputs, call.guard(call.padded, tangents, call.inputs, "tangent"), strict=True))
        for name, x in zip(call.inputs, self._inputs, strict=True):
            if x is None and given[name] is not None:
                raise InvalidInput(f"{call.operator.name}: {name} has a tangent, but is absent")
        names = [name for name in call.arguments if given[name] is not None]
        return {name: given[name] for name in (self._wanted(names) if names else ())}

    def _forward(self, outcome: Outcome) -> Forward:
        call, aux = self._call, None
        if outcome.aux:
            states = dict(zip(call.aux, self._inputs[len(call.arguments) :], strict=True))
            if self._has_rows:  # also those that all rows share, and none has changed
                count = len(next(iter(outcome.aux.values())))
                shared = states.keys() - {*(self._mapped or ())}
                states |= {
                    name: np.broadcast_to(states[name], (count, *states[name].shape)) for name in shared
                }
            aux = [*(states | outcome.aux).values()]
        return Forward(outcome.outputs, aux, self._seed, str(call.operator.version))

    def _listed(self, outcome: Outcome) -> Listed:
        return self._forward(outcome), [*map((outcome.hvp or outcome.grads or {}).get, self._call.arguments)]

    def _padded(self, out_grads: Tensors | None) -> list[Any] | None:
        call = self._call
        return None if out_grads is None else call.guard(call.padded, out_grads, call.outputs, "gradient")

    def forward(self) -> Forward:
        return self._forward(self._ask(self._point.forward))

    def grad(self, wrt: Names, out_grads: Tensors | None, with_outputs: bool = True) -> Listed:
        return self._listed(
            self._ask(self._point.grad, self._wanted(wrt), self._padded(out_grads), with_outputs)
        )

    def vjp(self, wrt: Names) -> tuple[Forward, Callable[[Tensors], Listed]]:
        forward, rest = self._ask(self._point.vjp, self._wanted(wrt))
        return self._forward(forward), lambda grads: self._listed(self._ask(rest, self._padded(grads)))

    def jvp(self, tangents: Tensors, second_tangents: Tensors | None = None) -> Listed:
        second = None if second_tangents is None else self._named(second_tangents)
        outcome = self._ask(self._point.jvp, self._named(tangents), second)
        return self._forward(outcome), outcome.tangents or []

    def hvp(self, tangents: Tensors, wrt: Names, out_grads: Tensors | None) -> Listed:
        request = self._named(tangents), self._wanted(wrt), self._padded(out_grads)
        return self._listed(self._ask(self._point.hvp, *request))

    def jacobian(self, wrt: Names) -> tuple[Forward, Blocks]:
        outcome = self._ask(self._point.jacobian, self._wanted(wrt))
        return self._forward(outcome), outcome.jacobian or {}

    def hessian(self, wrt: Names, out_grads: Tensors | None) -> tuple[Forward, Blocks]:
        outcome = self._ask(self._point.hessian, self._wanted(wrt), self._padded(out_grads))
        return self._forward(outcome), outcome.hessian or {}
