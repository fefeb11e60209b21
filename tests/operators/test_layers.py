"""Layers and losses, where MXNet is no oracle: it is random or wrong there, or refuses the call."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opserve.base.errors import InvalidInput, ShapeMismatch, TooLarge
from opserve.base.limits import limits
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.primitives.layers import patches
from opserve.primitives.layers.windows import Window
from tests.operators import table

ROWS = [
    row for row in table.load_rows() if row.family in ("windows", "normalization", "activation", "losses")
]
FILTER_SAMPLES = [row for row in ROWS if row.op in ("Convolution", "Deconvolution")]


def bound(op, is_train=False, **kwargs):
    return Call(registry.builtins[op], kwargs, is_train=is_train)


def run(call, *inputs, grad=None):
    """The first output and all gradients."""
    outputs = call.forward(inputs, seed=1).outputs
    grads = [np.ones_like(output) for output in outputs] if grad is None else [grad]
    return outputs[0], *call.backward(grads, inputs, outputs, seed=1)


def floats(*shape):
    return table.Draw(len(shape)).floats(shape)


def assert_all_close(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("row", FILTER_SAMPLES, ids=lambda row: row.op)
@pytest.mark.parametrize("block", [1, 60, 400])
def test_blocks_of_patches_add_up_to_the_whole(row, block, monkeypatch):
    samples = [row.draw(seed) for seed in range(10)]
    whole = [run(table.bind(row.op, sample), *sample.inputs) for sample in samples]
    monkeypatch.setattr(patches, "_BLOCK", block)
    for sample, want in zip(samples, whole, strict=True):
        assert_all_close(run(table.bind(row.op, sample), *sample.inputs), want)


@pytest.mark.parametrize("row", FILTER_SAMPLES, ids=lambda row: row.op)
def test_channels_last_is_the_same_layer_transposed(row):
    def last(arrays):
        return [np.moveaxis(x, 1, -1) if x.ndim > 1 else x for x in arrays]

    for seed in range(10):
        sample = row.draw(seed)
        want = last(run(table.bind(row.op, sample), *sample.inputs))
        sample.kwargs["layout"] = ["NWC", "NHWC", "NDHWC"][len(sample.kwargs["kernel"]) - 1]
        assert_all_close(run(table.bind(row.op, sample), *last(sample.inputs)), want)


def test_deconvolution_with_a_stride_and_a_dilation():
    call = bound("Deconvolution", kernel=(3,), stride=(2,), dilate=(2,), num_filter=1)
    output, *_ = run(call, np.float32([[[1, 10, 100]]]), np.float32([[[1, 2, 3]]]))
    assert output.ravel().tolist() == [1, 0, 12, 0, 123, 0, 230, 0, 300]


def test_deconvolution_in_three_dimensions_is_the_gradient_of_convolution():
    kwargs = {
        "kernel": (2, 3, 2),
        "stride": (2, 1, 2),
        "dilate": (1, 1, 2),
        "pad": (0, 1, 1),
        "no_bias": True,
    }
    image, weight, features = floats(1, 2, 4, 3, 5), floats(3, 2, 2, 3, 2), floats(1, 3, 2, 3, 3)
    _, want, _ = run(bound("Convolution", num_filter=3, **kwargs), image, weight, grad=features)
    assert_allclose(run(bound("Deconvolution", num_filter=2, **kwargs), features, weight)[0], want)


def test_a_window_knows_its_padding():
    full = Window.of_pooling(
        (1, 1, 6, 5), kernel=(3, 3), stride=(2, 2), pad=(1, 0), pooling_convention="full"
    )
    assert [(slide.positions, slide.before, slide.after) for slide in full.slides] == [(4, 1, 2), (2, 0, 0)]
    trimmed = Window.of_deconvolution((1, 1, 3), kernel=(3,), stride=(2,), target_shape=(6,))
    assert [(slide.size, slide.before, slide.after) for slide in trimmed.slides] == [(6, 1, 0)]


@pytest.mark.parametrize(("pool_type", "want"), [("avg", 0), ("max", np.finfo("float32").min)])
def test_a_window_past_the_end_pools_nothing(pool_type, want):
    kwargs = {"kernel": (1,), "stride": (3,), "pooling_convention": "full", "count_include_pad": False}
    output, grad = run(bound("Pooling", pool_type=pool_type, **kwargs), np.float32([[[1, 2, 3, 4, 5]]]))
    assert (output.ravel().tolist(), grad.ravel().tolist()) == ([1, 4, want], [1, 0, 0, 1, 0])


def test_patches_count_against_the_memory_limit(monkeypatch):
    monkeypatch.setattr(limits, "memory", 2**30)
    call = bound("Convolution", kernel=(10**6,), pad=(10**6,), num_filter=1, no_bias=True)
    assert call.expect([floats(1, 1, 1), floats(1, 1, 10**6)])  # one position at a time is fine
    call = bound("Convolution", kernel=(1, 10**6), pad=(0, 10**6), num_filter=1, no_bias=True)
    with pytest.raises(TooLarge):
        call.expect([floats(1, 1, 1, 1), floats(1, 1, 1, 10**6)])


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.op}-{row.maker.__name__}")
def test_an_empty_batch_gives_an_empty_result(row):
    for seed in range(5):
        sample = row.draw(seed)
        call, shape = table.bind(row.op, sample), list(sample.inputs[0].shape)
        shape[1 if row.op == "CTCLoss" else 0] = 0
        inputs = [
            np.ones((0, *x.shape[1:]) if inferred is None else inferred, x.dtype)
            for inferred, x in zip(call.infer([shape]).inputs, sample.inputs, strict=True)
        ]
        output, *grads = run(call, *inputs)
        assert not output.any()
        assert not any(grad.any() for grad in grads if grad is not None)


def test_float16_is_summed_in_float32():
    data = np.full((1, 1, 100, 100), 60, "float16")
    assert bound("Pooling", global_pool=True, pool_type="avg").forward([data]).outputs[0].item() == 60
    output, *_ = run(bound("InstanceNorm"), data, np.float16([1]), np.float16([2]))
    assert_array_equal(output, np.full_like(data, 2), strict=True)


def test_dropout_keeps_the_mean_and_shares_its_mask_along_axes():
    output, grad = run(bound("Dropout", is_train=True, p=0.2, axes=(0,)), np.ones((3, 20_000), "float32"))
    assert set(output.ravel()) == {0, 1.25}
    assert output.mean() == pytest.approx(1, abs=0.02)
    assert (output == output[0]).all()
    assert_array_equal(grad, output)
    assert not run(bound("Dropout", p=1, mode="always"), floats(5))[0].any()


def test_rrelu_draws_its_slopes_only_in_training():
    data, kwargs = -np.ones(10_000, "float32"), {"act_type": "rrelu", "lower_bound": 0.1, "upper_bound": 0.5}
    output, slopes = run(bound("LeakyReLU", is_train=True, **kwargs), data)
    assert_array_equal(output, -slopes)
    assert_allclose(np.quantile(slopes, [0, 0.5, 1]), [0.1, 0.3, 0.5], atol=0.01)
    assert_allclose(run(bound("LeakyReLU", **kwargs), data)[0], -0.3)


@pytest.mark.parametrize("op", ["softmax", "softmin", "log_softmax", "SoftmaxActivation"])
def test_softmax_takes_large_logits(op):
    assert np.isfinite(run(bound(op), np.float32([[1e4, 0, -1e4]]))).all()


def test_softmax_output_multiplies_by_the_incoming_gradient_if_asked():
    data, label, grad = floats(2, 3), np.float32([0, 2]), np.float32([[1, 2, 3], [4, 5, 6]])
    plain = run(bound("SoftmaxOutput"), data, label, grad=grad)[1]
    assert_allclose(run(bound("SoftmaxOutput", out_grad=True), data, label, grad=grad)[1], plain * grad)


def test_softmax_output_takes_a_label_per_sample_of_a_convolution():
    data, label = floats(2, 3), np.int32([0, 2])
    grad = run(bound("SoftmaxOutput"), data.reshape(2, 3, 1, 1), label)[1]
    assert_allclose(grad.reshape(2, 3), run(bound("SoftmaxOutput"), data, label)[1])


@pytest.mark.parametrize(
    "op", ["SoftmaxOutput", "SVMOutput", "LinearRegressionOutput", "MAERegressionOutput"]
)
def test_a_head_needs_neither_its_label_to_predict_nor_a_gradient(op):
    assert bound(op).forward([floats(2, 3)]).outputs[0].shape == (2, 3)
    assert bound(op).dependency() == ([], ["label"], ["output"])


def test_make_loss_divides_by_the_batch_size():
    assert_allclose(run(bound("MakeLoss", normalization="batch"), floats(4, 3, 2))[1], 0.25)


def test_ctc_of_an_empty_label_and_of_one_that_does_not_fit():
    loss, grad, _ = run(bound("CTCLoss"), np.zeros((2, 2, 4), "float32"), np.float32([[0, 0], [1, 1]]))
    assert_allclose(loss, [2 * np.log(4), 0], rtol=1e-6)
    assert_allclose(grad, [[[-0.75, 0.25, 0.25, 0.25], [0, 0, 0, 0]]] * 2, rtol=1e-6)


IMAGE, FILTERS = (1, 3, 4, 4), {"kernel": (3, 3), "num_filter": 2}


@pytest.mark.parametrize(
    ("op", "kwargs", "shapes", "message"),
    [
        ("Convolution", FILTERS | {"dilate": (2, 2)}, [IMAGE], "kernel spans 5, more than the size 4"),
        (
            "Convolution",
            FILTERS | {"num_group": 2},
            [IMAGE],
            "channels of data must be a multiple of 2, got 3",
        ),
        ("Convolution", FILTERS | {"stride": (2,)}, [IMAGE], "stride must have 2 value(s)"),
        ("Convolution", FILTERS | {"layout": "NCW"}, [IMAGE], "layout NCW takes 3 dimensions"),
        ("Deconvolution", FILTERS | {"adj": (1, 1)}, [IMAGE], "adj must be less than the stride 1, got 1"),
        ("Deconvolution", FILTERS | {"target_shape": (7, 6)}, [IMAGE], "at most 6 on its axis, got 7"),
        ("Pooling", {}, [IMAGE], "kernel must have 1 to 3 values"),
        ("Pooling", {"kernel": (2, 2), "pool_type": "lp"}, [IMAGE], "needs p_value"),
        ("LRN", {"nsize": 2}, [IMAGE], "nsize must be odd, got 2"),
        ("LeakyReLU", {"act_type": "prelu"}, [IMAGE, (4,)], "axis 1 of data must be equal, got 4 and 3"),
        ("UpSampling", {"scale": 2, "sample_type": "nearest", "num_args": 2}, [IMAGE, (1, 3, 3, 3)], "of 3"),
        ("SoftmaxOutput", {"multi_output": True}, [IMAGE, (1, 4)], "label must have shape (1, 16)"),
        ("LinearRegressionOutput", {}, [(2, 3), (2,)], "must be equal, got 3 and 1"),
    ],
)
def test_bad_shapes_and_kwargs_are_explained(op, kwargs, shapes, message):
    with pytest.raises((InvalidInput, ShapeMismatch), match=re.escape(message)):
        bound(op, **kwargs).infer(shapes)


@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        ("softmax_cross_entropy", [floats(1, 3), np.float32([3])], "a label must lie from 0 to 2, got 3"),
        ("CTCLoss", [floats(2, 1, 3), np.float32([[3]])], "a label must lie from 1 to 2, got 3"),
        ("SoftmaxOutput", [floats(2, 3, 4), floats(2, 3)], "set preserve_shape"),
        ("BatchNorm", [floats(2, 1), *np.ones((4, 1))], "gamma must be float32 for float32 data"),
    ],
)
def test_bad_inputs_are_explained(op, inputs, message):
    with pytest.raises((InvalidInput, ShapeMismatch), match=message):
        run(bound(op), *inputs)
