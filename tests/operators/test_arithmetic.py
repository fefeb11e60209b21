"""Elementwise operators, reductions, sorting, products and random draws, where MXNet is no oracle."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opserve.base.errors import OpserveError
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.testing import check_op


def run(op, *inputs, **kwargs):
    return registry.builtins[op](*inputs, **kwargs)


def slopes(op, *inputs, **kwargs):
    call = Call(registry.builtins[op], kwargs)
    inputs = [np.float32(x) for x in inputs]
    return call.backward([np.ones_like(y) for y in call.forward(inputs).outputs], inputs)


@pytest.mark.parametrize(
    ("op", "data", "kwargs", "expected"),
    [
        ("prod", [[2, 0, 3], [0, 0, 3], [1, 2, 3]], {"axis": 1}, [[0, 6, 0], [0, 0, 0], [6, 3, 2]]),
        ("nanprod", [2, 0, np.nan], {}, [0, 2, 0]),
        ("max", [2, 1, 2], {}, [1, 0, 1]),
        ("norm", [[0, 0], [3, 4]], {"axis": 1}, [[0, 0], [0.6, 0.8]]),
        ("_power_scalar", [0, 2], {"scalar": 0}, [0, 0]),
        ("_rpower_scalar", [1, 2], {"scalar": 0}, [0, 0]),
        ("clip", [-1, 0, 1, 2], {"a_min": 0, "a_max": 1}, [0, 1, 1, 0]),
    ],
)
def test_slopes_at_zeros_and_ties(op, data, kwargs, expected):
    assert_allclose(slopes(op, data, **kwargs)[0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("op", "inputs", "kwargs", "expected"),
    [
        ("round", [[0.49999997, -2.5, 8388609, np.inf]], {}, [0, -3, 8388609, np.inf]),
        ("rint", [[-0.49999997, -2.5, 8388609, np.inf]], {}, [0, -3, 8388609, np.inf]),
        ("sigmoid", [[-1000, 1000]], {}, [0, 1]),
        ("_mod", [[1, -1], [0, 0]], {}, [0, 0]),
        ("elemwise_div", [np.int64([-7, 7, 2**60 + 1]), np.int64([2, 0, 1])], {}, [-3, 0, 2**60 + 1]),
        ("_power", [np.int32([2, -1, 1]), np.int32([-1, -3, -2])], {}, [0, -1, 1]),
        ("_lesser_scalar", [np.uint8([200])], {"scalar": 300}, [1]),
        ("norm", [[3 * 2.0**100, 4 * 2.0**100]], {}, [5 * 2.0**100]),
        ("norm", [np.int32([1, 1])], {"out_dtype": "float64"}, [2**0.5]),
        ("norm", [np.int8([-128, 1])], {"ord": 1, "out_dtype": "int32"}, [129]),
        ("clip", [np.int64([-5, 2**60 + 1])], {"a_min": 0, "a_max": 1e30}, [0, 2**60 + 1]),
        ("mean", [np.full((5000, 2), 100, "float16")], {"axis": 0}, [100, 100]),
        ("moments", [[[1, 3], [1, 3]]], {}, [[2], [1]]),
        ("cumsum", [[[1, 2], [3, 4]]], {"axis": -1}, [[1, 3], [3, 7]]),
        ("topk", [[np.nan, 1, np.nan, 2]], {"k": 3}, [3, 1, 0]),
        ("topk", [[np.nan, -np.inf, 1]], {"k": 2}, [2, 1]),
        ("argsort", [np.int8([-128, 127, 0])], {"is_ascend": False}, [1, 2, 0]),
    ],
)
def test_edge_values(op, inputs, kwargs, expected):
    assert_array_equal(run(op, *inputs, **kwargs), expected)


@pytest.mark.parametrize(
    ("op", "shapes", "kwargs"),
    [
        ("broadcast_add", [(1, 2), (5000, 2)], {}),
        ("broadcast_like", [(1, 2), (5000, 2)], {}),
        ("broadcast_to", [(1, 2)], {"shape": (5000, 2)}),
        ("broadcast_axis", [(1, 2)], {"axis": 0, "size": 5000}),
        ("tile", [(1, 2)], {"reps": (5000, 1)}),
        ("repeat", [(1, 2)], {"repeats": 5000, "axis": 0}),
        ("Pad", [(1, 2)], {"mode": "edge", "pad_width": (4999, 0, 0, 0)}),
    ],
)
def test_the_gradients_of_float16_copies_add_up_past_its_precision(op, shapes, kwargs):
    inputs = [np.zeros(shape, "float16") for shape in shapes]
    grads = Call(registry.builtins[op], kwargs).backward([np.ones((5000, 2), "float16")], inputs)
    assert_array_equal(grads[0], np.float16([[5000, 5000]]), strict=True)


@pytest.mark.parametrize("k", [1, 7, 99, 100])
def test_ties_keep_their_order_along_a_long_axis(k):
    data = np.random.default_rng(0).integers(0, 4, (3, 100)).astype("float32")
    assert_array_equal(run("topk", data, k=k), np.argsort(-data, kind="stable")[:, :k])


@pytest.mark.parametrize(
    ("op", "shapes", "kwargs"),
    [
        ("broadcast_mul", [(0, 3), (1, 3)], {}),
        ("where", [(0,), (0, 3), (0, 3)], {}),
        ("mean", [(0, 3)], {"axis": 1}),
        ("prod", [(0, 3)], {"axis": 0}),
        ("max", [(0, 3)], {"axis": 1}),
        ("argmax", [(0, 3)], {"axis": 1}),
        ("topk", [(0, 3)], {"k": 2, "ret_typ": "both"}),
        ("sort", [(3, 0)], {"axis": None}),
        ("dot", [(2, 0), (0, 3)], {}),
        ("batch_dot", [(0, 2, 3), (0, 3, 2)], {}),
        ("_mod", [(), ()], {}),
        ("round", [()], {}),
        ("add_n", [(), (), ()], {}),
        ("prod", [()], {}),
        ("cumsum", [()], {}),
    ],
)
def test_empty_and_zero_dimensional_tensors(op, shapes, kwargs):
    check_op(op, *(np.full(shape, 0.7 + index, "float32") for index, shape in enumerate(shapes)), **kwargs)


@pytest.mark.parametrize(
    ("op", "shapes", "expected"),
    [
        ("elemwise_add", [None, (2, 3)], [(2, 3)] * 2),
        ("add_n", [None, (2, 3), None], [(2, 3)] * 3),
        ("where", [(2, 3), None, None], [(2, 3)] * 3),
        ("where", [(2,), None, (2, 3)], [(2,), (2, 3), (2, 3)]),
        ("where", [None, None, (2, 3)], [None, (2, 3), (2, 3)]),
        ("linalg_gemm", [(2, 3), (3, 4), None], [(2, 3), (3, 4), (2, 4)]),
    ],
)
def test_inference_completes_inputs(op, shapes, expected):
    assert Call(registry.builtins[op], {}, input_count=len(shapes)).infer(shapes).inputs == expected


def draws(op, dtype, **kwargs):
    like = [np.zeros(100_000, dtype)] if op.endswith("_like") else []
    call = Call(registry.builtins[op], kwargs if like else kwargs | {"shape": 100_000, "dtype": dtype})
    return call.forward(like, seed=0).outputs[0].astype("float64")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("form", ["", "_like"])
def test_random_draws_have_their_distributions(form, dtype):
    uniform = draws(f"_random_uniform{form}", dtype, low=-1, high=3)
    assert -1 <= uniform.min() < uniform.max() < 3
    assert_allclose([uniform.mean(), uniform.var()], [1, 4**2 / 12], rtol=0.02)
    normal = draws(f"_random_normal{form}", dtype, loc=2, scale=3)
    assert_allclose([normal.mean(), normal.std()], [2, 3], rtol=0.02)


@pytest.mark.parametrize(
    ("op", "shapes", "kwargs", "message"),
    [
        ("elemwise_add", [(2, 3), (1, 3)], {}, r"rhs must have shape \(2, 3\), got \(1, 3\)"),
        ("where", [(3,), (2, 3), (2, 3)], {}, r"condition must have shape \(2,\), got \(3,\)"),
        ("clip", [(2,)], {"a_min": 2, "a_max": 1}, "a_min must be at most a_max"),
        ("sum", [(2, 3)], {"axis": (1, -1)}, "each axis may be named once"),
        ("max", [(0, 3)], {"axis": 0}, "must not be empty along axis 0"),
        ("topk", [(2, 3)], {"k": 4}, "k must be at most the axis's length, 3, got 4"),
        ("argsort", [(300,)], {"dtype": "uint8"}, "uint8 can index at most 256 elements, got 300"),
        ("dot", [(2, 3), (4, 2)], {}, "inner dimensions .* must be equal, got 3 and 4"),
        ("batch_dot", [(2, 3, 3), (1, 3, 3)], {}, "same batch dimensions"),
        ("linalg_gemm2", [(3, 3), (3, 3)], {"axis": -1}, "axis must not be the last"),
        ("_random_uniform", [], {"low": 2, "shape": 1}, "low must be at most high"),
    ],
)
def test_bad_calls(op, shapes, kwargs, message):
    with pytest.raises(OpserveError, match=message):
        run(op, *(np.zeros(shape, "float32") for shape in shapes), **kwargs)
