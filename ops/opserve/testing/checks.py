"""`check_op`: an operator against its own shape rule, declarations and finite differences."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import Array, is_text, to_host
from opserve.base.bare import as_inputs
from opserve.base.errors import NotFound, OpserveError
from opserve.base.specs import Spec
from opserve.composites.traced import TracedOperator
from opserve.expr.algebra import as_expr, substitute
from opserve.expr.parser import parse
from opserve.operators.base import Operator
from opserve.operators.call import Call
from opserve.operators.function import FunctionOperator
from opserve.operators.registry import registry
from opserve.testing import strict
from opserve.testing.tiers import Tier, tier_on

_SEED = 7
# For a result of each item size: the step of the finite difference, and the error allowed to it.
_FINITE_DIFFERENCE = {16: (1e-6, 1e-5), 8: (1e-6, 1e-5), 4: (1e-3, 1e-2), 2: (1e-1, 1e-1)}


def check_op(
    operator: str | Operator | type[Operator],
    /,
    *inputs: Any,
    is_train: bool = False,
    finite_differences: bool = True,
    **kwargs: Any,
) -> Tier | None:
    """Check one call of an operator. Raises AssertionError, or the call's own error, at the first fault.

    Turn `finite_differences` off where backward is by design not the derivative, as in a loss head.
    It gives what `tier_of` does.
    """
    call = Call(_find(operator), kwargs, is_train=is_train, input_count=len(inputs))
    arrays = as_inputs(inputs)
    outputs = call.forward(arrays, _SEED).outputs
    _check_equal(call, "a second call with the same seed", call.forward(arrays, _SEED).outputs, outputs)
    strided = [x if x is None or x.ndim < 2 else np.asfortranarray(x) for x in arrays]
    _check_equal(
        call, "a call on inputs in another memory order", call.forward(strided, _SEED).outputs, outputs
    )
    _check_symbolic_shapes(call, arrays, outputs)
    if call.dependency() is not None and not call.is_approximate:
        _check_declarations(call, arrays, outputs)
        if finite_differences:
            _check_gradients(call, arrays)
    if call.operator.device_arrays:
        _check_on_device(call, arrays, outputs)
    return tier_on(call, arrays)


def tier_of(
    operator: str | Operator | type[Operator], /, *inputs: Any, is_train: bool = False, **kwargs: Any
) -> Tier | None:
    """Whether a traced operator is `compiled` for this call, and if not, the `reason`. None for any other."""
    call = Call(_find(operator), kwargs, is_train=is_train, input_count=len(inputs))
    return tier_on(call, as_inputs(inputs))


def could_be_traced(operator: Operator, /, *inputs: Any, **kwargs: Any) -> bool:
    """Whether it is a function that isn't traced, and would compile and answer the same here."""
    if type(operator) is not FunctionOperator:
        return False
    try:
        pair = operator.redefined(TracedOperator), operator
        for is_train in False, True:
            calls = [Call(x, kwargs, is_train=is_train, input_count=len(inputs)) for x in pair]
            if tier_on(calls[0], as_inputs(inputs)) != Tier(compiled=True):
                return False
            _check_equal(calls[0], "tracing", *(x.forward(as_inputs(inputs), _SEED).outputs for x in calls))
    except (AssertionError, OpserveError, TypeError):
        return False
    return True


def _find(operator: str | Operator | type[Operator]) -> Operator:
    if not isinstance(operator, type):
        return registry.find(operator) if isinstance(operator, str) else operator
    for plugin in registry.plugins.values():
        if type(plugin) is operator:
            return plugin
    raise NotFound(f"the class {operator.__name__} isn't a registered Operator; give the operator's name")


def _fail(call: Call, problem: str) -> AssertionError:
    return AssertionError(f"{call.operator.name}: {problem}")


def _check_equal(call: Call, what: str, got: Sequence[Array], want: Sequence[Array]) -> None:
    for ours, theirs in zip(got, want, strict=True):
        if ours is None or theirs is None:
            equal = ours is theirs
        elif is_text(theirs.dtype):
            equal = (ours.dtype, ours.shape, ours.tolist()) == (theirs.dtype, theirs.shape, theirs.tolist())
        else:
            tolerance = np.finfo(theirs.dtype).resolution * 100 if theirs.dtype.kind in "fc" else 0
            equal = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and np.allclose(
                to_host(ours), theirs, rtol=tolerance, atol=tolerance, equal_nan=True
            )
        if not equal:
            raise _fail(call, f"{what} gives another result")


def _check_symbolic_shapes(call: Call, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """With a name for every size above 1, the rule's formulas and constraints must hold at those sizes."""
    sizes = {f"d{size}": size for x in inputs if x is not None for size in x.shape if size > 1}
    shapes = [x if x is None else [f"d{size}" if size > 1 else size for size in x.shape] for x in inputs]
    inferred = call.infer(shapes, [x if x is None else x.dtype for x in inputs])
    for name, shape, output in zip(call.outputs, inferred.outputs, outputs, strict=True):
        for dim, size in zip(shape or (), output.shape, strict=False):
            if dim is not None and substitute(as_expr(dim), sizes) != size:
                raise _fail(call, f"for {shapes}, the rule gives {name} {shape}, but it is {output.shape}")
    for constraint in inferred.constraints:
        if substitute(parse(constraint), sizes) == 0:
            raise _fail(call, f"for {shapes}, the rule asks for {constraint}, but it runs without")


def _random_like(tensors: Sequence[Array]) -> list[Array]:
    rng = np.random.default_rng(_SEED)
    return [
        None if is_text(x.dtype) else np.asarray(rng.uniform(-1, 1, x.shape)).astype(x.dtype) for x in tensors
    ]


def _check_declarations(call: Call, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """Each gradient, given only what is declared for it, must be what it is given everything."""
    out_grads = _random_like(outputs)
    whole = call.backward(out_grads, inputs, None, seed=_SEED)
    for name in call.differentiable(inputs):
        needed = call.dependency([name])
        assert needed is not None
        grads = call.backward(
            [x if n in needed.out_grads else None for n, x in zip(call.outputs, out_grads, strict=True)],
            [
                x if x is None or n in needed.inputs else Spec(x.shape, x.dtype)
                for n, x in zip(call.inputs, inputs, strict=False)
            ],
            [x if n in needed.outputs else None for n, x in zip(call.outputs, outputs, strict=True)],
            wrt=[name],
            seed=_SEED,
        )
        index = call.arguments.index(name)
        _check_equal(
            call, f"backward for {name}, given only what it declares,", [grads[index]], [whole[index]]
        )


def _check_gradients(call: Call, inputs: Sequence[Array]) -> None:
    """Along one random direction per argument, backward must match a central difference in float64."""
    wide = [x.astype("float64") if x is not None and x.dtype.kind == "f" else x for x in inputs]
    outputs = call.forward(wide, _SEED).outputs
    weights = _random_like(outputs)
    floating = [index for index, output in enumerate(outputs) if output.dtype.kind == "f"]
    step, tolerance = _FINITE_DIFFERENCE[min((outputs[index].itemsize for index in floating), default=8)]
    grads = call.backward(weights, wide, outputs, seed=_SEED)
    for index, grad in enumerate(grads):
        if grad is None or grad.dtype.kind != "f":
            continue
        direction = np.random.default_rng(index).uniform(-1, 1, grad.shape)
        above, below = (
            call.forward([*wide[:index], np.asarray(wide[index] + move), *wide[index + 1 :]], _SEED).outputs
            for move in (step * direction, -step * direction)
        )
        change = sum(np.sum(weights[i] * (above[i].astype("float64") - below[i])) for i in floating)
        measured, claimed = change / (2 * step), np.sum(grad * direction)
        if not abs(measured - claimed) <= tolerance * max(1.0, float(np.linalg.norm(grad))):
            raise _fail(
                call,
                f"the gradient of {call.arguments[index]} gives a slope of {claimed:.6g}, "
                f"finite differences {measured:.6g} (NaN: backward may read what it doesn't declare)",
            )


def _check_on_device(call: Call, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    def moved(tensors: Sequence[Array]) -> list[Array]:
        return [x if x is None else strict.asarray(x) for x in tensors]

    out_grads = _random_like(outputs)
    results = call.forward(moved(inputs), _SEED, strict).outputs
    if not call.is_random:  # a device draws other numbers
        _check_equal(call, "forward on device arrays", results, outputs)
    if call.dependency() is not None:
        grads = call.backward(moved(out_grads), moved(inputs), results, seed=_SEED, xp=strict)
        if not call.is_random:
            _check_equal(call, "backward on device arrays", grads, call.backward(out_grads, inputs, outputs))
