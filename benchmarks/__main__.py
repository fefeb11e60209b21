"""Every figure in docs/performance.md. Run it alone: `make bench`, or `make bench ARGS="wire"`."""

import argparse
import importlib

from benchmarks import (
    derivatives,
    expressions,
    forests,
    library,
    loops,
    models,
    onnx_models,
    quantized,
    scaling,
    sizes,
    traced,
    traffic,
    wire,
)

PARTS = {
    "onnx": onnx_models.main,
    "sizes": sizes.main,
    "quantized": quantized.main,
    "forests": forests.main,
    "models": models.main,
    "training": lambda options: models.beside_mxnet(),
    "expressions": expressions.main,
    "traced": traced.main,
    "functions": library.main,
    "gradients": derivatives.functions,
    "model-gradients": derivatives.models,
    "map": derivatives.rows,
    "loops": loops.programs,
    "scan": loops.beside_jax,
    "passes": lambda options: importlib.import_module("benchmarks.passes").main(options),  # loads PyTorch
    "wire": wire.main,
    "client": wire.client,
    "sessions": traffic.sessions,
    "batching": traffic.batching,
    "grpc": traffic.over_grpc,
    "replicas": wire.replicas,
    "scaling": scaling.main,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; by default, all")
parser.add_argument(
    "--models", help="a folder of further models, each with symbol.json, model.params, inputs.npz"
)
parser.add_argument("--onnx", help="a folder of further .onnx files, for `passes`")
parser.add_argument("--functions", help="a file of further NumPy functions, for `traced` and `gradients`")
parser.add_argument("--programs", help="a file of other programs with loops, for `loops`")
parser.add_argument("--only", default="", help="a regular expression over the names of models and functions")
parser.add_argument("--dtype", default="float64", help="of the inputs, for `functions`")
parser.add_argument("--batch", type=int, action="append", help="in place of 1 and 8")
options = parser.parse_args()
if set(options.parts or PARTS) & {"models", "training", "expressions", "replicas"}:
    models.prepare(options.models)
for part in options.parts or PARTS:
    PARTS[part](options)
