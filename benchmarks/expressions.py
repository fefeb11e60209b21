"""Formulas beside NumPy, and symbolic inference beside a run."""

import numpy as np

import opserve
from benchmarks.common import heading, interleaved, row
from benchmarks.models import MODELS
from opserve.composites.formulas import DefinedOperator
from opserve.expr import integer
from opserve.operators.call import Call
from opserve.runtime.device import open_device

GELU = "0.5 * x * (1 + tanh(0.7978845608 * (x + 0.044715 * x * x * x)))"


def main(options):
    heading("Expressions", "Work", "ms", "Beside", "ms", "Ratio")
    x = np.random.default_rng(0).standard_normal(1 << 24, "float32")
    call, device = Call(DefinedOperator("gelu", ["x"], GELU, {}), {}), open_device("cpu", threads=1)

    def fused():
        return device.forward(call, [x], None).outputs[0]

    def plain():
        return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))

    np.testing.assert_allclose(fused(), plain(), rtol=1e-5, atol=1e-6)
    ours, theirs = interleaved(fused, plain)
    row(
        "tanh-GELU as a formula, 16 M floats, one thread",
        f"{1e3 * ours:.1f}",
        "NumPy",
        f"{1e3 * theirs:.1f}",
        f"{theirs / ours:.1f} times as fast",
    )

    folder = MODELS / "resnet50_v1"
    model = opserve.compile(opserve.load(folder / "symbol.json", folder / "model.params"), threads=2)
    image = np.load(folder / "inputs.npz")["data"]

    def infer():
        integer.terms.cache_clear()
        integer.simplify.cache_clear()
        return model.infer_shape({"data": ("N", 3, "H", "W")})

    assert str(infer().outputs) == "[(N, 1000)]" and model(data=image).shape == (1, 1000)
    ours, theirs = interleaved(infer, lambda: model(data=image))
    row(
        "Symbolic shapes of ResNet-50",
        f"{1e3 * ours:.1f}",
        "one run, two threads",
        f"{1e3 * theirs:.1f}",
        f"{ours / theirs:.2f} of the time",
    )
