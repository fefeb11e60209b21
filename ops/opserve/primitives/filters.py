"""A linear recursive filter. Run backwards in time, it is its own adjoint."""

import importlib
from typing import Any

from opserve.base.arrays import Array, Namespace, to_host
from opserve.base.optional import full_install
from opserve.operators.batch import Batch
from opserve.operators.builtin import builtin
from opserve.operators.call import applied


@builtin("np::lfilter", shape="(...,n),(...,k),(m),(k)->(...,n)", accepts="anything")
def lfilter(data: Array, state: Array, taps: Array, feedback: Array, *, xp: Namespace) -> Array:
    """Along the last axis, as SciPy's. `feedback` is the denominator after its first 1."""
    with full_install("running a recursive filter in this process"):
        signal = importlib.import_module("scipy.signal")
    if not data.size:
        return data.copy()
    denominator = xp.concatenate([xp.ones(1, feedback.dtype), feedback])
    b, a, x, zi = map(to_host, (taps, denominator, data, state))
    return xp.asarray(signal.lfilter(b, a, x, zi=zi)[0])


def _backwards(grad: Array, taps: Array | None, feedback: Array, xp: Namespace) -> Array:
    taps = xp.ones(1, grad.dtype) if taps is None else taps.conj()
    rest = xp.zeros((*grad.shape[:-1], feedback.size), grad.dtype)
    return applied(lfilter, grad[..., ::-1], rest, taps, feedback.conj())[..., ::-1]


def _by_lag(drive: Array, signal: Array, lags: range, xp: Namespace) -> Array:
    return xp.stack([(drive[..., lag:] * signal[..., : -lag or None].conj()).sum() for lag in lags])


@lfilter.gradient("data")
def _(grad: Array, taps: Array, feedback: Array, *, xp: Namespace) -> Array:
    return _backwards(grad, taps, feedback, xp)


@lfilter.gradient("state")
def _(grad: Array, feedback: Array, *, xp: Namespace) -> Array:
    unreached = xp.zeros((*grad.shape[:-1], feedback.size), grad.dtype)
    return xp.concatenate([_backwards(grad, None, feedback, xp), unreached], -1)[..., : feedback.size]


@lfilter.gradient("taps")
def _(grad: Array, data: Array, taps: Array, feedback: Array, *, xp: Namespace) -> Array:
    return _by_lag(_backwards(grad, None, feedback, xp), data, range(taps.size), xp)


@lfilter.gradient("feedback")
def _(grad: Array, feedback: Array, output: Array, *, xp: Namespace) -> Array:
    return -_by_lag(_backwards(grad, None, feedback, xp), output, range(1, feedback.size + 1), xp)


@lfilter.register_map
def _(batch: Batch) -> Any:
    return None if any(batch.is_mapped[2:]) else batch.apply(*batch.whole()[:2], *batch.inputs[2:])
