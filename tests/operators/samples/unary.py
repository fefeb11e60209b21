from tests.operators.table import Sample, samples


@samples("exp", "sigmoid", "relu", "floor", recorded=2)
def anywhere(draw, op):
    return Sample([draw.floats(draw.shape())], is_train=True)
