from tests.operators.table import Sample, samples


@samples("_random_uniform", "_random_normal", "_random_uniform_like", "_random_normal_like")
def drawn(draw, op):
    shape, dtype = draw.shape(high=3), draw.pick("float16", "float32", "float64")
    if "uniform" in op:
        kwargs = draw.some(low=draw.number(-3, 0), high=draw.number(1, 3))
    else:
        kwargs = draw.some(loc=draw.number(-3, 3), scale=draw.number(0.1, 3))
    # MXNet draws other numbers.
    if op.endswith("_like"):
        return Sample([draw.floats(shape, dtype=dtype)], kwargs, mxnet="none")
    return Sample([], kwargs | {"shape": shape} | draw.some(dtype=draw.pick(dtype, None)), mxnet="none")
