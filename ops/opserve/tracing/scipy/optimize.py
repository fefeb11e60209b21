"""The root finders of `scipy.optimize`, with the derivatives of the root itself.

SciPy finds the root. Then Newton steps from it are recorded, which don't move it, with the Jacobian there
as a constant. Each makes one more order of its derivatives exact.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import optimize

from opserve.base.arrays import Array
from opserve.operators.differences import is_floating
from opserve.program.form import Step, Symbol, needed
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.owners import shown, users_line
from opserve.tracing.python.libraries import converted
from opserve.tracing.python.watching import unknown_like
from opserve.tracing.stand_in import StandIn, apply, as_stand_in, is_stand_in
from opserve.tracing.trace import current_trace, refuse

_FINDERS = "bisect brenth brentq fixed_point fsolve newton ridder root root_scalar toms748"
_ORDERS = 2
_FURTHEST = 0.01  # that Newton's method may go on from a root, as a share of its size


def _plain(value: Any) -> Any:
    return converted(value, lambda x: x.plain() if is_stand_in(x) else x)


@contextmanager
def _aside() -> Iterator[None]:
    """No result depends on the steps inside, so what they compare, or let escape, bars no gradient."""
    user = current_trace().user
    before = user.escapes, user.comparisons
    user.escapes, user.comparisons = {}, {}
    try:
        yield
    finally:
        user.escapes, user.comparisons = before


def _like(x: Tensor, root: Any) -> Tensor:
    """A stand-in of its own, for the kind of number or array that the root is."""
    result = StandIn(as_stand_in(x).symbol, is_ordered=True)
    result.is_scalar, result.is_weak = not isinstance(root, np.ndarray), type(root) is float
    return result


def _pulled_back(steps: list[Step], grads: dict[Symbol, Array], varying: set[Symbol]) -> dict[Symbol, Array]:
    for step in reversed(steps):
        if not any(y in grads for y in step.results):
            continue
        inputs = zip(step.call.arguments, step.inputs, strict=False)
        found = step.call.run_backward(
            [grads.pop(y) if y in grads else np.zeros(y.shape, y.dtype) for y in step.results],
            [x and x.contents for x in step.inputs],
            [y.contents for y in step.results],
            [name for name, x in inputs if x in varying],
            current_trace().on_values,  # type: ignore[arg-type]
        )
        for x, grad in zip(step.inputs, found.grads, strict=False):
            if x in varying and grad is not None:
                grads[x] = grads.get(x, 0) + grad
    return grads


def _jacobian(residual: Callable[[Tensor], Tensor], root: Any, is_elementwise: bool) -> Array:
    """Exact, a row at a time. For equations that are independent of each other, only its diagonal."""
    trace, value = current_trace(), np.array(root)
    point, start = Symbol(value.shape, value.dtype, None, value), len(trace.steps)
    with _aside():
        result = residual(_like(StandIn(point), root)).symbol
    varying, steps = {point}, []
    for step in needed(trace.steps[start:], [result])[0]:
        if not varying.isdisjoint(step.reads):
            steps.append(step)
            varying.update(filter(is_floating, step.results))
    rows = [
        _pulled_back(steps, {result: seed.astype(result.dtype)}, varying).get(point, 0 * value)
        for seed in (np.ones((1, value.size)) if is_elementwise else np.eye(value.size))
    ]
    return np.reshape(rows, (-1, value.size)).astype(float)


def _followed(residual: Callable[[Tensor], Tensor], root: Any, is_elementwise: bool) -> Any:
    """The root, as a function of all that the residual reads."""
    x = as_stand_in(np.array(root))
    first = residual(_like(x, root))
    if first.known is not None:
        return root
    if first.size != x.size or "c" in (x.dtype.kind, first.dtype.kind):
        refuse("a root that is complex, or has fewer unknowns than equations,", "solve a real, square system")
    jacobian, rest = _jacobian(residual, root, is_elementwise), first.plain()
    try:
        inverse = 1 / jacobian[0] if is_elementwise else np.linalg.inv(jacobian)
    except np.linalg.LinAlgError:
        inverse = np.full_like(jacobian, np.nan)
    times = np.multiply if is_elementwise else np.matmul
    if not (abs(times(inverse, rest)) <= _FURTHEST * max(abs(x.plain()).max(), 1)).all():
        problem = (
            "the root finder has ended where there is no root, or where the function's slope is singular"
        )
        return _like(apply("np::unfollowed", x, first, reason=f"{shown(users_line())}: {problem}"), root)
    for order in range(_ORDERS):
        now = residual(_like(x, root)) if order else first
        x = (x - times(inverse, now - now.plain()).reshape(x.shape)).astype(x.dtype)
    return _like(x, root)


def _finder(real: Any) -> None:
    signature = inspect.signature(real)

    @implements(real, view=True)
    def find(*arguments: Any, **options: Any) -> Any:
        trace, given = current_trace(), signature.bind(*arguments, **options).arguments
        if trace.user and trace.user.only_shapes and (root := _unknown_root(real, given)) is not None:
            return root
        if not trace.on_values:
            refuse(f"scipy.optimize.{real.__name__}", "its iterations are SciPy's own")
        function, args = next(iter(given.values())), given.get("args", ())
        is_unpacked = isinstance(args, tuple) or real in (optimize.newton, optimize.fixed_point)

        def on_plain_values(callback: Any) -> Callable[..., Any]:
            followed = trace.user.call(callback)
            # MINPACK writes into the array that it has passed.
            return lambda x, *rest: _plain(followed(x.copy() if isinstance(x, np.ndarray) else x, *rest))

        def residual(x: Tensor) -> Tensor:
            result = trace.user.call(function)(x, *(args if is_unpacked else [args]))
            has_slopes = any(given.get(name) is True for name in ("jac", "fprime", "fprime2"))
            result = as_stand_in(result[0] if has_slopes else result)
            return (result - x if real is optimize.fixed_point else result).ravel()

        with _aside():
            found = real(
                **{name: on_plain_values(x) if callable(x) else _plain(x) for name, x in given.items()}
            )
        is_elementwise = real not in (optimize.fsolve, optimize.root, optimize.fixed_point)
        with np.errstate(divide="ignore", invalid="ignore"):
            return _with_root(found, lambda root: _followed(residual, root, is_elementwise))


def _unknown_root(real: Any, given: dict[str, Any]) -> Tensor | None:
    """None where it gives a report too."""
    if given.get("full_output") or real is optimize.root_scalar:
        return None
    if "x0" not in given:
        return unknown_like(np.float64(0) if real is optimize.toms748 else 0.0)
    start = as_stand_in(given["x0"])
    if start.dtype != "float64":
        return None
    is_flat = real in (optimize.fsolve, optimize.root)
    root = StandIn.of_input(Symbol((start.size,) if is_flat else start.shape, start.dtype))
    return SimpleNamespace(x=root, success=unknown_like(True)) if real is optimize.root else root


def _with_root(found: Any, follow: Callable[[Any], Any]) -> Any:
    """What SciPy has given, with the root replaced wherever it is."""
    if isinstance(found, tuple):
        parts = [follow(found[0]), *found[1:]]
        for report in parts[1:]:
            if isinstance(report, dict):
                _with_root(report, lambda _: parts[0])
        return found._make(parts) if hasattr(found, "_make") else tuple(parts)
    if not isinstance(found, dict):
        return follow(found)
    name = "root" if "root" in found else "x"
    root = follow(found.get(name))
    if name in found:
        found[name] = root
    if is_stand_in(root):
        reason = f"{shown(users_line())}: a root finder's estimate of the Jacobian has no gradient"
        for key in ("fjac", "r", "cov_x"):
            if isinstance(found.get(key), np.ndarray):
                found[key] = apply("np::unfollowed", found[key], root, reason=reason)
    return found


for _name in _FINDERS.split():
    _finder(getattr(optimize, _name))
