import numpy as np

from tests.operators.table import Sample, samples

FORMATS = ("corner", "center")


def boxes(draw, shape, format="corner", dtype="float32"):
    start, size = draw.uniform(0, 0.5, (*shape, 2)), draw.uniform(0.1, 0.5, (*shape, 2))
    halves = [start, start + size] if format == "corner" else [start + size / 2, size]
    return np.concatenate(halves, axis=-1).astype(dtype)


def variances(draw):
    return tuple(draw.number(0.1, 0.4) for _ in range(4))


def without_gradient(inputs, kwargs):
    return Sample(inputs, kwargs, is_train=True, finite_differences=False)


def nms_sample(draw, shape):
    columns = draw.pick((2, 1, 0), (0, 4, 5), (1, 0, 6))
    coord_start, score_index, id_index = columns
    kwargs = {"coord_start": coord_start, "score_index": score_index} | draw.some(
        overlap_thresh=draw.number(0.1, 0.6),
        valid_thresh=draw.number(0, 0.5),
        topk=draw.pick(-1, 0, 400, *[draw.size(1, shape[-1])] * 3),
        id_index=id_index,
        background_id=draw.size(-1, 1),
        force_suppress=draw.pick(True, False, False),
        in_format=draw.pick(*FORMATS),
        out_format=draw.pick(*FORMATS),
    )
    data = draw.floats((*shape, max(columns[2] + 1, 6)), -0.2, 1, draw.pick("float32", "float64"))
    data[..., coord_start : coord_start + 4] = boxes(draw, shape, kwargs.get("in_format", "corner"))
    data[..., id_index] = draw.integers(shape, -1, 2)
    return data, kwargs


@samples("_contrib_box_nms", recorded=8)
def box_nms(draw, op):
    data, kwargs = nms_sample(draw, (*draw.shape(draw.size(0, 2), 1, 2), draw.size(1, 12)))
    converts = kwargs.get("in_format", "corner") != kwargs.get("out_format", "corner")
    # MXNet's gradient ignores a conversion. Ids are whole numbers, so they have no finite differences.
    mxnet = "forward" if converts else "all"
    return Sample([data], kwargs, is_train=True, finite_differences="id_index" not in kwargs, mxnet=mxnet)


@samples("_contrib_box_nms", recorded=1)
def box_nms_of_many_with_ties(draw, op):
    data, kwargs = nms_sample(draw, (draw.size(300, 600),))
    data[:, kwargs["score_index"]] = draw.integers(len(data), 0, 64) / 64
    kwargs["topk"] = draw.pick(-1, 200)
    return Sample([data], kwargs, finite_differences=False, mxnet="forward")


@samples("_contrib_box_iou")
def box_iou(draw, op):
    kwargs, dtype = draw.some(format=draw.pick(*FORMATS)), draw.pick("float16", "float32", "float64")
    inputs = [boxes(draw, draw.shape(draw.size(1, 2)), dtype=dtype, **kwargs) for _ in range(2)]
    return without_gradient(inputs, kwargs)


@samples("_contrib_box_decode", recorded=4)
def box_decode(draw, op):
    (batch, count), dtype = draw.shape(2), draw.pick("float32", "float64")
    kwargs = draw.some(**{f"std{index}": std for index, std in enumerate(variances(draw))})
    kwargs |= draw.some(clip=draw.number(-0.2, 0.6), format=draw.pick(*FORMATS))
    anchors = boxes(draw, (1, count), kwargs.get("format", "center"), dtype)
    return without_gradient([draw.floats((batch, count, 4), dtype=dtype), anchors], kwargs)


@samples("_contrib_MultiBoxPrior", recorded=4)
def multibox_prior(draw, op):
    kwargs = draw.some(
        sizes=[draw.number(0.1, 0.9) for _ in range(draw.size(1, 3))],
        ratios=[draw.number(0.3, 3) for _ in range(draw.size(1, 3))],
        clip=draw.pick(True, False),
        steps=draw.pick((-1, -1), (draw.number(0.1, 0.4), draw.number(0.1, 0.4))),
        offsets=(draw.number(0, 1), draw.number(0, 1)),
    )
    return without_gradient([draw.floats(draw.shape(4))], kwargs)


@samples("_contrib_MultiBoxDetection", recorded=6)
def multibox_detection(draw, op):
    batch, classes, count = draw.size(1, 2), draw.size(2, 4), draw.size(1, 12)
    kwargs = draw.some(
        clip=draw.pick(True, False),
        threshold=draw.number(0, 0.8),
        background_id=draw.size(0, 1),
        nms_threshold=draw.pick(-1, 1.5, *[draw.number(0.1, 0.6)] * 6),
        force_suppress=draw.pick(True, False),
        variances=variances(draw),
        nms_topk=draw.size(-1, 8),
    )
    inputs = [draw.floats((batch, classes, count), 0, 1), draw.floats((batch, 4 * count))]
    return without_gradient([*inputs, boxes(draw, (1, count))], kwargs)


@samples("_contrib_MultiBoxTarget", recorded=6)
def multibox_target(draw, op):
    batch, objects, classes, count = draw.size(1, 2), draw.size(1, 3), draw.size(2, 3), draw.size(1, 14)
    label = np.concatenate(
        [draw.integers((batch, objects, 1), 0, classes - 2), boxes(draw, (batch, objects))], 2
    )
    for rows in label:
        rows[draw.size(0, objects + 1) :] = -1
    kwargs = draw.some(overlap_threshold=draw.number(0, 0.5), ignore_label=-2, variances=variances(draw))
    if draw.pick(True, False):
        # MXNet fails on too few negatives, so every unmatched anchor must qualify.
        least = max(kwargs.get("overlap_threshold", 0.5), 0) or 1
        kwargs |= {"negative_mining_ratio": draw.pick(0.5, 1, 3), "negative_mining_thresh": least}
    return without_gradient([boxes(draw, (1, count)), label, draw.floats((batch, classes, count))], kwargs)


@samples("_contrib_Proposal", "_contrib_MultiProposal", recorded=4)
def proposal(draw, op):
    # Dropped boxes all score -1, and MXNet's sort keeps the order of ties only among 16 boxes or fewer.
    drops = draw.pick(True, False)
    batch, stride = 1 if op == "_contrib_Proposal" else draw.size(1, 2), draw.pick(7, 8, 16)
    scales, ratios = ([draw.pick(0.5, 1, 1.7, 2) for _ in range(draw.size(1, 2))] for _ in range(2))
    size, anchors = draw.shape(2, 1, 2 if drops else 5), len(scales) * len(ratios)
    kwargs = {"scales": scales, "ratios": ratios, "feature_stride": stride}
    kwargs |= {"rpn_post_nms_top_n": draw.size(1, 12), "rpn_min_size": draw.size(1, 8) if drops else -100}
    kwargs |= draw.some(
        rpn_pre_nms_top_n=draw.size(-1, 20),
        threshold=draw.number(0.1, 0.8),
        output_score=draw.pick(True, True, False),
        iou_loss=draw.pick(True, False),
    )
    extents = (size + draw.uniform(-0.5 if drops else 0.1, 0.9, (batch, 2))) * stride
    im_info = np.hstack([extents, draw.uniform(0.5, 2, (batch, 1))]).astype("float32")
    scores = draw.floats((batch, 2 * anchors, *size), 0, 1)
    return without_gradient([scores, draw.floats((batch, 4 * anchors, *size), -0.5, 0.5), im_info], kwargs)
