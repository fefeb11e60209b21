"""Where the detection operators differ from MXNet, suppression at scale, and bad calls."""

import numpy as np
import pytest

from opserve.base.errors import OpserveError
from opserve.dialects.mxnet.operators.detection.boxes import box_iou
from opserve.dialects.mxnet.operators.detection.multibox import multibox_prior, multibox_target
from opserve.dialects.mxnet.operators.detection.suppression import box_nms
from tests.operators.samples.detection import boxes
from tests.operators.table import Draw


@pytest.mark.parametrize("force_suppress", [False, True])
def test_suppression_of_many_boxes_is_the_greedy_one(force_suppress):
    draw, count = Draw(0), 100_000
    rows = np.hstack([draw.integers((count, 1), 0, 3), draw.floats((count, 1), 0, 1), boxes(draw, (count,))])
    best = rows[np.argsort(-rows[:, 1], kind="stable")[:400]]
    beats = (box_iou(best[:, 2:], best[:, 2:]) > 0.5) & (force_suppress | (best[:, :1] == best[:, 0]))
    kept = []
    for index in range(len(best)):
        if not beats[kept, index].any():
            kept.append(index)
    output = box_nms(rows, topk=400, id_index=0, force_suppress=force_suppress)
    np.testing.assert_array_equal(output[: len(kept)], best[kept])
    assert (output[len(kept) :] == -1).all()


def test_a_suppressed_box_suppresses_no_other():
    # Each is too close to the next only.
    chain = np.float32([[0, 300 - x, x, 0, x + 4, 1] for x in range(300)])
    np.testing.assert_array_equal(box_nms(chain)[:150], chain[::2])


def test_a_box_with_a_negative_coordinate_is_converted_too():
    assert box_nms([[0, 1, -1, 0, 3, 2]], out_format="center").tolist() == [[0, 1, 1, 1, 4, 2]]


@pytest.mark.parametrize(("least", "classes"), [(0, [3, -1, 0, -1]), (2, [3, 0, 0, -1]), (9, [3, 0, 0, 0])])
def test_mining_takes_the_least_number_of_negatives_or_all_there_are(least, classes):
    anchors, label = [[[x, 0, x + 1, 1] for x in range(4)]], [[[2, 0, 0, 1, 1]]]
    predictions = [[[0, 0, 0, 0], [0, 2, 3, 1]]]
    kwargs = {"negative_mining_ratio": 1, "minimum_negative_samples": least}
    assert multibox_target(anchors, label, predictions, **kwargs)[2].tolist() == [classes]


@pytest.mark.parametrize(
    ("operator", "shape", "kwargs", "message"),
    [
        (box_nms, (3, 5), {}, "must have a column 5, got 5 columns"),
        (box_nms, (3, 6), {"id_index": 1}, "need a column each"),
        (multibox_prior, (1, 1, 2, 2), {"sizes": ()}, "at least one size and one ratio"),
        (multibox_prior, (1, 1, 2, 2), {"steps": (0.1, -1)}, "both given or both left"),
    ],
)
def test_bad_calls(operator, shape, kwargs, message):
    with pytest.raises(OpserveError, match=message):
        operator(np.ones(shape), **kwargs)
