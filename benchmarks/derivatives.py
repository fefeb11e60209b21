"""A value with its gradient, beside our own forward, JAX and PyTorch, on one thread. And `map` over HTTP."""

import re
import statistics
import warnings
from functools import partial

import numpy as np

import opserve
from benchmarks.common import WORK, heading, interleaved, row
from benchmarks.traced import compiled, function_files, jitted, samples, several
from benchmarks.wire import HERE, floats, scratch
from tests.servers import Server

COLUMNS = "Forward, ms", "With gradient", "Ratio"
MINILM, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 128


def report(name, forward, gradient, peer):
    """Time them, and give the gradient's ratios."""
    own, ours, *peers = interleaved(*filter(None, (forward, gradient, peer)))
    beside = [f"{1e3 * peers[0]:.1f}", f"{ours / peers[0]:.2f}"] if peers else ["–", "–"]
    row(name, f"{1e3 * own:.1f}", f"{1e3 * ours:.1f}", f"{ours / own:.1f}", *beside)
    return ours / own, peers and ours / peers[0]


def report_means(ratios):
    own, peers = (statistics.geometric_mean(filter(None, x)) for x in zip(*ratios, strict=True))
    row("Geometric mean", "", "", f"{own:.1f}", "", f"{peers:.2f}")


def assert_near(got, want, name):
    assert np.linalg.norm(got - want) <= 2e-3 * np.linalg.norm(want), f"{name}: the gradients differ"


def functions(options):
    """Each output has weights, so that no gradient is a constant. Both engines return the outputs too."""
    import jax

    def value_and_grad(function):
        def loss(inputs, weights):
            outputs = several(function(**inputs))
            return sum((y * weight).sum() for y, weight in zip(outputs, weights, strict=True)), outputs

        return lambda inputs, weights: jax.value_and_grad(loss, has_aux=True)(inputs, weights)

    for name, cases in function_files(options):
        heading(f"Gradients of {name}", "Function", *COLUMNS, "JAX", "Ours ÷ JAX")
        ratios = []
        for function in cases:
            model = compiled(function, inputs := samples(function))
            weights = [floats(*y.shape).astype(y.dtype) for y in several(model(**inputs))]
            ours = partial(model.grad, inputs, out_grads=weights)
            if peer := jitted(function, {"inputs": inputs, "weights": weights}, value_and_grad):
                for key, want in peer()[1].items():
                    assert_near(ours()[1][key], want, function.__name__)
            ratios.append(report(function.__name__, partial(model, **inputs), ours, peer))
        report_means(ratios)


def model_cases():
    """A module, its input, and whether the gradient is by its weights. Tokens have one as vectors."""
    import torch
    import transformers

    from benchmarks.onnx_zoo import CLASSIFIERS, Classifier

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)

        def forward(self, x):
            return self.model(**{"inputs_embeds" if x.is_floating_point() else "input_ids": x})[0]

    torch.manual_seed(0)
    encoder, ids = Encoder(), torch.randint(1000, 30000, (1, TOKENS))
    vit, image = Classifier(*CLASSIFIERS["vit_small"]), torch.randn(1, 3, 224, 224)
    for weight in vit.parameters():  # the exporter would store equal ones once
        weight.data += torch.randn_like(weight) / 100
    return {
        "minilm_inputs": (encoder, encoder.model.embeddings.word_embeddings(ids).detach(), False),
        "minilm_weights": (encoder, ids, True),
        "vit_inputs": (vit, image, False),
        "vit_weights": (vit, image, True),
    }


def model_calls(name, module, x, of_weights):
    """Our forward, our gradient and PyTorch's."""
    import torch

    if not (path := WORK / "gradients" / f"{name}.onnx").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.onnx.export(module.eval(), (x,), path, input_names=["x"], verbose=False, external_data=False)
    graph = opserve.load(path)
    model, inputs = opserve.compile(graph, threads=1), {"x": x.numpy()}
    weights = floats(*model(**inputs).shape)
    trained = {key: array for key, array in graph.args.items() if array.dtype.kind == "f" and array.ndim}
    # Weights change from step to step, so they are inputs: none is packed or folded ahead of time.
    given, wrt = (inputs | trained, [*trained]) if of_weights else (inputs, ["x"])
    ours = partial(model.grad, given, wrt=wrt, out_grads=[weights])

    def peer():
        leaves = dict(module.named_parameters()) if of_weights else {"x": x.detach().requires_grad_()}
        return torch.autograd.grad(module(leaves.get("x", x)), leaves, torch.from_numpy(weights))

    module.eval().requires_grad_(of_weights)
    return partial(model, **inputs), ours, peer


def models(options):
    import torch

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    heading("Gradients of models, at batch 1", "Model", *COLUMNS, "PyTorch", "Ours ÷ PyTorch")
    ratios = []
    for name, case in model_cases().items():
        if re.search(options.only, name):
            forward, ours, peer = model_calls(name, *case)
            got, want = ours()[1], peer()
            names = sorted(got.keys() & want.keys())  # the exporter renames the weights that it transposes
            assert_near(*(np.concatenate([x[key].ravel() for key in names]) for x in (got, want)), name)
            ratios.append(report(name, forward, ours, peer))
    report_means(ratios)


def rows(options):
    heading("1,000 rows of 16 floats, over HTTP", "Operator", "A call each, ms", "One map", "Ratio")
    with (
        Server(scratch(), "--plugin", HERE / "plugin.py", "--workers", 1) as server,
        server.client() as client,
    ):
        for name in "traced_norm", "plugin_relu", "softmax":
            operator, x = client.op(name), floats(1000, 16)
            calls = partial(lambda operator, x: [operator(one) for one in x], operator, x)
            np.testing.assert_allclose(operator.map(x), calls(), rtol=1e-5, atol=1e-6)
            each, mapped = interleaved(calls, partial(operator.map, x))
            row(name, f"{1e3 * each:.0f}", f"{1e3 * mapped:.1f}", f"{mapped / each:.4f}")
