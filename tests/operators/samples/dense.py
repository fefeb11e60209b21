import math

from tests.operators.table import Sample, samples


@samples("FullyConnected", recorded=6)
def fully_connected(draw, op):
    data, units = draw.shape(draw.size(2, 4)), draw.size()
    kwargs = {"num_hidden": units} | draw.some(no_bias=draw.pick(True, False), flatten=draw.pick(True, False))
    features = math.prod(data[1:]) if kwargs.get("flatten", True) else data[-1]
    shapes = [data, (units, features)] + ([] if kwargs.get("no_bias") else [(units,)])
    dtype = draw.pick("float32", "float32", "float64")
    return Sample([draw.floats(shape, dtype=dtype) for shape in shapes], kwargs, is_train=True)
