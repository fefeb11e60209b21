"""The nodes that `optimize` leaves of an ONNX model, beside onnxslim's."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxslim
import torch
from torch import nn

import opserve
from benchmarks.common import heading, row
from opserve.passes.inputs import random_inputs


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.heads, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = self.heads(self.norm(x)).view(batch, length, 3, 4, 8).permute(2, 0, 3, 1, 4).unbind()
        attended = nn.functional.scaled_dot_product_attention(q, k, v)
        x = x + self.out(attended.transpose(1, 2).reshape(batch, length, 32))
        return x + self.mlp(x)


def padded_block():
    return nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU6())


def exported(folder):
    """Two models as PyTorch's TorchScript exporter writes them, with a named batch."""
    for name, block, shape in ("encoder", Encoder, (2, 5, 32)), ("convnet", padded_block, (2, 8, 16, 16)):
        module, path = nn.Sequential(block(), block(), block()).eval(), folder / f"{name}.onnx"
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "N"}}, "opset_version": 17}
        with warnings.catch_warnings(action="ignore"):  # that it is the old exporter, and folds little
            torch.onnx.export(module, torch.ones(shape), path, dynamo=False, **options)
        yield name, path


def node_count(path):
    return sum(node.op_type != "Constant" for node in onnx.load(path).graph.node)


def main(options):
    onnxruntime.disable_telemetry_events()
    heading("ONNX nodes, Constant aside", "Model", "As exported", "After `optimize`", "After onnxslim")
    further = sorted(Path(options.onnx).rglob("*.onnx")) if options.onnx else []
    shares = []
    with tempfile.TemporaryDirectory() as name:
        ours, theirs = Path(name, "ours.onnx"), Path(name, "theirs.onnx")
        named = [(str(path.relative_to(options.onnx)), path) for path in further]
        for title, path in *exported(Path(name)), *named:
            graph = opserve.load(path)
            opserve.save(opserve.apply_pass("optimize", graph), ours)
            onnx.save(onnxslim.slim(onnx.load(path)), theirs)
            inputs = random_inputs(graph)
            want, got = (onnxruntime.InferenceSession(x).run(None, inputs) for x in (path, ours))
            for new, old in zip(got, want, strict=True):
                np.testing.assert_allclose(new, old, atol=1e-3 * np.abs(old).max())
            counts = [*map(node_count, (path, ours, theirs))]
            shares.append(np.divide(counts, counts[0]))
            row(title, *map(str, counts))
    row("Geometric mean of the share left", *(f"{x:.2f}" for x in np.exp(np.log(shares).mean(axis=0))))
