import numpy as np
import pytest
from scipy import integrate, interpolate

import opserve
from tests.tracing.compare import floats
from tests.tracing.scipy_cases import check_scipy, compiled, doubles

AT = np.array([[-0.3, 0.7], [1.9, 9.0]])


def knots(count):
    return doubles(count).cumsum() - 1


@pytest.mark.parametrize(
    ("ends", "count"),
    [("not-a-knot", 2), ("not-a-knot", 3), ("not-a-knot", 4), ("not-a-knot", 200), ("natural", 5),
     ("periodic", 3), ("periodic", 6), (((1, [0.5, 1]), (2, [2.0, 1])), 5),
     (("clamped", "not-a-knot"), 3)],
)  # fmt: skip
def test_a_cubic_spline(ends, count):
    def function(x, y, at):
        y = np.concatenate([y[:, :-1], y[:, :1]], 1) if ends == "periodic" else y
        spline = interpolate.CubicSpline(x, y, 1, ends)
        return spline(at), spline(at, 2), spline.integrate(at[0, 0], at[1, 1])

    check_scipy(function, knots(count), doubles(2, count), AT, second=ends == "natural")


@pytest.mark.parametrize("kind", ["linear", "cubic"])
def test_interp1d(kind):
    def function(x, y, at):
        fills = "extrapolate", (1.0, 2.0)
        return [
            interpolate.interp1d(x[::-1], y, kind, bounds_error=False, fill_value=fill)(at) for fill in fills
        ]

    check_scipy(function, knots(5), doubles(3, 5), AT)


def test_plain_interpolants_at_traced_points():
    x, y = knots(6), doubles(6, 2)
    curves = [
        interpolate.CubicSpline(x, y, extrapolate=False),
        interpolate.PchipInterpolator(x, y),
        interpolate.make_interp_spline(x, y.T, 4, axis=1),
        interpolate.interp1d(x, y.T, "cubic"),
        interpolate.interp1d(x, y[:, 0]),
        interpolate.RegularGridInterpolator((x, x[::-1]), doubles(6, 6, 3)),
    ]
    check_scipy(lambda at: [curve(at) for curve in curves], doubles(3, 2, low=1, high=3))


def test_splines_and_grids_of_traced_values():
    x = knots(5)

    def function(y, at):
        grid = interpolate.RegularGridInterpolator((x, x), y, bounds_error=False, fill_value=3.0)
        splines = [interpolate.make_interp_spline(x, y, k)(at) for k in (1, 3)]
        return *splines, grid(at), grid(at[0] + 1), grid((at, 1.0)), grid((at[0, 1], 1.0))

    check_scipy(function, doubles(5, 5), AT)


@pytest.mark.parametrize(
    ("x", "problem"), [([0.0, 2, 1], "increasing"), ([0, 1, 1.2], "interpolation range")]
)
def test_wrong_points_are_errors(x, problem):
    def function(x):
        return interpolate.CubicSpline(x, x * x)(0.5) + interpolate.interp1d(x, x)(1.5)

    with pytest.raises(opserve.OpserveError, match=problem):
        compiled(function, [np.array(x)])[0](x0=np.array(x))


@pytest.mark.parametrize("count", [2, 3, 6, 7])
@pytest.mark.parametrize("values", [floats, doubles])
def test_integrals_of_samples(count, values):
    def function(x, y):
        return (
            integrate.simpson(y, x=x),
            integrate.simpson(y.T, dx=0.3, axis=0),
            integrate.simpson(y[0], dx=0.3).astype(y.dtype),  # SciPy's versions differ in that dtype
            integrate.trapezoid(y, x),
            integrate.cumulative_trapezoid(y, x, initial=0),
            integrate.cumulative_trapezoid(y, dx=2, axis=0),
        )

    check_scipy(function, knots(count), values(2, count))


def test_a_nan_among_the_values_of_interp1d_is_no_error():
    y = doubles(2, 5)
    y[0, 2] = np.nan
    check_scipy(lambda y: interpolate.interp1d(np.arange(5), y, "cubic")([0.5, 3.2]), y, gradient=False)
