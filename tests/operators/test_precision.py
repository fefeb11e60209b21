"""Built-ins keep the precision of their inputs, with NumPy and with the stand-in for CuPy."""

import math
from fractions import Fraction

import numpy as np
import pytest

import opserve
from opserve.base.arrays import to_host
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.testing import strict

ODD, TOP = 2**53 + 1, 2**64 - 1  # float64 holds neither


@pytest.fixture(params=[np, strict], ids=["host", "device"])
def xp(request):
    return request.param


def run(xp, op, *inputs, is_train=False, **kwargs):
    call = Call(registry.builtins[op], kwargs, is_train=is_train)
    return to_host(call.forward([*map(xp.asarray, inputs)], 0, xp).outputs[0])


@pytest.mark.parametrize(
    ("op", "dtype", "data", "kwargs", "expected"),
    [
        ("_plus_scalar", "uint64", [ODD, TOP - 2], {"scalar": 2}, [ODD + 2, TOP]),
        ("_plus_scalar", "uint64", [ODD, TOP], {"scalar": -2}, [ODD - 2, TOP - 2]),
        ("_rminus_scalar", "uint64", [ODD], {"scalar": 2**63}, [2**63 - ODD]),
        ("_mul_scalar", "uint64", [ODD], {"scalar": 3}, [3 * ODD]),
        ("_div_scalar", "uint64", [TOP], {"scalar": 7}, [TOP // 7]),
        ("_div_scalar", "int64", [-(2**62) - 3, 2**62 + 3], {"scalar": 2}, [-(2**61) - 1, 2**61 + 1]),
        ("_div_scalar", "int64", [-5, 5], {"scalar": 0}, [0, 0]),
        ("_mod_scalar", "uint64", [TOP], {"scalar": 10}, [5]),
        ("_mod_scalar", "int64", [-ODD], {"scalar": 10}, [-ODD % 10]),
        ("_mod_scalar", "float32", [1e10, -1e10], {"scalar": 3}, [1, 2]),
        ("_mod_scalar", "float32", [5], {"scalar": "inf"}, [5]),
        ("_power_scalar", "uint64", [3], {"scalar": 40}, [3**40]),
        ("_maximum_scalar", "uint64", [ODD], {"scalar": -1}, [ODD]),
        ("_greater_scalar", "uint64", [TOP, 0], {"scalar": -1}, [1, 1]),
        ("mean", "int64", [ODD, ODD], {}, [ODD]),
        ("mean", "int64", [-(2**63), -(2**63) + 3], {}, [-(2**63) + 2]),
        ("mean", "uint64", [TOP, TOP, TOP - 3], {}, [TOP - 1]),
        ("mean", "int8", [-100] * 299 + [-99], {}, [-99]),
        ("norm", "int64", [-ODD, 2], {"ord": 1}, [ODD + 2]),
        ("clip", "int64", [ODD, -ODD], {"a_min": "-inf", "a_max": 2**53}, [2**53, -ODD]),
        ("clip", "uint8", [0, 255], {"a_min": -3, "a_max": 300.5}, [0, 255]),
    ],
)
def test_results_are_exact(xp, op, dtype, data, kwargs, expected):
    result = run(xp, op, np.array(data, dtype), **kwargs)
    assert result.dtype == dtype and result.tolist() == expected


def test_integer_means_are_rounded_towards_zero(xp):
    data = np.random.default_rng(0).integers(-(2**63), 2**63, (20, 7))
    expected = [math.trunc(Fraction(sum(row), 7)) for row in data.tolist()]
    assert run(xp, "mean", data, axis=1).tolist() == expected


def test_what_no_dtype_holds_is_refused(xp):
    with pytest.raises(opserve.InvalidInput, match="no integer dtype holds both"):
        run(xp, "_mod_scalar", np.uint64([TOP]), scalar=-3)
    data = np.zeros(3000, "float16")
    data[2050] = 1
    assert run(xp, "argmax", data) == [2050]
    with pytest.raises(opserve.InvalidInput, match="can't hold the index 2051"):
        run(xp, "argmax", np.roll(data, 1))


def test_large_unsigned_indices_are_not_negative(xp):
    table, indices = np.arange(7), np.uint64([TOP])
    assert run(xp, "take", table, indices) == [6]
    assert run(xp, "take", table, indices, mode="wrap") == [TOP % 7]


def test_float64_data_meets_no_float32_constants(xp):
    slopes = {"act_type": "rrelu", "lower_bound": 0.1, "upper_bound": 0.1}
    assert run(xp, "LeakyReLU", np.float64([-1]), is_train=True, **slopes).tolist() == [-0.1]
    ramp = np.broadcast_to(np.arange(8.0), (1, 1, 8, 8))
    for rois in np.float32([[0, 1, 1, 6, 6]]), np.int32([[0, 1, 1, 6, 6]]):
        pooled = run(xp, "_contrib_ROIAlign", ramp, rois, pooled_size=(1, 1), spatial_scale=0.7)
        assert pooled.item() == pytest.approx(3.5 * 0.7, rel=1e-14)


def test_a_uniform_draw_stays_below_zero_without_subnormals(xp):
    drawn = run(xp, "_random_uniform", low=-2e-38, high=0, shape=(100,))
    assert (drawn <= -np.finfo("float32").tiny).all()


def test_a_large_gradient_spoils_no_distant_pixel_of_a_resize(xp):
    call = Call(registry.builtins["_contrib_BilinearResize2D"], {"height": 1, "width": 7})
    data, grad = xp.zeros((1, 1, 1, 4), "float32"), xp.asarray([[[[1e9, 1, 1, 1, 1, 1, 1]]]], "float32")
    (found,) = call.backward([grad], [data], xp=xp)
    assert to_host(found).ravel().tolist() == [1e9, 2, 2, 1.5]
