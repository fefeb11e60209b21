from tests.operators.draws import DTYPES, FLOATS, any_axis, small, tensors
from tests.operators.table import Sample, samples


@samples("_zeros", "_ones", "_full")
def filled(draw, op):
    value = {"value": draw.number(0, 9)} if op == "_full" else {}
    return Sample([], {"shape": small(draw)} | value | draw.some(dtype=draw.pick(*DTYPES)))


@samples("zeros_like", "ones_like", "shape_array", "size_array", recorded=2)
def from_a_shape(draw, op):
    return Sample(tensors(draw, small(draw)))


@samples("_arange", recorded=6)
def arange(draw, op):
    start, step = draw.number(1, 5), draw.pick(1, -1) * draw.pick(1, 2, draw.number(0.3, 2))
    kwargs = draw.pick({}, {"step": abs(step)}, {"step": step, "stop": start + step * draw.number(0.1, 6)})
    dtype = draw.pick(*FLOATS, "int32", "int64")
    kwargs |= {"start": start} | draw.some(repeat=draw.size(1, 3), dtype=dtype)
    return Sample([], kwargs, mxnet="none" if dtype == "float16" else "all")  # it drops fractions there


@samples("_contrib_arange_like", recorded=4)
def arange_like(draw, op):
    shape = small(draw)
    kwargs = draw.some(
        start=draw.number(-3, 3), step=draw.number(-2, 2), repeat=draw.size(), axis=any_axis(draw, len(shape))
    )
    return Sample(tensors(draw, shape, dtypes=("float32", "float64", "int32")), kwargs)


@samples("_linspace", recorded=4)
def linspace(draw, op):
    kwargs = {"start": draw.number(-9, 9), "stop": draw.number(-9, 9), "num": draw.size(1, 7)}
    dtype = draw.pick(*FLOATS, "int32")
    return Sample([], kwargs | draw.some(endpoint=draw.pick(True, False), dtype=dtype))


@samples("_eye", recorded=4)
def eye(draw, op):
    kwargs = draw.some(M=draw.size(0, 4), k=draw.size(-3, 3), dtype=draw.pick(*DTYPES))
    return Sample([], {"N": draw.size()} | kwargs)


@samples("zeros_like", "ones_like", recorded=2)
def with_a_stray_dtype(draw, op):
    return Sample(tensors(draw, small(draw)), {"dtype": draw.pick("float32", "int32")})
