"""`scipy.linalg`, and NumPy's `eig`, against SciPy itself and differences."""

import numpy as np
import pytest
from scipy import linalg

import opserve
from tests.tracing.compare import assert_same, check, check_by_value, floats, through_onnx, traced
from tests.transforms.laws import Laws


def real(*shape, seed=0):
    return floats(*shape, low=-1, high=1, dtype="float64", seed=seed)


def mixed(*shape, seed=0):
    return real(*shape, seed=seed) + 1j * real(*shape, seed=seed + 9)


def check_twice(function, *inputs):
    """With its second derivatives, and mapped."""
    check(function, *inputs, unknown_shapes=True)
    results = function(*inputs)
    graph = traced(function, len(inputs), len(results) if isinstance(results, tuple) else 1)
    laws = Laws(graph.outputs[0].node.bind(), [*inputs])
    laws.hvp_is_the_slope_of_the_gradient()
    laws.map_is_a_loop(laws.call.inputs)


def heavy(a):
    """Either triangle stands for a positive definite matrix, but not for the same one."""
    return a + 4 * np.eye(4)


def factored_and_solved(a, b, lower):
    factor = linalg.cho_factor(heavy(a), lower=lower)  # its other triangle differs between SciPy's versions
    return (np.tril if lower else np.triu)(factor[0]), linalg.cho_solve(factor, b)


def pivoted(a, b):
    factors = linalg.lu_factor(a)
    return *factors, linalg.lu_solve(factors, b), linalg.lu_solve(factors, b[:, 0], trans=2)


def sizes(pair):
    return pair[0], abs(pair[1])


ASSUMED = "gen", "sym", "her", "pos", "diagonal", "tridiagonal", "upper triangular", "lower triangular"
CASES = {
    "cho_lower": lambda a, b: factored_and_solved(a, b[:, 0], True),
    "cho_upper": lambda a, b: factored_and_solved(a, b, False),
    "solve": lambda a, b: sum(linalg.solve(heavy(a), b, assume_a=x, lower=x == "her") for x in ASSUMED),
    "triangular": lambda a, b: (
        linalg.solve_triangular(heavy(a), b, "C"),
        linalg.solve_triangular(a, b[:, 0], lower=True, unit_diagonal=True),
    ),
    "banded": lambda a, b: linalg.solve_banded((2, 1), a + np.array([[0], [4], [0], [0]]), b),
    "hermitian_banded": lambda a, b: (
        linalg.solveh_banded(a[:3] + np.array([[0], [0], [5]]), b),
        linalg.solveh_banded(a[:2] + np.array([[5], [0]]), b[:, 0], lower=True),
    ),
    "lu_factor": pivoted,
    "lu": lambda a, b: (*linalg.lu(a), linalg.lu(a, True)[0] @ b, linalg.lu(a, p_indices=True)[0]),
    "wrapped": lambda a, b: (
        linalg.inv(a), linalg.cholesky(heavy(a)), linalg.norm(b[0]), linalg.norm(a, 1), linalg.pinv(b),
        linalg.svdvals(b), *linalg.qr(b, mode="economic"), linalg.det(a),
    ),
    "expm": lambda a, b: linalg.expm(3 * a) @ b,
    "eigvals": lambda a, b: linalg.eigvals(a) @ b,
    "eigh": lambda a, b: (*sizes(linalg.eigh(a)), *sizes(linalg.eigh(a, heavy(b @ b.T / 4), lower=False))),
    "sylvester": lambda a, b: linalg.solve_sylvester(heavy(a), b[:2], b),
    "lyapunov": lambda a, b: (
        linalg.solve_continuous_lyapunov(heavy(a), b @ b.T),
        linalg.solve_discrete_lyapunov(a / 4, b @ b.T),
        linalg.solve_discrete_lyapunov(a / 4, b @ b.T, "bilinear"),
    ),
    "structured": lambda a, b: (
        linalg.toeplitz(b[:, 0]), linalg.toeplitz(a[0], b[0]), linalg.hankel(a[0], b[1]),
        linalg.circulant(a[1]), linalg.block_diag(a, 2, b), linalg.khatri_rao(a[:, :2], b),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_real_matrices_have_scipys_results_and_two_derivatives(name):
    check_twice(CASES[name], real(4, 4), real(4, 2))


@pytest.mark.parametrize("name", CASES)
def test_complex_matrices_have_scipys_results_and_gradients(name):
    check(CASES[name], mixed(4, 4), mixed(4, 2), unknown_shapes=True)


def test_single_precision_and_integers_get_scipys_dtypes():
    def function(a, n):
        return (
            linalg.det(n.astype(a.dtype)),
            linalg.expm(a),
            linalg.expm(n),
            linalg.solve(a, n),
            linalg.eigvals(a),
        )

    check(function, floats(3, 3) + np.eye(3, dtype="float32"), np.eye(3, dtype="int32"), gradient=False)


@pytest.mark.parametrize("options", [{}, {"lower": False}, {"subset_by_index": [1, 3]}, {"driver": "evd"}])
def test_eigenvectors_have_scipys_signs(options):
    # The usual driver's signs may flip at the least change, which spoils differences.
    check(lambda a: linalg.eigh(a, **options), real(7, 7), gradient=options == {"driver": "evd"})


@pytest.mark.parametrize(
    "options", [{}, {"type": 2}, {"type": 3, "lower": False}, {"subset_by_index": [0, 2]}]
)
def test_generalized_eigenvectors_have_scipys_signs(options):
    check(lambda a, b: linalg.eigh(a, b, **options), real(7, 7), real(7, 7, seed=1) + 7 * np.eye(7))


def test_complex_eigenvectors_have_two_derivatives():
    check_twice(lambda a: tuple(np.linalg.eig(a)), mixed(3, 3))


@pytest.mark.parametrize(
    "matrix", [real(4, 4), real(4, 4) / 9 + np.diag([1, 2, 3, 4])], ids=["complex", "real"]
)
@pytest.mark.parametrize(
    "function",
    [
        lambda a: tuple(np.linalg.eig(a)),
        lambda a: np.linalg.eigvals(a),
        lambda a: linalg.eig(a),
        lambda a: linalg.eigvals(a, heavy(a.T)),
        lambda a: linalg.lstsq(a[:, :2], a[:, 3]),
    ],
)
def test_a_result_whose_type_depends_on_values_has_a_gradient(function, matrix):
    check_by_value(function, matrix, reason="depends on|order of")


def test_a_solve_with_choleskys_factor_is_saved_as_onnx(tmp_path):
    a, b = real(4, 4), real(4, 2)
    graph = traced(CASES["cho_upper"], 2, 2)
    for results in through_onnx(graph, {"x0": a, "x1": b}, tmp_path):
        assert_same(results, CASES["cho_upper"](a, b))


def test_square_roots_and_logarithms():
    def function(a):
        return linalg.sqrtm(heavy(a)), linalg.logm(heavy(a))

    check_by_value(function, real(4, 4), reason="depends on values")
    check_twice(function, mixed(4, 4))


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda a: linalg.solve(a * np.nan, a), "infs or NaNs"),
        (lambda a: linalg.cho_factor(-heavy(a))[0], "positive definite"),
        (lambda a: linalg.solve_triangular(0 * a, a), "singular"),
        (lambda a: linalg.solve(a, a, assume_a="nice"), "not a recognized"),
    ],
)
def test_what_scipy_raises_is_an_error(function, problem):
    with pytest.raises(opserve.OpserveError, match=problem):
        opserve.compile(traced(function))(x0=real(4, 4))
