from tests.operators.table import Sample, samples

CHANNELS_FIRST = {1: "NCW", 2: "NCHW", 3: "NCDHW"}
CHANNELS_LAST = {1: "NWC", 2: "NHWC", 3: "NDHWC"}


def filter_kwargs(draw, rank):
    """The kwargs that Convolution and Deconvolution share, the input channels, and the kernel's spans."""
    groups = draw.pick(1, 1, 2, 3)
    kwargs = {"kernel": draw.shape(rank, 1, 3 if rank < 3 else 2), "num_filter": groups * draw.size(1, 2)}
    kwargs |= {"num_group": groups} if groups > 1 else {}
    kwargs |= draw.some(
        stride=draw.shape(rank, 1, 3),
        dilate=draw.shape(rank, 1, 2),
        no_bias=draw.pick(True, False),
        layout=draw.pick(None, CHANNELS_FIRST[rank]),
    )
    dilate = kwargs.get("dilate", (1,) * rank)
    spans = [(taps - 1) * step + 1 for taps, step in zip(kwargs["kernel"], dilate, strict=True)]
    return kwargs, groups * draw.size(1, 2), spans


def layer(draw, kwargs, data, weight, no_bias):
    shapes = [data, weight] + ([] if kwargs.get("no_bias", no_bias) else [(kwargs["num_filter"],)])
    dtype = draw.pick("float32", "float32", "float64")
    return Sample([draw.floats(shape, -1, 1, dtype) for shape in shapes], kwargs, is_train=True)


@samples("Convolution", recorded=10)
def convolution(draw, op):
    rank = draw.pick(1, 2, 2, 3)
    kwargs, channels, spans = filter_kwargs(draw, rank)
    kwargs |= draw.some(pad=draw.shape(rank, 0, 2 if rank < 3 else 1))
    pad = kwargs.get("pad", (0,) * rank)
    sizes = [max(1, span - 2 * margin) + draw.size(0, 3) for span, margin in zip(spans, pad, strict=True)]
    weight = (kwargs["num_filter"], channels // kwargs.get("num_group", 1), *kwargs["kernel"])
    return layer(draw, kwargs, (draw.size(1, 2), channels, *sizes), weight, no_bias=False)


@samples("Deconvolution", recorded=8)
def deconvolution(draw, op):
    rank = draw.pick(1, 2, 2, 2, 3)
    kwargs, channels, spans = filter_kwargs(draw, rank)
    sizes, stride = draw.shape(rank, 1, 3), kwargs.get("stride", (1,) * rank)
    whole = [(size - 1) * step + span for size, step, span in zip(sizes, stride, spans, strict=True)]
    kwargs |= draw.some(
        pad=tuple(draw.size(0, min(2, (size - 1) // 2)) for size in whole),
        adj=tuple(draw.size(0, step - 1) for step in stride),
    )
    if draw.rand() < 0.3:  # MXNet can trim an odd amount only where the stride is above 1
        units = [1 if step > 1 else 2 for step in stride]
        kwargs["target_shape"] = tuple(
            size - unit * draw.size(0, (size - 1) // unit) for size, unit in zip(whole, units, strict=True)
        )
    weight = (channels, kwargs["num_filter"] // kwargs.get("num_group", 1), *kwargs["kernel"])
    sample = layer(draw, kwargs, (draw.size(1, 2), channels, *sizes), weight, no_bias=True)
    dilated = any(min(pair) > 1 for pair in zip(stride, kwargs.get("dilate", ()), strict=False))
    # Without oneDNN, MXNet has no third dimension here, and misplaces dilated taps under a stride.
    sample.mxnet = "none" if rank == 3 or dilated else "all"
    return sample


def pooling_kwargs(draw, rank, types):
    """Kwargs, and sizes at which no window is all padding."""
    kernel = draw.shape(rank, 1, 4 if rank < 3 else 2)
    kwargs = {"kernel": kernel} | draw.some(
        pool_type=draw.pick(*types),
        stride=tuple(draw.size(1, taps) for taps in kernel),
        pad=tuple(draw.size(0, taps // 2) for taps in kernel),
        pooling_convention=draw.pick("valid", "full", "full"),
        global_pool=draw.rand() < 0.2,
    )
    if kwargs.get("pooling_convention") == "full" and "pad" in kwargs:
        stride = kwargs.get("stride", (1,) * rank)
        kwargs["pad"] = tuple(map(min, kwargs["pad"], (k - s for k, s in zip(kernel, stride, strict=True))))
    return kwargs, [taps + draw.size(0, 3) for taps in kernel]


@samples("Pooling", recorded=16)
def pooling(draw, op):
    rank = draw.pick(1, 2, 2, 3)
    kwargs, sizes = pooling_kwargs(draw, rank, ["max", "avg", "avg", "avg", "sum", "lp"])
    kwargs |= draw.some(
        count_include_pad=draw.pick(True, False, False, None),
        layout=draw.pick(None, CHANNELS_FIRST[rank], CHANNELS_LAST[rank]),
    )
    if kwargs.get("pool_type") == "lp":
        kwargs["p_value"] = draw.size(1, 3)
    if rank == 1 and draw.rand() < 0.3:
        kwargs |= {"pooling_convention": "same", "pad": (0, 0, 0)}
    batch, channels = draw.shape(2, 1, 2)
    shape = (
        (batch, *sizes, channels)
        if kwargs.get("layout") == CHANNELS_LAST[rank]
        else (batch, channels, *sizes)
    )
    low = 0.2 if kwargs.get("p_value") == 3 else -2  # a cube root is steep where the cubes cancel
    return Sample([draw.floats(shape, low, 2, draw.pick("float32", "float64"))], kwargs, is_train=True)


@samples("Pooling")
def pooling_with_ties(draw, op):
    rank = draw.size(1, 3)
    kwargs, sizes = pooling_kwargs(draw, rank, ["max"])
    data = draw.integers((1, 2, *sizes), -1, 1, draw.pick("float16", "float32"))
    return Sample([data], kwargs, is_train=True, finite_differences=False)


@samples("Pooling_v1", recorded=5)
def pooling_v1(draw, op):
    kwargs, sizes = pooling_kwargs(draw, 2, ["max", "avg", "sum"])
    return Sample([draw.floats((*draw.shape(2, 1, 2), *sizes))], kwargs, is_train=True)


@samples("UpSampling", recorded=5)
def nearest(draw, op):
    scale, (batch, channels, height, width) = draw.size(1, 3), draw.shape(4, 1, 2)
    kwargs = draw.some(multi_input_mode=draw.pick("concat", "sum"))
    shapes = [(batch, channels, height, width)]
    for _ in range(draw.size(0, 2)):
        factor = draw.pick(1, scale)
        own = channels if kwargs.get("multi_input_mode") == "sum" else draw.size(1, 2)
        shapes.append((batch, own, height * factor, width * factor))
    kwargs |= {"scale": scale, "sample_type": "nearest", "num_args": len(shapes)}
    return Sample([draw.floats(shape) for shape in shapes], kwargs, is_train=True)


@samples("UpSampling")
def bilinear(draw, op):
    scale, shape = draw.size(1, 4), draw.shape(4, 1, 2)
    kernel = 2 * scale - scale % 2
    kwargs = {"scale": scale, "sample_type": "bilinear", "num_filter": shape[1], "num_args": draw.size(1, 2)}
    return Sample([draw.floats(shape), draw.floats((shape[1], 1, kernel, kernel))], kwargs, is_train=True)
