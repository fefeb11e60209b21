"""Products, linear algebra and Fourier transforms, against NumPy's."""

import numpy as np
import pytest
from numpy import fft, linalg

import opserve
from opserve.base.errors import InvalidInput, OpserveError
from tests.tracing.compare import check, floats, named, on_stand_in_gpu, traced


def real(*shape, seed=0):
    return floats(*shape, low=-1, high=1, seed=seed)


def complexes(*shape, seed=0):
    return real(*shape, seed=seed + 10) + 1j * real(*shape, seed=seed + 20)


def definite(x):
    return x + 4 * np.eye(x.shape[-1], dtype=x.dtype)


def einsum(subscripts, **options):
    return {
        1: lambda a: np.einsum(subscripts, a, **options),
        2: lambda a, b: np.einsum(subscripts, a, b, **options),
        3: lambda a, b, c: np.einsum(subscripts, a, b, c, **options),
    }[subscripts.count(",") + 1]


def written_diagonal(a):
    a = a.copy()
    np.einsum("ii->i", a)[...] *= 3
    return a


def matrix_function(a, triangle="L"):
    values, vectors = linalg.eigh(definite(a), triangle)
    return values, (vectors * np.sqrt(values)[..., None, :]) @ np.conj(vectors).mT


def polar(a, full=False):
    u, s, vh = linalg.svd(a, full_matrices=full)
    return u[..., : s.shape[-1]] @ vh[..., : s.shape[-1], :], s


def every(function, options):
    return lambda a: tuple(function(a, option) for option in options)


def in_modes(function):
    return lambda a, v: tuple(function(a, v, mode) for mode in ("full", "same", "valid"))


NORMS = ["backward", "ortho", "forward"]
# Each is run on real and on complex tensors of these shapes.
CASES = {
    "dot": (lambda a, b: (a.dot(b), np.dot(a[0], b), np.dot(a, 2.0)), (5, 3), (3, 4)),
    "dot of stacks": (lambda a, b: np.dot(a, b), (5, 2, 3), (2, 3, 4)),
    "vectors": (
        lambda a, b: (np.vdot(a, b), np.inner(a, b), np.outer(a, b), np.vecdot(a, b)),
        (5, 3),
        (5, 3),
    ),
    "tensordot": (lambda a, b: np.tensordot(a, b, ([2, 1], [0, 2])), (5, 2, 3), (3, 4, 2)),
    "tensordot by count": (lambda a, b: (np.tensordot(a, b), np.tensordot(a, b, 0)), (5, 2, 3), (2, 3)),
    "kron": (lambda a, b: (np.kron(a, b), np.kron(b[0], a)), (5, 2), (3, 2)),
    "cross": (
        lambda a, b: (np.cross(a, b), np.cross(a.T, b, axisa=0, axisc=0), linalg.cross(b, a)),
        (5, 3),
        (3,),
    ),
    "multi_dot": (
        lambda a, b: (linalg.multi_dot([a, b, b]), linalg.multi_dot([b[0], b, b[1]])),
        (5, 3),
        (3, 3),
    ),
    "implicit": (einsum("kj,jA"), (5, 3), (3, 4)),
    "attention": (einsum("bhqd, bhkd -> bqhk"), (5, 2, 3, 4), (5, 2, 6, 4)),
    "ellipsis": (einsum("...ij,...j"), (5, 1, 2, 3), (4, 3)),
    "stretched": (einsum("ij,ij->i"), (5, 3), (5, 1)),
    "row products": (einsum("ij,ij->i"), (5, 3), (5, 3)),
    "diagonals": (einsum("biji,jj->bi"), (5, 3, 2, 3), (2, 2)),
    "sum": (einsum("ijk->ki"), (5, 3, 2)),
    "quadratic form": (einsum("ni,nj,ij->n", optimize=True), (5, 3), (5, 3), (3, 3)),
    "sublists": (lambda a, b: np.einsum(a, [..., 1], b, [1, 0], [0, ...]), (5, 3), (3, 2)),
    "written diagonal": (written_diagonal, (3, 3)),
    "convolve": (in_modes(np.convolve), (9,), (4,)),
    "convolve with longer": (in_modes(np.convolve), (4,), (7,)),
    "correlate": (in_modes(np.correlate), (9,), (4,)),
    "correlate with longer": (in_modes(np.correlate), (4,), (7,)),
    "vector norms": (
        every(lambda a, p: linalg.norm(a, p, 1), [None, 0, 1, 3, -1.5, np.inf, -np.inf]),
        (5, 3),
    ),
    "matrix norms": (
        every(lambda a, p: linalg.norm(a, p, (2, 1), True), ["fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf]),
        (5, 3, 4),
    ),
    "other norms": (
        lambda a: (linalg.norm(a), linalg.vector_norm(a, ord=1), linalg.matrix_norm(a)),
        (5, 2, 3),
    ),
    "solve": (
        lambda a, b: (linalg.solve(definite(a), b), linalg.solve(definite(a), b[:, 0])),
        (5, 3, 3),
        (3, 2),
    ),
    "inv": (every(lambda a, n: linalg.matrix_power(definite(a), n), [-2, -1, 0, 5]), (5, 3, 3)),
    "det": (lambda a: (linalg.det(a), linalg.det(a[0]), *linalg.slogdet(a)), (5, 3, 3)),
    "cholesky": (every(lambda a, upper: linalg.cholesky(definite(a), upper=upper), [False, True]), (5, 3, 3)),
    "eigh": (lambda a: (*matrix_function(a), *matrix_function(a, "U"), linalg.eigvalsh(a)), (5, 3, 3)),
    "svd": (lambda a: (*polar(a), *polar(a.mT), *polar(a, full=True), linalg.svdvals(a)), (5, 4, 3)),
    "qr": (lambda a: (*linalg.qr(a), *linalg.qr(a.mT), linalg.qr(a, "complete").R), (5, 4, 3)),
    "pinv": (lambda a: (linalg.pinv(a), linalg.pinv(a.mT, rtol=None), linalg.cond(a)), (5, 4, 3)),
    "tensors": (
        lambda a: (
            linalg.tensorinv(b := definite(a[0]).reshape(2, 2, 4)),
            linalg.tensorsolve(b, a[1, :2, :2]),
        ),
        (5, 4, 4),
    ),
    "lists": (lambda a: (np.outer(a, [1, 2]), np.vdot([1, 2, 3], a[0]), np.cross([0, 0, 1], a)), (5, 3)),
    "selected rows": (lambda a: np.einsum("ni,nj", b := a[a[:, 0].real > 0], b) / linalg.norm(b), (5, 3)),
    "symmetric": (
        lambda a: (linalg.pinv(definite(a), hermitian=True), linalg.matrix_rank(a, 0.5, True)),
        (5, 3, 3),
    ),
    "twins": (
        lambda a: (linalg.trace(a), linalg.matrix_transpose(a), linalg.outer(a[0, 0], a[1, 0])),
        (5, 3, 3),
    ),
    "triangles": (
        lambda a: (a[np.triu_indices_from(a, 1)].sum(), a[np.tril_indices(len(a), 0, 4)].sum()),
        (5, 4),
    ),
    "rank": (lambda a: (a, linalg.matrix_rank(a), linalg.matrix_rank(a, 0.5)), (5, 4, 3)),
    "lstsq": (lambda a, b: linalg.lstsq(a, b)[0], (7, 3), (7, 2)),
    "polyfit": (lambda x, y: np.polyfit(x.real.astype(float), y, 2, w=abs(x.real)), (7,), (7, 2)),
    "fft": (every(lambda a, norm: fft.fft(a, axis=0, norm=norm) + fft.ifft(a, norm=norm), NORMS), (5, 4)),
    "resized": (lambda a: (fft.fft(a, 3), fft.ifft(a, 7), fft.rfft(a.real, 7), fft.rfft(a.real, 2)), (5, 4)),
    "irfft": (every(lambda a, n: fft.irfft(a, n, norm="ortho"), [None, 3, 4, 7, 10]), (5, 4)),
    "hermitian": (lambda a: (fft.hfft(a), fft.ihfft(a.real, norm="forward")), (5, 4)),
    "planes": (lambda a: (fft.fft2(a), fft.ifftn(a), fft.irfft2(fft.rfft2(a.real), (3, 5))), (5, 3, 4)),
    "spaces": (lambda a: (fft.rfftn(a.real, (4, -1), (2, 0)), fft.irfftn(a)), (5, 3, 4)),
    "shifts": (lambda a: (fft.fftshift(a), fft.ifftshift(a, 0)), (5, 4)),
    "frequencies": (lambda a: (a * np.fft.fftfreq(len(a), 0.1), np.fft.rfftfreq(len(a)) * a[0]), (5,)),
    "matvec": (lambda a, b: (np.matvec(a, b), np.vecmat(b, a)), (5, 3, 3), (5, 3)),
}


@pytest.mark.parametrize("make", [real, complexes])
@pytest.mark.parametrize("name", CASES)
def test_function(name, make):
    function, *shapes = CASES[name]
    inputs = [make(*shape, seed=place) for place, shape in enumerate(shapes)]
    check(function, *inputs, unknown_shapes=name == "written diagonal")


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64"])
def test_dtypes_of_whole_numbers(dtype):
    def function(a):
        products = np.einsum("ij->i", a), np.einsum("ij,kj", a, a), np.vecdot(a, a), np.convolve(a[0], a[1])
        return *products, linalg.norm(a), linalg.det(a[:3]), fft.rfft(a)

    check(function, (floats(5, 3, low=0, high=4)).astype("int64").astype(dtype), gradient=False)


@pytest.mark.parametrize("shape", [(7, 3), (3, 3), (2, 3)])
def test_residuals_are_there_only_if_overdetermined(shape):
    check(lambda a, b: linalg.lstsq(a, b), real(*shape), real(shape[0]), unknown_shapes=True)


@pytest.mark.parametrize("scale", [1, 1 + 2j])
def test_gradient_of_singular_determinants(scale):
    matrices = np.array([[[1.0, 2], [2, 4]], [[0, 0], [0, 0]], [[1, 2], [3, 4]]])
    check(lambda a: linalg.det(a), matrices * scale)


def test_gradients_where_singular_values_are_equal():
    check(
        lambda a: (linalg.pinv(a), linalg.norm(a, "nuc", (1, 2)), linalg.eigvalsh(a).sum()), np.eye(3)[None]
    )


@pytest.mark.parametrize("order", [None, 1, 3, np.inf])
def test_gradient_of_a_norm_is_zero_at_zero(order):
    _, backward = opserve.compile(traced(lambda a: linalg.norm(a, order))).vjp({"x0": np.zeros(3)})
    np.testing.assert_array_equal(backward(np.ones(()))["x0"], 0)


def test_einsum_avoids_the_outer_product():
    vector = floats(100_000)
    model = opserve.compile(traced(lambda a: np.einsum("i,j,i,j", a, a + 1, a + 2, a + 3)))
    np.testing.assert_allclose(model(x0=vector), vector @ (vector + 2) * ((vector + 1) @ (vector + 3)), 1e-4)


@pytest.mark.parametrize("build", [opserve.compile, on_stand_in_gpu])
@pytest.mark.parametrize(("name", "problem"), [("inv", "Singular"), ("cholesky", "positive definite")])
def test_singular_matrices_are_invalid_input(build, name, problem):
    with pytest.raises(InvalidInput, match=problem):
        build(traced(lambda a: getattr(linalg, name)(a)))(x0=np.ones((2, 2)))


@pytest.mark.parametrize(
    ("function", "problem"),
    [(lambda a: linalg.svd(a).U, "complete a basis"), (lambda a: linalg.eigh(a[:2]).eigenvectors, "phases")],
)
def test_arbitrary_vectors_have_no_gradient(function, problem):
    output, backward = opserve.compile(traced(function)).vjp(named([complexes(3, 2)]))
    with pytest.raises(InvalidInput, match=problem):
        backward(complexes(*output.shape, seed=1))


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda a: np.einsum("ij,ij", a, a.T), "must be equal"),
        (lambda a: np.tensordot(a, a.T), "must be equal"),
        (lambda a: np.einsum("ii", a), "must be equal"),
        (lambda a: np.einsum("ijkl", a), "don't fit"),
        (lambda a: np.einsum("ij->k", a), "only their labels"),
        (lambda a: np.einsum("...j->j", a), "ellipsis"),
        (lambda a: linalg.det(a), "2, 3"),
        (lambda a: linalg.norm(a, 3), "no norm of order 3"),
        (lambda a: fft.fft(a, 0), "at least 1 point"),
        (lambda a: fft.rfft(a * 1j), "complex64"),
    ],
)
def test_mistakes_are_refused(function, problem):
    with pytest.raises(OpserveError, match=problem):
        opserve.compile(traced(function))(x0=real(2, 3))
