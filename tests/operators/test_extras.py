"""What the recordings can't show: cases that MXNet can't run on a CPU, or gets wrong there."""

import json

import numpy as np
import pytest

import opserve
from opserve import get_op
from opserve.operators.call import Call
from opserve.operators.registry import RESERVED, registry

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.uniform(0.5, 2, shape).astype("float32")


@pytest.mark.parametrize("rank", [1, 3])
def test_patches_are_those_of_a_convolution_and_its_transpose(rank):
    window = {"kernel": (2,) * rank, "stride": (2,) * rank, "pad": (1,) * rank}
    data, weight = floats(2, 3, *[4] * rank), floats(1, 3, *[2] * rank)
    features = get_op("Convolution")(data, weight, num_filter=1, no_bias=True, **window)
    patches = get_op("im2col")(data, **window)
    np.testing.assert_allclose(weight.ravel() @ patches, features.reshape(2, -1), 1e-5)
    np.testing.assert_array_equal(get_op("col2im")(patches, output_size=data.shape[2:], **window), data)


def test_fourier_transforms_interleave_and_are_not_scaled():
    data = floats(2, 6)
    spectrum = get_op("_contrib_fft")(data)
    np.testing.assert_allclose(spectrum.copy().view("complex64"), np.fft.fft(data), atol=1e-5)
    np.testing.assert_allclose(get_op("_contrib_ifft")(spectrum), 6 * data, 1e-5)


def test_scattering():
    sketch = get_op("_contrib_count_sketch")([[1, 2, 4]], [[2, 0, 2]], [[1, -1, 1]], out_dim=3)
    assert sketch.tolist() == [[-2, 0, 5]]
    result = get_op("_scatter_set_nd")([[1, 2], [3, 4]], [8, 9], [[0, 1], [1, 0]], shape=(2, 2))
    assert result.tolist() == [[1, 8], [9, 4]]


def test_batch_norm_with_relu():
    inputs = [floats(4, 2) - 1, floats(2), floats(2) - 1, floats(2), floats(2)]
    plain = get_op("BatchNorm")(*inputs, fix_gamma=False)
    assert plain.min() < 0
    np.testing.assert_allclose(get_op("_contrib_BatchNormWithReLU")(*inputs, fix_gamma=False), plain.clip(0))
    mine, theirs = (
        Call(registry.builtins[op], {}, is_train=True).forward(inputs)
        for op in ("_contrib_BatchNormWithReLU", "BatchNorm")
    )
    np.testing.assert_allclose(mine.outputs[0], theirs.outputs[0].clip(0), 1e-5)
    np.testing.assert_allclose(mine.aux, theirs.aux, 1e-5)


def test_image_sizes_may_be_names():
    graph = opserve.Graph()
    image = graph.add("_image_resize", graph.input("x", ("N", "H", "W", 3), "uint8"), size=8, keep_ratio=True)
    assert [*map(str, image.shape)] == ["N", "8 * H // min(H, W)", "8 * W // min(H, W)", "3"]


def test_no_new_builtin_reserves_its_name():
    """A new operator goes under composites/, or has a namespace. Otherwise it would displace a plugin."""
    assert len(RESERVED) == 327 and registry.builtins.keys() >= RESERVED


@pytest.mark.parametrize("name", ["shuffle", "Correlation", "_npi_abs"])
def test_a_plugin_keeps_a_name_that_is_not_reserved(monkeypatch, tmp_path, name):
    monkeypatch.setattr(registry, "plugins", {})

    def plugin(data, *, lr_mult: float):  # for a built-in, that kwarg would be a hint
        return data + lr_mult

    with pytest.warns(UserWarning, match="shadows a built-in operator$"):
        opserve.op(name=name, shape="(...)->(...)")(plugin)
    added = opserve.Graph()
    added.outputs = [added.add(name, added.input("x"), lr_mult=1)]
    nodes = [
        {"op": "null", "name": "x", "inputs": []},
        {"op": name, "name": "y", "attrs": {"lr_mult": "1"}, "inputs": [[0, 0, 0]]},
    ]
    (tmp_path / "symbol.json").write_text(
        json.dumps({"nodes": nodes, "arg_nodes": [0], "heads": [[1, 0, 0]]})
    )
    for graph in added, opserve.load(tmp_path / "symbol.json"):
        assert graph.nodes[-1].op == "Custom" and opserve.compile(graph)(x=[-2]) == [-1]
    assert get_op(name)([-2], lr_mult=1) == [-1]
