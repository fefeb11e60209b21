"""`np.convolve` sums each output's own terms on a device too, where CuPy would use an FFT."""

import numpy as np
import pytest

from opserve.base.arrays import to_host
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.primitives import products
from opserve.testing import strict


@pytest.mark.parametrize("mode", ["full", "valid"])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize(
    ("lhs", "rhs"),
    [
        ([1e20, 0, 0, 0, 1e-9, 2e-9], [1, 2]),
        ([1, 2, 3], [np.nan, 0, 0, 0, 1, 2, 3]),
        ([1, 2, 3], [np.nan, 1]),
        ([2], [3]),
    ],
)
def test_small_values_survive_and_a_nan_stays_where_it_is(monkeypatch, lhs, rhs, dtype, mode):
    monkeypatch.setitem(vars(strict), "convolve", None)
    monkeypatch.setattr(products, "_TERMS_AT_ONCE", 7)
    call = Call(registry.builtins["np::convolve"], {"mode": mode})
    inputs = [np.array(x, dtype) for x in (lhs, rhs)]
    want, on_device = np.convolve(*inputs, mode), [*map(strict.asarray, inputs)]
    np.testing.assert_allclose(to_host(call.forward(on_device, 0, strict).outputs[0]), want, rtol=1e-6)
    grad = np.arange(want.size).astype(dtype)
    grads = call.backward([strict.asarray(grad)], on_device, xp=strict)
    for found, expected in zip(grads, call.backward([grad], inputs), strict=True):
        np.testing.assert_allclose(to_host(found), expected, rtol=1e-6)
