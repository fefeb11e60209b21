"""Tensors of any dtype, shapes and axes, for the samples of operators that only move elements."""

FLOATS = ("float32", "float32", "float64", "float16")
DTYPES = (*FLOATS, "int32", "int64", "uint8", "int8")


def tensors(draw, *shapes, dtypes=DTYPES):
    dtype = draw.pick(*dtypes)
    low, high = (-2, 2) if dtype in FLOATS else (0, 100)
    return [draw.floats(shape, low, high, dtype) for shape in shapes]


def small(draw, rank=None):
    return draw.shape(rank, high=3)


def either_way(draw, axis, rank):
    """The axis counted from the front or from the back."""
    return int(axis) - draw.pick(0, rank)


def any_axis(draw, rank):
    return draw.size(-rank, rank - 1)


def some_axes(draw, rank):
    return tuple(map(int, draw.permutation(rank)[: draw.size(1, rank)]))


def resized(shape, axis, size):
    dims = list(shape)
    dims[axis] = size
    return tuple(dims)
