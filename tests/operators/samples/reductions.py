import numpy as np

from tests.operators.table import Sample, samples

FLOATS = "float32", "float32", "float64"


def some_axes(draw, rank):
    axes = draw.permutation(rank)[: draw.size(1, rank)].tolist()
    return tuple(axis - draw.pick(0, rank) for axis in axes)


def any_axes(draw, rank):
    axes = some_axes(draw, rank)
    return draw.pick(axes, axes, axes, axes[0], axes[0], (), None)


@samples("sum", "mean", "max", "min", "prod", "nansum", "nanprod", recorded=5)
def reduction(draw, op):
    shape = draw.shape(high=3)
    dtype = draw.pick(*FLOATS, "int32", "int64", *(["float16"] if op in ("sum", "mean") else []))
    data = draw.floats(shape, *((0.5, 1.5) if "prod" in op else (-4, 4)), dtype)
    if "nan" in op and data.dtype.kind == "f":
        data[draw.rand(*shape) < 0.3] = np.nan
    flags = {"keepdims": draw.pick(True, False), "exclude": draw.pick(True, False)}
    return Sample([data], draw.some(axis=any_axes(draw, len(shape)), **flags), is_train=True)


@samples("norm", recorded=6)
def norm(draw, op):
    data = draw.floats(draw.shape(high=3), dtype=draw.pick(*FLOATS, "float16"))
    kwargs = draw.some(ord=draw.pick(1, 2), axis=any_axes(draw, data.ndim), keepdims=draw.pick(True, False))
    # MXNet fails on any other out_dtype.
    return Sample([data], kwargs | draw.some(out_dtype=draw.pick(None, data.dtype.name)), is_train=True)


@samples("moments", recorded=4)
def moments(draw, op):
    data = draw.floats(draw.shape(high=3), dtype=draw.pick(*FLOATS))
    kwargs = {"axes": some_axes(draw, data.ndim)} | draw.some(keepdims=draw.pick(True, False))
    return Sample([data], kwargs, is_train=True)


@samples("cumsum", recorded=5)
def cumsum(draw, op):
    data = draw.floats(draw.shape(high=3), -4, 4, draw.pick(*FLOATS, "int32", "int8"))
    dtypes = [None, *FLOATS] + ([] if data.dtype.kind == "f" else ["int32", "int64"])
    kwargs = draw.some(axis=draw.pick(None, *range(-1, data.ndim)), dtype=draw.pick(*dtypes))
    # MXNet fails on a negative axis.
    return Sample([data], kwargs, is_train=True, mxnet="none" if (kwargs.get("axis") or 0) < 0 else "all")
