"""What MXNet's recordings can't show: views, symbolic shapes, empty tensors and refusals."""

import itertools

import numpy as np
import pytest

from opserve.base.errors import InvalidInput, TooLarge
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.testing import check_op

OPS = registry.builtins
IMAGE = np.arange(24, dtype="float32").reshape(1, 2, 3, 4)


def infer(op, *shapes, **kwargs):
    return Call(OPS[op], kwargs, input_count=len(shapes)).infer(shapes)


def text(shape):
    return ", ".join(map(str, shape))


VIEWS = [
    ("Reshape", 1, {"shape": (0, -3, -1)}),
    ("Flatten", 1, {}),
    ("expand_dims", 1, {"axis": 0}),
    ("squeeze", 1, {}),
    ("reshape_like", 2, {}),
    ("transpose", 1, {}),
    ("SwapAxis", 1, {"dim1": 2}),
    ("reverse", 1, {"axis": -1}),
    ("slice", 1, {"begin": (0, 1), "end": (1, None), "step": (1, -1)}),
    ("slice_axis", 1, {"axis": -1, "begin": 1, "end": None}),
    ("slice_like", 2, {}),
    ("Crop", 1, {"h_w": (2, 2)}),
    ("diag", 1, {}),
    ("SliceChannel", 1, {"num_outputs": 2, "squeeze_axis": True}),
    ("_split_v2", 1, {"indices": (0, 1)}),
    ("broadcast_to", 1, {"shape": (2, 0, 0, 0)}),
    ("broadcast_axis", 1, {"axis": 0, "size": 2}),
    ("broadcast_like", 2, {}),
]


@pytest.mark.parametrize(("op", "count", "kwargs"), VIEWS)
def test_returns_views(op, count, kwargs):
    outputs = Call(OPS[op], kwargs, input_count=count).forward([IMAGE] * count).outputs
    assert all(np.shares_memory(output, IMAGE) for output in outputs)


@pytest.mark.parametrize(
    ("op", "count", "kwargs"),
    [
        *VIEWS,
        ("Concat", 2, {}),
        ("stack", 2, {}),
        ("tile", 1, {"reps": (2, 0)}),
        ("repeat", 1, {"repeats": 2}),
        ("space_to_depth", 1, {"block_size": 2}),
        ("Pad", 1, {"mode": "reflect", "pad_width": (0, 0, 0, 0, 1, 1, 1, 1)}),
    ],
)
def test_takes_an_empty_tensor(op, count, kwargs):
    stretches_batch = op in ("broadcast_to", "broadcast_axis")
    check_op(op, *[np.zeros((1, 0, 2, 2) if stretches_batch else (0, 2, 2, 2))] * count, **kwargs)


@pytest.mark.parametrize(
    ("op", "shape", "kwargs", "output", "constraints"),
    [
        ("Reshape", ("N", 8, "H", "W"), {"shape": (0, -1, 4)}, "N, 2 * H * W, 4", []),
        ("Reshape", ("N", "T", 6), {"shape": (-1, 6)}, "N * T, 6", []),
        ("Reshape", ("N", "C"), {"shape": (0, -4, 2, -1)}, "N, 2, C // 2", ["C % 2 == 0"]),
        ("Reshape", ("N", 6), {"shape": (4, 6)}, "4, 6", ["N == 4"]),
        ("Reshape", (None, 2, 3), {"shape": (0, -1)}, "None, 6", []),
        ("slice_axis", ("T",), {"axis": 0, "begin": 1, "end": -1}, "T - 2", ["T >= 2"]),
        ("slice", ("N", "T"), {"begin": (None, -3), "end": (None, None)}, "N, min(T, 3)", []),
        ("slice", ("T",), {"begin": (None,), "end": (None,), "step": (-2,)}, "(T + 1) // 2", []),
    ],
)
def test_symbolic_shapes_come_out_simple(op, shape, kwargs, output, constraints):
    inferred = infer(op, shape, **kwargs)
    assert (text(inferred.outputs[0]), inferred.constraints) == (output, constraints)


def test_joined_inputs_complete_each_other():
    inferred = infer("Concat", (2, 3, None), None, (None, 1, 5))
    assert inferred.inputs == [(2, 3, 5), (2, None, 5), (2, 1, 5)]
    assert inferred.outputs == [(2, None, 5)]
    assert infer("stack", None, (2, 3)).inputs == [(2, 3), (2, 3)]


def test_slice_agrees_with_python_on_every_small_case():
    bounds, data = [None, *range(-5, 6)], np.arange(4)
    for begin, end, step in itertools.product(bounds, bounds, [None, 1, 3, -1, -2]):
        output = OPS["slice"](data, begin=(begin,), end=(end,), step=(step,))
        assert output.tolist() == data[begin:end:step].tolist()


def test_reshape_infers_a_dimension_where_it_stands():
    assert OPS["Reshape"](IMAGE[0], shape=(-4, 1, 2, -1, 1)).shape == (1, 2, 12, 1)


def test_pad_takes_any_axis():
    assert OPS["Pad"]([1, 2, 3], mode="reflect", pad_width=(2, 1)).tolist() == [3, 2, 1, 2, 3, 2]
    check_op("Pad", IMAGE, mode="edge", pad_width=(1, 2, 0, 1, 0, 0, 3, 0))


def test_split_leaves_out_what_comes_before_the_first_index():
    first, second = OPS["_split_v2"]([1, 2, 3, 4], indices=(1, 3), axis=0)
    assert (first.tolist(), second.tolist()) == ([2, 3], [4])
    check_op("_split_v2", IMAGE, indices=(1, 3), axis=3)


def test_the_number_of_sections_is_bounded():
    with pytest.raises(TooLarge):
        OPS["_split_v2"](IMAGE, indices=(), sections=10**12)


@pytest.mark.parametrize(
    ("op", "shapes", "kwargs", "message"),
    [
        ("Reshape", [(2, 3)], {"shape": (4, -1)}, r"shape \(2, 3\) don't fill shape \(4, \?\)"),
        ("Reshape", [("N", 3)], {"shape": (0, 4)}, r"shape \(N, 3\) don't fill shape \(N, 4\)"),
        ("Reshape", [(2, 3)], {"shape": (0, -3)}, "more dimensions than the 2"),
        ("Reshape", [(2, 3)], {"shape": (0, -4, 3)}, "followed by two positive sizes"),
        ("Reshape", [(2, 3)], {"shape": (-1, -1)}, "only one dimension can be inferred"),
        ("transpose", [(2, 3)], {"axes": (0, 0)}, r"once, got \(0, 0\)"),
        ("Concat", [(2, 3), (3, 3)], {}, r"apart from axis 1, got \(2, 3\) and \(3, 3\)"),
        ("Concat", [(2, 3), (2,)], {}, r"got \(2, 3\) and \(2,\)"),
        ("SliceChannel", [(2, 5)], {"num_outputs": 2}, "multiple of 2, got 5"),
        ("slice_axis", [(4,)], {"axis": 0, "begin": 0, "end": 5}, "no range within axis 0"),
        ("slice_like", [(2, 3), (2, 4)], {}, "must fit into data"),
        ("Crop", [(1, 1, 4, 4)], {"h_w": (3, 3), "offset": (2, 0)}, r"must fit into \(4, 4\)"),
        ("broadcast_to", [(2, 3)], {"shape": (1, 3)}, r"can't be broadcast to \(1, 3\)"),
        ("Pad", [(2,)], {"mode": "reflect", "pad_width": (2, 0)}, "at least 3, got 2"),
    ],
)
def test_refuses(op, shapes, kwargs, message):
    with pytest.raises(InvalidInput, match=message):
        infer(op, *shapes, **kwargs)
