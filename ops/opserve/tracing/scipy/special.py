"""The functions of scipy.special that are plain Python over `np.asarray`."""

from typing import Any

import numpy as np
from scipy import special

from opserve.tracing.dispatch import Tensor, elementwise, implements
from opserve.tracing.functions.elements import result_type
from opserve.tracing.functions.reductions import log_sum_exp
from opserve.tracing.stand_in import as_stand_in
from opserve.tracing.trace import refuse


@implements(special.softmax)
def softmax(x: Tensor, axis: Any = None) -> Tensor:
    x = as_stand_in(x)
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


@implements(special.log_softmax)
def log_softmax(x: Tensor, axis: Any = None) -> Tensor:
    x = as_stand_in(x)
    peak = x.max(axis, keepdims=True)
    shifted = x - np.where(np.isfinite(peak), peak, 0)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@implements(special.logsumexp)
def logsumexp(a: Tensor, axis: Any = None, b: Any = None, keepdims: bool = False) -> Tensor:
    a = as_stand_in(a).astype(result_type(a, 1.0, 1.0 if b is None else b))
    if b is None:
        return log_sum_exp(a, axis, keepdims)
    return log_sum_exp(
        np.where(as_stand_in(b) == 0, -np.inf, a), axis, keepdims, as_stand_in(b).astype(a.dtype)
    )


@implements(special.zeta)
def zeta(x: Tensor, q: Tensor = None) -> Tensor:
    return refuse("Riemann's zeta", "give q") if q is None else elementwise("zeta", x, q)


@implements(special.polygamma)
def polygamma(n: Tensor, x: Tensor) -> Tensor:
    n, x = as_stand_in(n), as_stand_in(x)
    return np.where(n == 0, special.psi(x), (-1.0) ** (n + 1) * special.gamma(n + 1.0) * zeta(n + 1, x))


@implements(special.lambertw)
def lambertw(z: Tensor, k: Any = 0) -> Tensor:
    return elementwise("lambertw", z) if type(k) is int and k == 0 else refuse("that branch", "k may be 0")


@implements(special.comb)
def comb(N: Tensor, k: Tensor) -> Tensor:
    N, k = as_stand_in(N), as_stand_in(k)
    return np.where((k <= N) & (N >= 0) & (k >= 0), special.binom(N, k), 0)


@implements(special.factorial)
def factorial(n: Tensor) -> Tensor:
    n = as_stand_in(n).astype(float)
    return np.where(n < 0, 0, special.gamma(n + 1))
