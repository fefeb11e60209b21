"""The steps that stand in a transformed program for what couldn't be traced into it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

import numpy as np

from opserve.base.arrays import Array, is_text, placeholder, to_host
from opserve.base.errors import InvalidInput, PluginFailed, note_fallback
from opserve.base.progress import reporting
from opserve.base.specs import Spec
from opserve.expr.nodes import Undecidable
from opserve.expr.sizes import filled, has_names
from opserve.operators.call import Call, Context
from opserve.operators.differences import parts_of, unit
from opserve.operators.resources import MAX_SEED
from opserve.operators.solver import Solver, has_holes
from opserve.program.form import Program, Step, Symbol, new_step
from opserve.program.interpreter import Interpreted
from opserve.program.routines import Routine
from opserve.tracing.stand_in import StandIn, apply, as_stand_in
from opserve.tracing.trace import Trace, Untraceable, current_trace
from opserve.transforms.chain import Chain, Jvp, Map, Pick, Vjp, gradients_alone, transformed, varied_by


def zeros(like: Symbol) -> Symbol:
    """They are one number, broadcast. Text is empty."""
    if is_text(like.dtype):
        return Symbol(*like.spec, None, placeholder(*like.spec), True, repr(like.spec).encode())
    return StandIn.namespace.zeros(*like.spec).symbol  # type: ignore[no-any-return]


class Opaque(Routine):
    def record(self, inputs: Sequence[Symbol | None]) -> list[Symbol]:
        return current_trace().add(self, inputs, self.specs)


class Pullback(Routine):
    """An operator's own backward. It takes the outputs' gradients, the inputs and the outputs, with None for
    those that the operator doesn't declare. Planners may have a kernel for it, by its name."""

    def __init__(self, forward: Step, wrt: Sequence[str], reason: str = "") -> None:
        call = forward.call
        inputs = [x and Symbol(*x.spec) for x in forward.inputs]
        self.primal, self.wrt, self.reason = new_step(call, inputs, forward.results, None), [*wrt], reason
        changing = inputs[len(call.arguments) :] if call.backward_may_change_states else []
        likes = [*(inputs[call.arguments.index(name)] for name in wrt), *changing]
        count = len(inputs) + 2 * len(call.outputs)
        super().__init__(f"{call.op}::backward", count, [x.spec for x in likes if x], [call])
        self.kwargs, self._count = call.kwargs, len(call.outputs)

    def record(self, forward: Step, grads: Sequence[Symbol]) -> list[Symbol]:
        call = forward.call
        needed = call.dependency(self.wrt)
        assert needed is not None
        groups = (
            (call.outputs, grads, needed.out_grads),
            (call.inputs, forward.inputs, {*needed.inputs, *call.aux}),  # MXNet always gave it the states
            (call.outputs, forward.results, needed.outputs),
        )
        kept = [
            x if name in declared else zeros(x) if x and x.all_holes else None  # only it has its sizes
            for names, xs, declared in groups
            for name, x in zip(names, xs, strict=True)
        ]
        return current_trace().add(self, kept, self.specs)

    def parts(self, tensors: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """The gradients, the inputs and the outputs."""
        return tensors[: self._count], tensors[self._count : -self._count], tensors[-self._count :]

    def renamed(self, names: Sequence[str]) -> list[str]:
        """Some of its arguments, by the names that they have in a pullback's program."""
        parts = zip("dxy", self.parts(self.arguments), strict=True)
        renaming = {name: f"{key}{at}" for key, part in parts for at, name in enumerate(part)}
        return [renaming[name] for name in names]

    def forward_at(self, step: Step) -> Step:
        """The forward call, on the step's symbols. Zeros stand for those that backward doesn't read."""
        _, inputs, outputs = self.parts(step.inputs)
        inputs, outputs = _or_zeros(inputs, self.primal.inputs), _or_zeros(outputs, self.primal.results)
        return Step(self.primal.call, inputs, outputs)

    def gradients_at(self, step: Step) -> list[Symbol]:
        return _or_zeros(self.parts(step.inputs)[0], self.primal.results)

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        (call, likes), xp = self.primal.sized(context.sizes), context.xp
        out_grads, saved, outputs = self.parts(inputs)
        tensors = [
            like and Spec(filled(like.shape, context.sizes), like.dtype) if x is None else x
            for x, like in zip(saved, self.primal.inputs, strict=True)
        ]
        outputs = [placeholder(*like, xp) if y is None else y for y, like in zip(outputs, likes, strict=True)]
        grads, states = call.run_backward(out_grads, tensors, outputs, self.wrt, context)
        found = [*(grads[call.arguments.index(name)] for name in self.wrt), *(states or ())]
        return [xp.zeros(*spec) if x is None else x for x, spec in zip(found, specs, strict=False)]

    def on_stand_ins(self, tensors: Sequence[Any]) -> list[Any]:
        """Record a built-in's backward."""
        call, xp, likes = self.primal.call, StandIn.namespace, self.primal.results
        pairs = zip(tensors, [*likes, *self.primal.inputs, *likes], strict=True)
        grads, inputs, outputs = self.parts(
            [_shape_alone(like) if x is None and like else x for x, like in pairs]
        )
        for name, x in zip(call.inputs, inputs, strict=True):
            if x is None and name in call.labels:
                raise InvalidInput(f"backward needs the data of input {name!r}")
        count, env = len(call.arguments), call.make_env((), self.wrt, xp)
        with np.errstate(all="ignore"):
            found = call.guard(call.operator.backward, env, grads, inputs[:count], outputs, inputs[count:])
        results = []
        for name, (shape, dtype) in zip(self.wrt, self.specs, strict=True):
            grad = found[call.arguments.index(name)]
            grad = as_stand_in(xp.zeros(shape, dtype) if grad is None else grad)
            if grad.shape != shape and grad.ndim == len(shape) and any(map(has_holes, (*grad.shape, *shape))):
                grad = apply("np::reshape", grad, shape=shape)  # forward has found them equal
            if grad.shape != shape:
                raise Untraceable(f"the gradient of {name} has the shape {grad.shape}, and not {shape}")
            results.append((grad if dtype.kind == "c" else grad.real).astype(dtype, copy=False))
        return results


def _shape_alone(like: Symbol) -> Any:
    return placeholder(*like.spec) if like.is_static else StandIn(zeros(like))


def _or_zeros(symbols: Sequence[Symbol | None], likes: Sequence[Symbol | None]) -> list[Any]:
    return [x or (like and zeros(like)) for x, like in zip(symbols, likes, strict=True)]


class Deferred(Opaque):
    """A chain of transforms, for a call whose program is known only once its inputs are.

    That is a graph of its own that the call runs, or a backward that is traced on the values of each run.
    Its inputs are the call's, and then those that the chain has added.
    """

    def __init__(self, call: Call, names: Sequence[str], chain: Chain, specs: Sequence[Spec]) -> None:
        is_backward = isinstance(call, Pullback)
        super().__init__(f"{call.operator.name}::derived", len(names), specs, [call])
        if is_backward and has_names(tuple(x.shape for x in specs)):
            raise Undecidable("a backward that is traced for each call needs its sizes as numbers")
        self.call, self.names, self.chain = call, [*names], chain
        self.operator.device_arrays, self.trusted = False, False  # never folded: it needs an engine
        self.reason = "it is traced for each call" if is_backward else "its steps depend on its values"
        self._has_fallen_back = False

    @classmethod
    def of(cls, step: Step) -> Self:
        call = step.call
        if isinstance(call, cls):
            return call
        return cls(call, call.own.inner_names(call.env) or call.inputs, (), step.specs)

    def _extended(self, names: Sequence[str], specs: Sequence[Spec], *links: Any) -> "Deferred":
        return Deferred(self.call, [*self.names, *names], (*self.chain, *links), specs)

    def _named(self, step: Step, wrt: Sequence[str]) -> tuple[str, ...]:
        return tuple(self.names[step.call.arguments.index(name)] for name in wrt)

    def _new_names(self, count: int) -> tuple[str, ...]:
        return tuple(f"\0{len(self.names) + at}" for at in range(count))

    def vjp(self, step: Step, wrt: Sequence[str], grads: Sequence[Symbol]) -> list[Symbol]:
        seeds, likes = self._new_names(len(grads)), [step.inputs[step.call.arguments.index(x)] for x in wrt]
        links = gradients_alone(self._named(step, wrt), seeds)
        return self._extended(seeds, [x.spec for x in likes if x], *links).record([*step.inputs, *grads])

    def jvp(self, step: Step, wrt: Sequence[str], tangents: Sequence[Symbol]) -> list[Symbol]:
        names, count = self._new_names(len(tangents)), len(self.specs)
        links = Jvp(self._named(step, wrt), names), Pick(range(count, 2 * count))
        return self._extended(names, self.specs, *links).record([*step.inputs, *tangents])

    def for_rows(self, count: int) -> "Deferred":
        """With a leading axis on the inputs that the chain has added. One trace of the call serves all."""
        link = Map(tuple(self.names[len(self.call.inputs) :]), count, draws_alike=True)
        return self._extended((), [Spec((count, *shape), dtype) for shape, dtype in self.specs], link)

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        call, count, tensors = (
            self.call,
            len(self.call.inputs),
            [x if x is None else to_host(x) for x in inputs],
        )
        added = dict(zip(self.names[count:], tensors[count:], strict=True))
        with reporting(None), np.errstate(all="ignore"):
            if call.own.inner_names(call.env) is not None:
                env = call.env_in(context)
                chain = tuple(
                    replace(x, count=filled(x.count, context.sizes)) if type(x) is Map else x
                    for x in self.chain
                )
                results = call.guard(call.own.run_inner, env, tensors[:count], chain, added)
            else:
                results = self._by_value(tensors[:count], added, context)
        return [x if is_text(x.dtype) else context.xp.asarray(x) for x in results]

    def _by_value(self, inputs: list[Array], added: dict[str, Array], context: Context) -> list[Array]:
        call, varying = self.call, set(varied_by(self.chain))
        name = (call.primal.call if isinstance(call, Pullback) else call).operator.name
        if call.is_random and call.operator.device_arrays and context.xp is not np:
            raise InvalidInput(f"{name}: on a GPU, its draws allow only a first derivative in reverse mode")
        host = context._replace(xp=np)
        try:
            program = _traced_on_values(call, dict(zip(self.names, inputs, strict=False)), varying, host)
        except (PluginFailed, InvalidInput) as refusal:  # code may fail in any way on what isn't an array
            if not (isinstance(call, Pullback) and self._is_forward_mode(call)):
                problem = (
                    f"{name}: a second derivative would pass through its backward, which can't be traced"
                )
                raise InvalidInput(f"{problem} ({refusal})") from refusal
            if not self._has_fallen_back:
                self._has_fallen_back = True
                note_fallback(f"forward mode through {name} takes a backward for each element", str(refusal))
            return self._by_elements(call, inputs, [*added.values()], host)
        given = {name: x.contents for name, x in program.inputs.items()}
        return Interpreted(transformed(program, self.chain))(given | added, host)

    def _is_forward_mode(self, call: Pullback) -> bool:
        """Whether the chain only transposes the backward."""
        first, *rest = (x for x in self.chain if isinstance(x, Vjp | Jvp))
        return not rest and isinstance(first, Vjp) and all(x[0] == "d" for x in call.renamed(first.wrt))

    def _by_elements(
        self, call: Pullback, inputs: list[Array], tangents: list[Array], context: Context
    ) -> list[Array]:
        """The last resort. The tangents may have leading axes."""
        results = [np.zeros(*spec) for spec in self.specs]
        zeros = [
            np.zeros_like(x) if at < len(call.primal.results) and x is not None else x
            for at, x in enumerate(inputs)
        ]
        for result, place in zip(results, map(call.arguments.index, varied_by(self.chain)), strict=True):
            for index in np.ndindex(zeros[place].shape):
                for part in parts_of(zeros[place]):
                    picking = [*zeros[:place], unit(zeros[place], index, part), *zeros[place + 1 :]]
                    for tangent, grad in zip(tangents, call.run(picking, call.specs, context), strict=True):
                        # An exact zero masks an infinite slope.
                        terms = np.where(tangent == 0, 0, (tangent.conj() * grad).real)
                        result[(..., *index)] += part * terms.sum(tuple(range(-grad.ndim, 0)), "float64")
        return results


def _traced_on_values(
    call: Call, inputs: dict[str, Array], varying: Collection[str], context: Context
) -> Program:
    """The path that the call takes for these values. Its inputs are those that vary, with their contents."""

    def attempt(function: Callable[[list[Any]], Sequence[Any]], has_plain_arrays: bool) -> Program:
        symbols = {
            name: Symbol(x.shape, x.dtype, None, x, name not in varying)
            for name, x in inputs.items()
            if x is not None
        }
        traced = {name: x for name, x in symbols.items() if not (has_plain_arrays and x.is_known)}
        with Solver(), Trace(call.is_train, on_values=context) as trace:
            results = function(
                [StandIn.of_input(traced[name]) if name in traced else x for name, x in inputs.items()]
            )
            outputs = [as_stand_in(x).symbol for x in results]
            if trace.refusal:
                raise trace.refusal
        return Program(
            {name: x for name, x in symbols.items() if not x.is_known}, trace.steps, outputs
        ).pruned()

    if not (isinstance(call, Pullback) and call.trusted) or call.is_random:
        return attempt(lambda tensors: call.run(tensors, call.expect(()), context), has_plain_arrays=True)
    try:
        return attempt(call.on_stand_ins, has_plain_arrays=True)
    except Untraceable:  # it may assign into arrays that it makes like the others
        return attempt(call.on_stand_ins, has_plain_arrays=False)


class Differenced(Opaque):
    """A call's tangents by central differences. It takes the inputs that are present, then the tangents."""

    def __init__(self, forward: Step, wrt: Sequence[str]) -> None:
        self._call, self._wrt = forward.call, [*wrt]
        self._present = [name for name, x in zip(forward.call.inputs, forward.inputs, strict=True) if x]
        count = len(self._present) + len(wrt)
        super().__init__(f"{forward.call.operator.name}::differences", count, forward.specs, [forward.call])
        self.operator.device_arrays = False

    def dependency(self, wrt: Sequence[str] | None = None) -> NoReturn:
        problem = "its derivative is taken by finite differences, and so has no derivative itself"
        raise InvalidInput(f"{self._call.operator.name}: {problem}")

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        call, tensors = self._call, [*map(to_host, inputs)]
        given = dict(zip(self._present, tensors, strict=False))
        tangents = dict(zip(self._wrt, tensors[len(given) :], strict=True))
        differences = call.guard(call.differences, [*map(given.get, call.inputs)], context)
        slopes = call.guard(differences.along, [*map(tangents.get, call.inputs)])
        pairs = zip(slopes, specs, strict=True)
        return [
            context.xp.zeros(*spec) if x is None else context.xp.asarray(x, spec.dtype) for x, spec in pairs
        ]


class Rows(Opaque):
    """Its body, once for each row of the inputs that are `mapped`. The results are stacked."""

    body: Program

    def __init__(self, body: Program, mapped: Collection[str], count: int, draws_alike: bool) -> None:
        specs = [Spec((count, *x.shape), x.dtype) for x in body.outputs]
        super().__init__("rows", len(body.inputs), specs, [step.call for step in body.steps])
        self.body, self.mapped, self.count, self.draws_alike = body, set(mapped), count, draws_alike
        self.trusted &= not self.is_random and self.operator.device_arrays  # others may need an engine
        self.bodies = (body,)
        self._once = Interpreted(replace(body, states={}))

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        given = dict(zip(self.body.inputs, inputs, strict=True))
        stacks = [(np if is_text(dtype) else context.xp).empty(shape, dtype) for shape, dtype in specs]
        rows, own = {name: given[name] for name in self.mapped}, context
        for row in range(filled(self.count, context.sizes)):
            for name, array in rows.items():
                given[name] = array[row, ...]
            if self.is_random and not self.draws_alike:
                own = context._replace(seed=((context.seed or 0) + row) % MAX_SEED)
            for stack, result in zip(stacks, self._once(given, own), strict=True):
                stack[row, ...] = result
        return stacks
