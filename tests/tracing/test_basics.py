"""Functions of elements, views, indexing and assignment, each against NumPy."""

import numpy as np
import pytest
from scipy import special

import opserve
from opserve.primitives.ufuncs import PARAMETRIC, SPECIAL, UFUNCS
from tests.tracing.compare import check, floats

X, Y = floats(5, 4), floats(5, 4, seed=1)
CUBE = floats(5, 3, 4)
WHOLE = np.arange(1, 21, dtype="int32").reshape(5, 4)
ROWS = np.array([4, 0, -1, 2, 0])
ON_INTEGERS = {
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "left_shift",
    "right_shift",
    "gcd",
    "lcm",
    "invert",
    "bitwise_count",
}


@pytest.mark.parametrize("name", sorted(UFUNCS.keys() - {"where"}))
def test_each_function_of_elements(name):
    function, x = getattr(special if name in SPECIAL else np, name), X + 1 if name == "arccosh" else X / 2
    if name in PARAMETRIC:
        check(lambda x: function(*[2.5, 1.5][: len(UFUNCS[name].operands) - 1], x), x)
    elif len(UFUNCS[name].operands) == 1:
        check(lambda x: function(x), WHOLE if name in ON_INTEGERS else x, gradient=name != "spacing")
    elif name in ON_INTEGERS or name == "ldexp":
        check(lambda x, y: function(x, y), x if name == "ldexp" else WHOLE, WHOLE[0])
    else:
        check(lambda x, y: (function(x, y), function(x, 0.3), function(2, y)), x, Y[0])


def test_every_real_ufunc_of_numpy_is_covered():
    ufuncs = {x for x in vars(np).values() if isinstance(x, np.ufunc)}
    assert {x.__name__ for x in ufuncs - set(opserve.tracing.stand_in.FUNCTIONS)} - UFUNCS.keys() == {
        "isnat",
    }


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * 2 + n,
        lambda x, n: (n * 2, n * 0.5, n // 3, n / 2, -n % 3, 2**n),
        lambda x, n: x / np.sqrt(4),
        lambda x, n: x * np.float32(2) + True,
        lambda x, n: ((x > 1) & (n < 9), ~(x > 1), (x > 1) * x, (x > 1).sum(), (x > 1) + (x < 1.2)),
        lambda x, n: (n.sum(), n.mean(0), n.max(1, keepdims=True), x.sum(dtype="float64"), x.prod((0, 1))),
        lambda x, n: (np.where(x > 1, np.log(x - 1), 0), np.where(n % 2, 1, 0.5)),
        lambda x, n: np.abs(np.exp(1j * x) * (x + 2j)) + (np.conj(x * 1j) * np.sin(x + 1j)).imag,
        lambda x, n: (x @ x.T, x[0] @ x.T, x @ x[1], x[0] @ x[1], x[None] @ n.T),
        lambda x, n: (np.add.outer(x[0], n[:, 0]), np.maximum.reduce(x), np.exp(x, dtype="float64")),
        lambda x, n: x / x.shape[0] + len(x) ** 0.5 * np.arange(len(x))[:, None] + np.ones(x.shape),
    ],
)
def test_promotion_is_numpys(function):
    check(function, X, WHOLE)


KEYS = np.s_[
    1, -1, (1, 2, 3), np.s_[1:-1], np.s_[::-2], np.s_[-2:], np.s_[3:0:-1], np.s_[9:], np.s_[..., 0],
    np.s_[None, :, None, 1], np.s_[0, 0, 0, ...], [0, 0, 3], np.s_[:, [2, 0]], np.s_[[1, 2], :, [0, 3]],
    np.s_[:, [[0], [2]], [1, 3]], np.s_[1, :, [0, 1]], np.s_[:, [0, 1], ..., [1, 2]], np.s_[[1], None, [2]],
    np.s_[:, np.array([True, False, True])], np.s_[:, np.eye(3, 4, dtype=bool)], np.s_[[], 1],
]  # fmt: skip


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_indexing_and_assignment(key):
    def function(x, y):
        x = x.copy()
        before = x[key] * 1
        x[key] = y[key] ** 2
        x[key] += 1
        np.add.at(y, key, x[key])
        return before, x, y

    check(function, CUBE, CUBE[::-1] * 2)


def test_indices_and_masks_that_are_traced():
    table = np.linspace(0, 1, 5)

    def static(x, rows):
        x[x > 1.2] = 0
        x[rows[1]] *= 2
        row = x[rows[3]]
        row += 1
        return x[rows], x[rows, rows % 4], opserve.constant(table)[rows]

    def sized_by_values(x, y):
        chosen = x > 1
        y[chosen] = np.log(x[chosen]) / x[chosen].mean()
        return y, x[chosen[:, 0]].reshape(-1, 2) * len(x[chosen]), np.nonzero(chosen)[1]

    check(static, X, ROWS)
    check(sized_by_values, X, Y, unknown_shapes=True)


def test_views_share_memory_as_numpys_do():
    def function(x):
        x = x * 1
        flat, column, corner, turned, own = x.reshape(-1), x[:, 1], x[0, 0], x.T, x[1].copy()
        flat[1] = 7
        column *= x[:, 0]
        turned[2:][:, ::2] -= 1
        same = total = x.sum()
        total += 1
        x[1:] += x[:-1]
        np.multiply(own, 2, out=x[-1], where=own > 1)
        return flat, column, corner, turned, own, same, total

    check(function, X)
