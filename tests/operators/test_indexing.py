import numpy as np
import pytest

from opserve.base.errors import InvalidInput
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.testing import check_op

OPS = registry.builtins
MATRIX = np.arange(6, dtype="float32").reshape(2, 3)
LENGTHS = {"use_sequence_length": True}


def test_clipping_takes_any_number():
    assert OPS["take"]([1, 2, 3], [np.inf, 1e30, -np.inf, np.nan, 1.9]).tolist() == [3, 3, 1, 1, 2]


def test_narrow_indices_reach_into_long_axes():
    assert OPS["take"](np.arange(1000), np.int8([-1, 100]), mode="wrap").tolist() == [999, 100]


def test_float16_gradients_add_up_past_its_precision():
    call = Call(OPS["Embedding"], {"input_dim": 1, "output_dim": 1})
    inputs = [np.zeros(5000, "int32"), np.zeros((1, 1), "float16")]
    assert call.backward([np.ones((5000, 1), "float16")], inputs)[1].item() == 5000


def test_negative_coordinates_count_from_the_end():
    assert OPS["gather_nd"](MATRIX, [[-1, 0], [-1, -2]]).tolist() == [5, 1]
    check_op("gather_nd", MATRIX, [[-1, 1], [-1, 2]])


def test_boolean_mask_along_another_axis():
    assert OPS["_contrib_boolean_mask"](MATRIX, [1, 0, 2], axis=1).tolist() == [[0, 2], [3, 5]]
    check_op("_contrib_boolean_mask", MATRIX, [1, 0, 2], axis=1)


def test_sequences_reverse_along_axis_1():
    assert OPS["SequenceReverse"](MATRIX, [2, 0], axis=1, **LENGTHS).tolist() == [[1, 0, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("op", "shapes", "kwargs"),
    [
        ("take", [(0, 3), (0,)], {"mode": "wrap"}),
        ("Embedding", [(0, 2), (4, 3)], {"input_dim": 4, "output_dim": 3}),
        ("pick", [(0, 3), (0,)], {}),
        ("batch_take", [(0, 3), (0,)], {}),
        ("one_hot", [(0,)], {"depth": 3}),
        ("gather_nd", [(2, 3), (1, 0)], {}),
        ("gather_nd", [(0, 3), (1, 0)], {}),
        ("scatter_nd", [(0, 3), (1, 0)], {"shape": (2, 3)}),
        ("_contrib_boolean_mask", [(2, 3), (2,)], {}),
        ("SequenceMask", [(2, 0, 3), (0,)], LENGTHS),
        ("SequenceLast", [(2, 0, 3), (0,)], LENGTHS),
        ("SequenceReverse", [(2, 0, 3), (0,)], LENGTHS),
    ],
)
def test_an_empty_result(op, shapes, kwargs):
    check_op(op, *map(np.zeros, shapes), **kwargs)


@pytest.mark.parametrize(
    ("op", "inputs", "kwargs", "message"),
    [
        ("take", [MATRIX, [0, 2]], {"mode": "raise"}, "indices must lie from 0 to 1, got 2"),
        ("take", [MATRIX[:0], [0]], {}, "an axis of size 0"),
        ("pick", [MATRIX, [0, 0, 0]], {}, r"index must have shape \(2,\), got \(3,\)"),
        ("gather_nd", [MATRIX, [[0], [3]]], {}, r"indices\[1\] must lie from -3 to 2, got 3"),
        ("gather_nd", [MATRIX, [[0], [0], [0]]], {}, "must address 1 to 2 axes"),
        ("scatter_nd", [[1], [[4]]], {"shape": (4,)}, "must lie from -4 to 3, got 4"),
        ("SequenceLast", [MATRIX, [1, 0, 2]], LENGTHS, "sequence_length must lie from 1 to 2, got 0"),
        ("SequenceReverse", [MATRIX, [1, 3, 2]], LENGTHS, "sequence_length must lie from 0 to 2, got 3"),
    ],
)
def test_refuses(op, inputs, kwargs, message):
    with pytest.raises(InvalidInput, match=message):
        OPS[op](*inputs, **kwargs)
