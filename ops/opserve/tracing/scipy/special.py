"""The functions of scipy.special that are plain Python over `np.asarray`."""

from typing import Any

import numpy as np
from scipy import special

from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions.elements import result_type
from opserve.tracing.functions.reductions import log_sum_exp
from opserve.tracing.stand_in import as_stand_in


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
