"""`scipy.fft`, distances and sparse products, against SciPy itself and differences."""

import numpy as np
import pytest
from scipy import fft, sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import distance

import opserve
from tests.tracing.compare import check, check_by_value, floats, traced
from tests.tracing.test_scipy_linalg import check_twice, mixed, real


def test_the_fourier_family():
    def function(x):
        spectrum = fft.rfft(x, 6, workers=1)
        return (
            fft.irfft(spectrum),
            fft.fftshift(fft.fft2(x, norm="ortho")),
            fft.ifftn(x, axes=[0]),
            fft.hfft(x),
        )

    check(function, floats(3, 5))


@pytest.mark.parametrize("kind", [1, 2, 3, 4])
@pytest.mark.parametrize(("forth", "back"), [(fft.dct, fft.idct), (fft.dst, fft.idst)])
def test_cosine_and_sine_transforms(forth, back, kind):
    def function(x):
        return forth(x, kind, 7), back(x, kind, axis=0), back(x, kind, 4, norm="ortho")

    check(function, floats(3, 5))


def test_cosine_transforms_of_several_axes_and_complex_data():
    check(lambda x: fft.idstn(fft.dctn(x, norm="ortho"), s=[4]), mixed(3, 5))
    check(lambda x: fft.dctn(x, 1, norm="ortho", orthogonalize=False), real(3, 5))


METRICS = (
    "braycurtis canberra chebyshev cityblock correlation cosine euclidean mahalanobis seuclidean sqeuclidean"
)


@pytest.mark.parametrize("metric", METRICS.split())
def test_distances(metric):
    check(lambda x, y: (distance.cdist(x, y, metric), distance.pdist(x, metric)), real(6, 3), real(2, 3))


def test_weights_and_square_forms():
    def function(x, w):
        square = distance.squareform(distance.pdist(x, "minkowski", p=3, w=w))
        return square, distance.squareform(square, checks=False), distance.euclidean(x[0], x[1], w)

    check(function, real(4, 3), real(3) + 2, unknown_shapes=True)


def test_a_distance_of_zero_has_finite_derivatives():
    check_twice(lambda x: distance.cdist(x, x), real(4, 3))


MATRIX = np.triu(real(5, 4), -1) * (real(5, 4, seed=1) > -0.5)


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_array", "dia_matrix", "bsr_array"])
def test_sparse_products(kind):
    matrix = getattr(sparse, kind)(MATRIX)
    check_twice(lambda x, y: (np.sin(matrix @ x), y @ matrix, matrix.T.dot(y.T)), real(4), real(2, 5))


def test_a_sparse_matrixs_star_is_its_product():
    matrix, listed = sparse.csr_matrix(MATRIX * (1 + 2j)), sparse.lil_matrix(MATRIX)
    check(lambda x: (matrix * x) * matrix, floats(4))
    check_by_value(lambda x: listed * x, real(4), reason="tocsr")


def test_sparse_solves():
    def function(b):
        matrix = sparse.diags([1.0, 4, 2], [-1, 0, 1], (4, 4))
        return np.sin(spsolve(matrix.tocsc(), b)), spsolve(matrix.tocsr(), b[:, 0])

    check_twice(function, real(4, 2))


@pytest.mark.parametrize("form", ["csr", "coo"])
def test_a_large_sparse_matrix_stays_sparse_and_a_change_in_it_is_seen(form):
    matrix, x = sparse.eye_array(200_000, format=form), np.ones(200_000)
    model = opserve.compile(traced(lambda x: matrix @ x))
    assert model(x0=x)[7] == 1
    matrix.data[7] = 5
    assert model(x0=x)[7] == 5
