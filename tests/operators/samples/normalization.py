from tests.operators.table import Sample, samples


def flag(draw):
    return draw.pick(True, False)


def affine(draw, shape, size, kwargs, dtype):
    inputs = [draw.floats(each, dtype=dtype) for each in (shape, size, size)]
    # No gradient flows through the statistics.
    return Sample(inputs, kwargs, is_train=True, finite_differences=not kwargs.get("output_mean_var"))


def batch_sample(draw, shape, axis, kwargs, dtype):
    kwargs |= draw.some(
        eps=draw.pick(1e-5, 0.01),
        momentum=draw.number(0.1, 0.99),
        fix_gamma=draw.pick(True, False, False),
        use_global_stats=draw.rand() < 0.3,
        output_mean_var=draw.rand() < 0.3,
    )
    wide = "float32" if dtype == "float16" else dtype
    sample = affine(draw, shape, shape[axis], kwargs, wide)
    sample.inputs[0] = sample.inputs[0].astype(dtype)
    sample.inputs += [draw.floats(shape[axis], dtype=wide), draw.floats(shape[axis], 0.5, 2, wide)]
    sample.is_train = draw.pick(True, True, False)
    return sample


@samples("BatchNorm", recorded=12)
def batch_norm(draw, op):
    shape = draw.shape(draw.size(2, 4), 3, 4) if flag(draw) else (5, *draw.shape(draw.size(1, 4), 2, 2))
    kwargs = draw.some(axis=draw.size(-len(shape), len(shape) - 1)) if len(shape) > 2 else {}
    dtype = draw.pick("float32", "float32", "float64", "float16")
    return batch_sample(draw, shape, kwargs.get("axis", 1), kwargs, dtype)


@samples("_contrib_SyncBatchNorm", recorded=4)
def sync_batch_norm(draw, op):
    shape = (4, *draw.shape(draw.pick(1, 3), 1, 3))
    sample = batch_sample(draw, shape, 1, {"key": f"layer{draw.size(0, 10**9)}", "ndev": 1}, "float32")
    if sample.kwargs.get("output_mean_var") and (
        sample.kwargs.get("use_global_stats") or not sample.is_train
    ):
        sample.mxnet = "none"  # it leaves the statistics unwritten
    return sample


def layer_kwargs(draw):
    return draw.some(eps=draw.pick(1e-4, 0.1), output_mean_var=flag(draw))


@samples("LayerNorm", recorded=5)
def layer_norm(draw, op):
    shape = draw.shape(draw.size(1, 3), 3, 4)
    kwargs = layer_kwargs(draw) | draw.some(axis=draw.size(-len(shape), len(shape) - 1))
    return affine(draw, shape, shape[kwargs.get("axis", -1)], kwargs, draw.pick("float32", "float64"))


@samples("GroupNorm", recorded=4)
def group_norm(draw, op):
    kwargs = layer_kwargs(draw) | draw.some(num_groups=draw.size(1, 3))
    groups = kwargs.get("num_groups", 1)
    shape = (draw.size(1, 2), groups * draw.size(1, 2), 3, *draw.shape(draw.size(0, 2), 1, 2))
    return affine(draw, shape, groups, kwargs, draw.pick("float32", "float64"))


@samples("InstanceNorm")
def instance_norm(draw, op):
    shape = (*draw.shape(2, 1, 3), 3, *draw.shape(draw.size(0, 2), 1, 2))
    return affine(draw, shape, shape[1], draw.some(eps=draw.pick(1e-4, 0.1)), "float32")


@samples("L2Normalization", recorded=5)
def l2_normalization(draw, op):
    kwargs = draw.some(mode=draw.pick("instance", "channel", "spatial"), eps=draw.number(0.01, 1))
    shape = draw.shape(draw.size(2 if kwargs.get("mode", "instance") == "instance" else 3, 4), 2, 3)
    return Sample([draw.floats(shape, dtype=draw.pick("float32", "float64"))], kwargs, is_train=True)


@samples("LRN")
def lrn(draw, op):
    kwargs = draw.some(alpha=draw.number(0.1, 2), beta=draw.number(0.2, 1.5), knorm=draw.number(0.5, 3))
    nsize = draw.pick(1, 3, 5, 7)
    shape = (draw.size(1, 2), nsize + draw.size(0, 2), *draw.shape(2, 1, 2))
    return Sample([draw.floats(shape)], kwargs | {"nsize": nsize}, is_train=True)
