"""Functions whose runs and gradients keep one plan while the length of their input changes."""

import numpy as np
import pytest
from scipy import fft, integrate, linalg, signal
from scipy.spatial import distance

from tests.tracing.compare import assert_gradients, named, numpys, several
from tests.tracing.scipy_cases import compiled, doubles
from tests.transforms.laws import Laws

CASES = {
    "shaping": lambda x: (
        np.roll(x, -2, 0),
        np.delete(x, -2, 0),
        np.pad(x, 2, "reflect"),
        np.gradient(x, axis=0),
    ),
    "ordering": lambda x: (np.partition(x, 2, 0)[2], np.isin(x, x[0]) * x, np.frexp(x)[0], x.cumprod(0)),
    "transforms": lambda x: (fft.dst(x, 3, axis=0), np.fft.irfft(np.fft.rfft(x, axis=0) ** 2, axis=0)),
    "signals": lambda x: (signal.fftconvolve(x, x[:2], "valid"), integrate.simpson(x, axis=0)),
    "factors": lambda x: (linalg.cholesky(x @ x.T + np.eye(len(x))), np.polyfit(x[:, 0], x[:, 1], 1)),
    "pairs": lambda x: (distance.pdist(x), distance.pdist(x, "cosine"), linalg.toeplitz(x[:, 0])),
}


@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_nothing_falls_back(function, caplog):
    first = [doubles(5, 3)]
    model, call = compiled(function, first, len(numpys(function, first)))
    with caplog.at_level("INFO"):
        for length in 5, 7, 11:
            inputs = [doubles(length, 3)]
            for ours, theirs in zip(several(model(**named(inputs))), numpys(function, inputs), strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-11, strict=True)
            assert_gradients(model, function, inputs)
    assert not caplog.records
    Laws(call, first).map_is_a_loop(call.inputs)
