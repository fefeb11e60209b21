"""`@derived`: a built-in that is only its forward. What else it needs comes from a trace of that.

A call runs the function on arrays, and a program keeps it as one step under its own name. That is cheaper
than a composite, and passes, planners and the ONNX writer still know it.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from opserve.base.arrays import FLOAT32, Array, is_recorded
from opserve.base.budget import Cache, Cost
from opserve.base.specs import Spec, is_fixed
from opserve.expr.nodes import Undecidable
from opserve.operators.base import DTypes, EnvArguments, Shapes
from opserve.operators.batch import Batch
from opserve.operators.builtin import Builtin
from opserve.operators.call import Call, Context
from opserve.operators.differences import is_floating
from opserve.operators.own import Env
from opserve.operators.solver import Solver
from opserve.program.form import Program, Symbol
from opserve.program.interpreter import Interpreted
from opserve.tracing.stand_in import StandIn, as_stand_in
from opserve.tracing.trace import Trace, Untraceable, current_trace
from opserve.transforms.chain import Map, gradients_alone, transformed

_backwards = Cache[Interpreted](
    lambda x: Cost(2048 * len(x.program.steps), [c.contents for c in x.program.constants]), 1024
)
_shapes = Cache[list[Any]](lambda _: Cost(1024), 4096)


class Derived(Builtin):
    """A shape rule, a backward or a map rule that it declares wins over the trace's."""

    def _traced(self, call: Call, inputs: Sequence[Any], likes: Sequence[Spec] = ()) -> Program:
        """Its forward for inputs with these specs. `likes` are those of the outputs, where they are known."""
        symbols = [None if x is None else Symbol(x.shape, x.dtype) for x in inputs]
        env = call.make_env([like.shape for like in likes], xp=StandIn.namespace)
        with Trace(call.is_train) as trace, np.errstate(all="ignore"):
            results = [*map(as_stand_in, self.forward(env, [x and StandIn.of_input(x) for x in symbols], []))]
            for at, like in enumerate(likes):
                results[at] = results[at].astype(like.dtype, copy=False)
            named = {name: x for name, x in zip(call.inputs, symbols, strict=True) if x}
            return Program(named, trace.steps, [x.symbol for x in results])

    def _static(self, call: Call, inputs: Sequence[Any]) -> Program:
        with Solver():
            return self._traced(call, inputs, call.expect(inputs))

    def infer_together(
        self, env: EnvArguments, shapes: Shapes, dtypes: DTypes
    ) -> tuple[Shapes, DTypes] | None:
        if self._signature or self._shape_rule or None in shapes:
            return None
        call, output_dtypes = cast(Env, env).call, self.infer_type(env, dtypes)
        specs = [
            Spec(x, FLOAT32 if dtype is None else dtype) for x, dtype in zip(shapes, dtypes, strict=True)
        ]
        key = (call.key, *specs) if all(map(is_fixed, shapes)) else None
        if (found := _shapes.get(key)) is None:
            try:
                found = [y.shape for y in self._traced(call, specs).outputs]
            except Undecidable:
                return None
            if key:
                _shapes.put(key, found)
        return found, output_dtypes

    def on_batch(self, env: EnvArguments, batch: Batch) -> Any:
        if (results := super().on_batch(env, batch)) is not None:
            return results
        given = [*zip(batch.call.inputs, batch.inputs, batch.is_mapped, strict=True)]
        rows = [None if x is None else Spec(x.shape[is_mapped:], x.dtype) for _, x, is_mapped in given]
        link = Map(tuple(name for name, _, is_mapped in given if is_mapped), batch.count)
        program = transformed(self._static(batch.call, rows), (link,))
        return _spliced(program, {name: x for name, x, _ in given if x is not None})

    def declare_backward_dependency(
        self, env: EnvArguments, out_grads: list[str], inputs: list[str], outputs: list[str]
    ) -> Sequence[str] | None:
        if self._active_gradients(env):
            return super().declare_backward_dependency(env, out_grads, inputs, outputs)
        if set(env.wrt) <= set(self.list_indices(env)):
            return []
        reads = {*self.names_in("reads", env), *self.names_in("indices", env)}
        named = [*self._input_slots(env), *zip(outputs, outputs, strict=True)]
        return [*out_grads, *(name for name, parameter in named if parameter in reads)]

    def backward(
        self,
        env: EnvArguments,
        out_grads: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        aux: Sequence[Array],
    ) -> Sequence[Array | None]:
        if self._active_gradients(env) or not any(grad.size for grad in out_grads):
            return super().backward(env, out_grads, inputs, outputs, aux)
        call = cast(Env, env).call
        key = (call.key, *env.wrt, *[None if x is None else (x.shape, x.dtype) for x in inputs])
        run = _backwards.get(key) or _backwards.put(key, Interpreted(self._pullback(call, inputs, env.wrt)))
        names = [*map(_gradient_of, call.outputs), *call.inputs, *call.outputs]
        given = dict(zip(names, [*out_grads, *inputs, *outputs], strict=True))
        if any(map(is_recorded, out_grads)):
            grads = _spliced(run.program, given)
        else:
            grads = run(given, Context(xp=env.xp))
        return [*map(dict(zip(env.wrt, grads, strict=True)).get, call.arguments)]

    def _pullback(self, call: Call, inputs: Sequence[Any], wrt: Sequence[str]) -> Program:
        """Dependencies are declared before any shape is known, so here the trace is held to them."""
        forward, needed = self._static(call, inputs), call.dependency(wrt)
        assert needed is not None
        outputs = dict(zip(call.outputs, forward.outputs, strict=True))
        seeds = [_gradient_of(name) if is_floating(y) else None for name, y in outputs.items()]
        program = transformed(forward, gradients_alone(wrt, seeds))
        program = program.given({name: outputs[name] for name in needed.outputs})
        if undeclared := program.inputs.keys() - {*seeds, *needed.inputs, *needed.outputs}:
            raise Untraceable(f"its gradient reads {sorted(undeclared)}, which `reads` must name")
        return program


def each_other(first: str, second: str) -> Callable[..., list[str]]:
    """`reads` for a product: the gradient of either factor reads the other."""
    return lambda wrt: [other for name, other in ((first, second), (second, first)) if name in wrt]


def _gradient_of(output: str) -> str:
    return f"{output}_grad"


def _spliced(program: Program, given: dict[str, Any]) -> list[StandIn]:
    symbols = {name: as_stand_in(given[name]).symbol for name in program.inputs}
    return [*map(StandIn, current_trace().splice(program, symbols))]


derived = Derived.define
