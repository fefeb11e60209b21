import math

from tests.operators.table import Sample, samples

INDEX_TYPES = "float32", "float64", "float16", "int32", "int64", "uint8"


def ranked(draw, kwargs_for, rank=None, has_backward=lambda kwargs: True):
    """A sample with many ties, or with none."""
    shape = draw.shape(rank or draw.size(1, 3), high=5)
    axis = draw.some(axis=draw.pick(None, *range(-len(shape), len(shape))))
    tied = draw.pick(True, False) and axis != {"axis": None}  # MXNet shuffles ties along a long axis
    data = draw.integers(shape, -2, 2) if tied else draw.permutation(math.prod(shape)).reshape(shape) - 9
    data = data.astype(draw.pick("float32", "float32", "float64", "int32"))
    kwargs = kwargs_for(data, axis)
    mxnet = "all" if has_backward(kwargs) else "forward"
    return Sample([data], kwargs, is_train=True, finite_differences=not tied, mxnet=mxnet)


@samples("argmax", "argmin", recorded=4)
def extreme(draw, op):
    return ranked(draw, lambda data, axis: axis | draw.some(keepdims=draw.pick(True, False)))


@samples("argmax_channel")
def channel(draw, op):
    # MXNet has no backward for it.
    return ranked(draw, lambda data, axis: {}, draw.size(2, 3), has_backward=lambda kwargs: False)


@samples("sort", "argsort", recorded=5)
def sort(draw, op):
    dtype = draw.some(dtype=draw.pick(*INDEX_TYPES)) if op == "argsort" else {}
    kwargs = dtype | draw.some(is_ascend=draw.pick(True, False))
    # MXNet's backward of sort fails unless the axis is given.
    return ranked(draw, lambda data, axis: axis | kwargs, has_backward=lambda kwargs: "axis" in kwargs)


@samples("topk", recorded=12)
def topk(draw, op):
    def kwargs(data, axis):
        along = axis.get("axis", -1)
        return axis | draw.some(
            k=draw.size(0, data.size if along is None else data.shape[along]),
            ret_typ=draw.pick("indices", "value", "value", "both", "both", "mask"),
            is_ascend=draw.pick(True, False),
            dtype=draw.pick(*INDEX_TYPES),
        )

    return ranked(draw, kwargs)
