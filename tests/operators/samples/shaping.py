import math

from tests.operators.draws import FLOATS, any_axis, either_way, resized, small, some_axes, tensors
from tests.operators.table import Sample, samples


@samples("Reshape", recorded=12)
def reshape_codes(draw, op):
    shape, codes = [], []
    for _ in range(draw.size(1, 3)):
        a, b = small(draw, 2)
        split = draw.pick((a, b), (-1, b), (a, -1))
        dims, code = draw.pick(([a], [0]), ([a], [a]), ([a, b], [-3]), ([a * b], [-4, *split]))
        if len(code) == 1 and len(dims) == 1 and [-1] not in codes and draw.rand() < 0.5:
            code = [-1]
        shape += dims
        codes.append(code)
    if draw.rand() < 0.3:
        shape += small(draw, draw.size(0, 2))
        codes.append([-2])
    order = draw.pick(1, 1, -1)
    flat = tuple(code for group in codes for code in group)
    # MXNet misplaces a -1 that comes after a -4.
    misplaced = [-1] in codes and any(group[0] == -4 for group in codes[: codes.index([-1])])
    kwargs = {"shape": flat[::order], "reverse": order < 0}
    return Sample(tensors(draw, shape[::order]), kwargs, mxnet="none" if misplaced else "all")


@samples("Reshape")
def reshape_sizes(draw, op):
    shape = small(draw)
    target = tuple(map(int, draw.permutation([*shape, 1])))
    if draw.pick(True, False):
        target = resized(target, any_axis(draw, len(target)), -1)
    return Sample(tensors(draw, shape), {"shape": target} | draw.some(target_shape=(0, 0)))


@samples("Reshape")
def reshape_in_old_files(draw, op):
    a, b, c = shape = small(draw, 3)
    target, keep_highest = draw.pick(((c, a * b), False), ((0, b), False), ((9, c, b), True), ((0, 0), True))
    return Sample(tensors(draw, shape), {"target_shape": target, "keep_highest": keep_highest})


@samples("Flatten")
def flatten(draw, op):
    return Sample(tensors(draw, small(draw)))


@samples("expand_dims")
def expand_dims(draw, op):
    shape = small(draw)
    return Sample(tensors(draw, shape), {"axis": any_axis(draw, len(shape) + 1)})


@samples("squeeze")
def squeeze(draw, op):
    shape = small(draw)
    axes = some_axes(draw, len(shape))
    shape = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return Sample(tensors(draw, shape), draw.some(axis=tuple(either_way(draw, a, len(shape)) for a in axes)))


@samples("reshape_like")
def reshape_like(draw, op):
    middle = small(draw, draw.size(1, 2))
    kwargs, shapes = {}, []
    for side, dims in ("lhs", middle), ("rhs", draw.pick(middle[::-1], (math.prod(middle),))):
        before, after = small(draw, draw.size(0, 1)), small(draw, draw.size(0, 1))
        shapes.append(shape := (*before, *dims, *after))
        if before:
            kwargs[f"{side}_begin"] = either_way(draw, 1, len(shape))
        if after:
            kwargs[f"{side}_end"] = either_way(draw, len(shape) - 1, len(shape))
    return Sample(tensors(draw, shapes[0]) + tensors(draw, shapes[1], dtypes=FLOATS), kwargs)


@samples("transpose")
def transpose(draw, op):
    shape = small(draw, draw.size(1, 5))
    return Sample(tensors(draw, shape), draw.some(axes=tuple(map(int, draw.permutation(len(shape))))))


@samples("SwapAxis")
def swap_axes(draw, op):
    shape = small(draw)
    kwargs = draw.some(dim1=any_axis(draw, len(shape)), dim2=any_axis(draw, len(shape)))
    return Sample(tensors(draw, shape), kwargs)


@samples("reverse")
def reverse(draw, op):
    shape = small(draw)
    return Sample(tensors(draw, shape), {"axis": some_axes(draw, len(shape))})


@samples("depth_to_space", "space_to_depth", recorded=2)
def blocks(draw, op):
    (n, c, h, w), block = draw.shape(4, high=2), draw.size(1, 3)
    shape = (n, c * block**2, h, w) if op == "depth_to_space" else (n, c, h * block, w * block)
    return Sample(tensors(draw, shape), {"block_size": block})


@samples("slice_axis")
def slice_axis(draw, op):
    shape = draw.shape(draw.size(1, 3))
    size = shape[axis := any_axis(draw, len(shape))]
    begin = draw.size(0, size - 1)
    end = draw.size(begin + 1, size)
    end = draw.pick(end, end - size or None)
    return Sample(tensors(draw, shape), {"axis": axis, "begin": either_way(draw, begin, size), "end": end})


@samples("slice", recorded=8)
def strided_slice(draw, op):
    def bounds(size, steps):
        while True:  # MXNet takes an empty result for an unknown shape
            begin, end = draw.pick(None, any_axis(draw, size)), draw.pick(None, any_axis(draw, size + 2))
            if range(size)[begin : end : (step := draw.pick(*steps))]:
                return begin, end, step

    shape, steps = draw.shape(draw.size(1, 3), high=5), draw.pick([None], [None, 1, 2, 3, -1, -2])
    begin, end, step = zip(*(bounds(size, steps) for size in shape[: draw.size()]), strict=True)
    return Sample(tensors(draw, shape), {"begin": begin, "end": end} | ({"step": step} if any(step) else {}))


@samples("slice_like")
def slice_like(draw, op):
    shape = small(draw)
    axes = tuple(either_way(draw, axis, len(shape)) for axis in some_axes(draw, len(shape)))
    return Sample(tensors(draw, shape, [draw.size(1, size) for size in shape]), draw.some(axes=axes))


@samples("Crop", recorded=4)
def crop(draw, op):
    size, offset = small(draw, 2), draw.shape(2, 0, 2)
    shape = (*draw.shape(2, high=2), *(a + b + draw.size(0, 1) for a, b in zip(size, offset, strict=True)))
    shapes, kwargs = draw.pick(([shape], {"h_w": size}), ([shape, (1, 2, *size)], {}))
    kwargs |= draw.some(offset=offset, center_crop=draw.pick(True, False))
    return Sample(tensors(draw, *shapes, dtypes=["float32"]), kwargs | {"num_args": len(shapes)})


@samples("diag", recorded=6)
def diag(draw, op):
    shape = draw.shape(low=2, high=3)
    kwargs = draw.some(k=draw.size(-1, 1))
    if len(shape) > 1 and draw.pick(True, True, False):
        first, second = (either_way(draw, axis, len(shape)) for axis in draw.permutation(len(shape))[:2])
        kwargs |= {"axis1": first, "axis2": second}
    return Sample(tensors(draw, shape), kwargs)


@samples("Concat", "_rnn_param_concat")
def concat(draw, op):
    shape = small(draw, draw.size(1, 3))
    dim = any_axis(draw, len(shape))
    shapes = [resized(shape, dim, draw.size(1, 3)) for _ in range(draw.size(1, 3))]
    return Sample(tensors(draw, *shapes), {"num_args": len(shapes)} | ({} if dim == 1 else {"dim": dim}))


@samples("stack")
def stack(draw, op):
    shape, count = small(draw, draw.size(1, 3)), draw.size(1, 3)
    kwargs = {"num_args": count} | draw.some(axis=any_axis(draw, len(shape) + 1))
    return Sample(tensors(draw, *[shape] * count), kwargs)


@samples("SliceChannel", "_split_v2", recorded=5)
def split(draw, op):
    shape, squeeze_axis = small(draw, draw.size(2, 3)), draw.pick(True, False, False)
    axis, count = any_axis(draw, len(shape)), draw.size(1, 3)
    sizes = [1 if squeeze_axis else draw.size(1, 2) for _ in range(count)]
    if op == "SliceChannel":
        sizes, kwargs = sizes[:1] * count, {"num_outputs": count}
    else:
        starts = tuple(sum(sizes[:index]) for index in range(count))
        kwargs = draw.pick({"indices": starts}, {"indices": (), "sections": count})
    kwargs |= {"squeeze_axis": squeeze_axis} | ({} if axis == 1 else {"axis": axis})
    return Sample(tensors(draw, resized(shape, axis, sum(sizes))), kwargs)


@samples("broadcast_to", "broadcast_axis", "broadcast_like")
def broadcasts(draw, op):
    target = small(draw)
    axes = some_axes(draw, len(target))
    shape = [1 if axis in axes else size for axis, size in enumerate(target)]
    sizes = tuple(target[axis] for axis in axes)
    if op == "broadcast_to":
        wanted = tuple(size if axis in axes else draw.pick(size, 0) for axis, size in enumerate(target))
        return Sample(tensors(draw, shape), {"shape": wanted})
    if op == "broadcast_axis":
        return Sample(tensors(draw, shape), {"axis": axes, "size": sizes})
    if draw.pick(True, False):
        return Sample(tensors(draw, shape, target))
    kwargs = {
        "lhs_axes": tuple(either_way(draw, axis, len(shape)) for axis in axes),
        "rhs_axes": tuple(either_way(draw, axis, len(axes)) for axis in range(len(axes))),
    }
    return Sample(tensors(draw, shape, sizes), kwargs)


@samples("tile")
def tile(draw, op):
    return Sample(tensors(draw, small(draw, draw.size(1, 3))), {"reps": draw.shape(draw.size(1, 3), high=2)})


@samples("repeat")
def repeat(draw, op):
    shape = small(draw, draw.size(1, 3))
    kwargs = {"repeats": draw.size(1, 3)} | draw.some(axis=any_axis(draw, len(shape)))
    return Sample(tensors(draw, shape), kwargs)


@samples("Pad", recorded=6)
def pad(draw, op):
    mode, space = draw.pick("constant", "edge", "reflect"), small(draw, draw.size(2, 3))
    widths = [draw.size(0, size - 1 if mode == "reflect" else 2) for size in space for _ in range(2)]
    kwargs = {"mode": mode, "pad_width": (0, 0, 0, 0, *widths)} | draw.some(constant_value=draw.number(-2, 2))
    return Sample(tensors(draw, (*draw.shape(2, high=2), *space), dtypes=FLOATS), kwargs)
