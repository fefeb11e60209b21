import numpy as np
import pytest
from scipy import ndimage, signal

import opserve
from tests.tracing.compare import floats
from tests.tracing.scipy_cases import check_scipy, compiled, doubles

SOS, (B, A) = signal.butter(3, 0.3, output="sos"), signal.butter(2, 0.3)


@pytest.mark.parametrize(("taps", "poles", "length"), [(3, 2, 9), (2, 4, 2), (4, 1, 6), (4, 1, 2)])
def test_lfilter(taps, poles, length):
    inputs = doubles(taps), doubles(poles), doubles(length, 2), doubles(max(taps, poles) - 1, 2, seed=1)
    check_scipy(lambda b, a, x, zi: signal.lfilter(b, a, x, 0, zi), *inputs, second=True)


def test_filters_of_other_dtypes():
    def function(x):
        return (
            signal.lfilter([1], [1, -0.5j * x[0]], x),
            signal.lfilter(x[:2], x[2:4], x),
            signal.lfilter([2], 1, x),
        )

    check_scipy(function, floats(6))


def test_a_denominator_that_starts_with_zero_is_an_error():
    model, _ = compiled(lambda a: signal.lfilter([1], a, np.ones(3)), [np.ones(2)])
    with pytest.raises(opserve.OpserveError, match=r"a\[0\]"):
        model(x0=np.array([0.0, 1]))


@pytest.mark.parametrize("padtype", ["odd", "even", "constant", None])
def test_filters_that_run_both_ways(padtype):
    def function(x, b):
        return signal.filtfilt(b, A, x, padtype=padtype), signal.sosfiltfilt(SOS, x.T, 0, padtype)

    check_scipy(function, doubles(2, 15), B)


def test_sections_and_trends():
    def function(x, zi):
        return (
            *signal.sosfilt(SOS, x, zi=zi),
            signal.sosfilt(SOS, x),
            signal.detrend(x),
            signal.detrend(x, 0, "c"),
        )

    check_scipy(function, doubles(3, 7), doubles(2, 3, 2))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("shapes", [[(5, 6), (2, 3)], [(2, 2), (3, 4)]])
def test_convolutions(mode, shapes):
    def function(x, w):
        planar = [
            slide(x, w, mode, boundary, 2)
            for slide, boundary in [
                (signal.convolve2d, "symm"),
                (signal.correlate2d, "fill"),
                (signal.correlate2d, "wrap"),
            ]
        ]
        general = [slide(x, w, mode) for slide in (signal.convolve, signal.correlate, signal.fftconvolve)]
        return (
            *planar,
            *general,
            signal.correlate(x[0], w[0] * 1j, mode),
            signal.fftconvolve(x, w[:1], mode, 1),
        )

    check_scipy(function, *(doubles(*shape) for shape in shapes))


@pytest.mark.parametrize("mode", ["reflect", "mirror", "nearest", "wrap", "constant"])
def test_image_filters(mode):
    def function(x, w):
        edges = {"mode": mode, "cval": 2.0}
        return (
            ndimage.convolve(x, w, origin=(0, 1), **edges),
            ndimage.correlate(x, w, **edges),
            ndimage.convolve1d(x, w[0], 0, origin=-1, **edges),
            ndimage.correlate1d(x, w[0], origin=1, **edges),
            ndimage.gaussian_filter(x, (1.5, 0.7), (1, 2), **edges),
            ndimage.uniform_filter(x, (2, 3), **edges),
            ndimage.laplace(x, **edges) + ndimage.sobel(x, 0, **edges) + ndimage.prewitt(x, **edges),
        )

    check_scipy(function, (floats if mode == "nearest" else doubles)(4, 5), doubles(2, 4))


def test_a_weight_of_zero_spreads_no_nan():
    image = doubles(4, 4)
    image[1, 1] = np.nan
    check_scipy(lambda x: ndimage.correlate(x, [[0, 1, 0], [2, -4, 1], [0, 3, 0]]), image, gradient=False)
