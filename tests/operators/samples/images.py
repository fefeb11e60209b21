from tests.operators.table import Sample, samples


@samples("_image_to_tensor", recorded=4)
def to_tensor(draw, op):
    data = draw.floats(draw.shape(draw.size(3, 4), 1, 3), 0, 255, draw.pick("uint8", "float32"))
    return Sample([data], mxnet="forward")  # MXNet passes the gradient on unchanged


@samples("_image_normalize", recorded=4)
def normalize(draw, op):
    channels = draw.pick(1, 3)
    shape = (*draw.shape(draw.size(0, 1), 1, 2), channels, *draw.shape(2, 1, 3))
    kwargs = {
        name: tuple(draw.number(0.2, 2) for _ in range(draw.pick(1, channels))) for name in ("mean", "std")
    }
    return Sample([draw.floats(shape, dtype=draw.pick("float32", "float64"))], kwargs)
