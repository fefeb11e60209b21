from tests.operators.table import Sample, samples


@samples("_formula")
def formula(draw, op):
    shape = draw.shape(high=3)
    text = draw.pick("arg0 * sigmoid(arg1)", "tanh(arg0 + arg1) * arg0", "exp(arg0) - arg1 * arg1")
    inputs = [draw.floats(shape), draw.floats(shape[draw.size(0, len(shape) - 1) :])]
    return Sample(inputs, {"formula": text, "num_args": 2}, mxnet="none")  # not one of MXNet's
