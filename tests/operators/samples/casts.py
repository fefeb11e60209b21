from tests.operators.table import Sample, samples

FLOATS = "float16", "float32", "float64"
INTEGERS = "int8", "uint8", "int32", "int64"


@samples("Cast", "amp_cast", recorded=6)
def cast(draw, op):
    data = draw.floats(draw.shape(high=3), 0, 9, draw.pick(*FLOATS, *FLOATS, *INTEGERS))
    dtype = draw.pick(*FLOATS, *INTEGERS, "bool") if op == "Cast" else draw.pick(*FLOATS)
    # The gradient passes straight through the rounding to an integer.
    return Sample([data], {"dtype": dtype}, is_train=True, finite_differences=dtype in FLOATS)


@samples("amp_multicast", recorded=5)
def amp_multicast(draw, op):
    # MXNet treats float16 beside float64 differently.
    choices = "float32", "int32", draw.pick("float16", "float16", "float64")
    dtypes = [draw.pick(*choices) for _ in range(draw.size())]
    kwargs = {"num_outputs": len(dtypes)} | draw.some(cast_narrow=draw.pick(True, False))
    return Sample([draw.floats(draw.shape(2), dtype=dtype) for dtype in dtypes], kwargs, is_train=True)
