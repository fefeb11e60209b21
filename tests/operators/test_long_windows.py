"""A call's work follows the sizes of its tensors, however large a kwarg is."""

import time

import numpy as np
import pytest

import opserve
from opserve.base.limits import limits
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.primitives.layers import pooling
from opserve.testing import check_op
from tests.operators import table

HUGE = 10**9
IMAGE = np.float32([[[[1, 5, 2], [4, 3, 6]]]])


def both_ways(op, *inputs, **kwargs):
    """The output and the first gradient. A walk over a huge kwarg would take many minutes."""
    call, began = Call(registry.builtins[op], kwargs), time.process_time()
    (output,) = call.forward(inputs).outputs
    grad = call.backward([np.ones_like(output)], inputs, [output])[0]
    assert time.process_time() - began < 10
    return output, grad


@pytest.mark.parametrize("op", ["Pooling", "Pooling_v1"])
def test_a_huge_padding(op):
    window = {"kernel": (2 * HUGE,) * 2, "stride": (HUGE,) * 2, "pad": (2 * HUGE - 1,) * 2}
    output, grad = both_ways(op, IMAGE, pool_type="max", **window)
    assert output.tolist() == [[[[1, 5, 5], [4, 6, 6], [4, 6, 6]]]]
    assert grad.tolist() == [[[[1, 2, 0], [2, 0, 4]]]]
    output, grad = both_ways(op, IMAGE, pool_type="sum", **window)
    assert output[0, 0, 1, 1] == IMAGE.sum() and (grad == 4).all()


def test_a_long_window_on_a_long_image():
    size, half = 400_000, 200_000
    data = np.arange(size, dtype="float64").reshape(1, 1, size)
    output, grad = both_ways("Pooling", data, kernel=(half,), pool_type="max")
    assert np.array_equal(output, data[..., half - 1 :]) and np.array_equal(grad, data >= half - 1)
    output, _ = both_ways("LRN", np.ones((1, size)), nsize=HUGE + 1, alpha=HUGE + 1, beta=1, knorm=0)
    np.testing.assert_allclose(output, 1 / size)


@pytest.mark.parametrize("op", ["Pooling", "Pooling_v1", "LRN"])
def test_intervals_agree_with_taps(op, monkeypatch):
    rows = [row for row in table.load_rows() if row.op == op]
    assert rows
    for sample in (row.draw(seed) for row in rows for seed in range(40)):
        data = np.round(sample.inputs[0]).astype("float64")  # with ties
        if sample.kwargs.get("pool_type", "max") == "max":
            data.flat[::7], data.flat[::23] = -np.inf, np.nan
        monkeypatch.setattr(pooling, "_MOST_TAPS", 1000)
        expected = both_ways(op, data, **sample.kwargs)
        monkeypatch.setattr(pooling, "_MOST_TAPS", 0)
        for ours, theirs in zip(both_ways(op, data, **sample.kwargs), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-12, err_msg=str(sample.kwargs))


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_long_windows_keep_the_rules_of_an_operator(kind):
    data = np.random.default_rng(0).permutation(2 * 50 * 3).reshape(1, 2, 50, 3).astype("float64")
    check_op("Pooling", data, kernel=(40, 2), pad=(9, 0), stride=(3, 1), pool_type=kind)


def test_a_kernel_without_channels():
    data, weight = np.zeros((1, 0, HUGE), "float32"), np.zeros((1, 0, HUGE), "float32")
    output, _ = both_ways("Convolution", data, weight, kernel=(HUGE,), num_filter=1, no_bias=True)
    assert output.tolist() == [[[0]]]


def test_sampling_an_empty_image_keeps_to_the_memory_limit(monkeypatch):
    monkeypatch.setattr(limits, "memory", 1 << 20)
    with pytest.raises(opserve.TooLarge, match="working memory"):
        both_ways("BilinearSampler", np.zeros((1, 1, 10**6, 0)), np.zeros((1, 2, 1, 1)))


def test_bins_beyond_the_image_take_no_pixels():
    data, rois = np.ones((1, 1, 500, 500), "float32"), np.float32([[0, 0, 0, 499_999, 499_999]])
    output, grad = both_ways("ROIPooling", data, rois, pooled_size=(1000, 1000), spatial_scale=1)
    assert output[0, 0, 0, 0] == output.sum() == grad.sum() == 1


def test_what_is_out_of_all_proportion_is_refused():
    rois = np.float32([[0, 0, 0, 1, 1]])
    with pytest.raises(opserve.TooLarge, match="samples"):
        both_ways("_contrib_ROIAlign", IMAGE, rois, pooled_size=(1, 1), spatial_scale=1, sample_ratio=10**7)
    with pytest.raises(opserve.TooLarge, match="at most"):
        both_ways("Pooling", IMAGE, kernel=(1, 1), stride=(2**62, 1), pad=(2**62, 0))


def test_a_huge_padding_in_a_compiled_graph():
    graph, window = opserve.Graph(), {"kernel": (10**5,) * 2, "stride": (10**5,) * 2, "pad": (10**5 - 1,) * 2}
    graph.outputs = [graph.add("Pooling", graph.input("x"), **window)]
    result = opserve.compile(graph).run({"x": IMAGE}, profile=True)
    assert [row["kind"] for row in result.profile] == ["reference"]  # the kernel visits every tap
    assert [output.tolist() for output in result.values()] == [[[[[1, 5], [4, 6]]]]]


@pytest.mark.parametrize(("op", "shape"), [("_contrib_box_nms", (HUGE, 0, 6)), ("softmax", (HUGE, HUGE, 0))])
def test_an_empty_tensor_with_a_huge_dimension(op, shape):
    output, grad = both_ways(op, np.zeros(shape, "float32"))
    assert output.shape == grad.shape == shape
