"""Generate text with distilgpt2. Its cache of keys and values stays on the server, in a session."""

import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import opserve
from opserve_client import Client

MODEL, FILE = "distilbert/distilgpt2", Path("build/distilgpt2.onnx")
LAYERS, HEADS, WIDTH = 6, 12, 64
CACHES = [f"{kind}{layer}" for layer in range(LAYERS) for kind in ("keys", "values")]
STATE = {f"past_{name}": f"present_{name}_output" for name in CACHES}
EMPTY = dict.fromkeys(STATE, np.zeros((1, HEADS, 0, WIDTH), "float32"))


def decoder(weights, ids, *pasts):
    """The scores of the next token, and the longer caches. An exported file of any decoder has this form."""

    def dense(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalized(x, name):
        x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    seen, new, presents = pasts[0].shape[2], ids.shape[1], []
    places = np.arange(new) + seen
    is_visible = np.arange(seen + new) <= places[:, None]
    x = np.take(weights["wte.weight"], ids, 0) + np.take(weights["wpe.weight"], places, 0)
    for layer in range(LAYERS):
        parts = np.split(dense(normalized(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn"), 3, -1)
        queries, *more = (part.reshape(1, new, HEADS, WIDTH).transpose(0, 2, 1, 3) for part in parts)
        presents += (np.concatenate(pair, 2) for pair in zip(pasts[2 * layer :], more, strict=False))
        scores = np.where(is_visible, queries @ presents[-2].transpose(0, 1, 3, 2) / WIDTH**0.5, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (shares / shares.sum(-1, keepdims=True)) @ presents[-1]
        x = x + dense(mixed.transpose(0, 2, 1, 3).reshape(x.shape), f"h.{layer}.attn.c_proj")
        wide = dense(normalized(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
        x = x + dense(
            wide * (1 + np.tanh(0.7978845608 * (wide + 0.044715 * wide**3))) / 2, f"h.{layer}.mlp.c_proj"
        )
    return normalized(x[:, -1], "ln_f") @ weights["head"], *presents


def export():
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    arrays = {k.removeprefix("transformer."): x for k, x in stored.items() if not k.endswith(".attn.bias")}
    arrays["head"], graph = arrays["wte.weight"].T.copy(), opserve.Graph()
    inputs = [graph.input("ids", (1, "new"), "int64")]
    inputs += [graph.input(name, (1, HEADS, "seen", WIDTH), "float32") for name in STATE]

    def with_weights(*values):
        return decoder(dict(zip(arrays, values, strict=False)), *values[len(arrays) :])

    graph.outputs = graph.trace(with_weights, *map(graph.alloc_arg, arrays, arrays.values()), *inputs)
    for output, name in zip(graph.outputs, ["logits", *(f"present_{x}" for x in CACHES)], strict=True):
        output.node.name = name
    FILE.parent.mkdir(exist_ok=True)
    opserve.save(graph, FILE)


def generate(step, prompt, count):
    """The likeliest token each time. `step` takes only the tokens that it hasn't seen."""
    tokens = []
    for _ in range(count):
        tokens.append(int(step(ids=np.array([tokens[-1:] or prompt])).argmax()))
    return tokens


if __name__ == "__main__":
    if not FILE.exists():
        export()
    tokenizer, text = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")), sys.argv[1]
    with Client(*sys.argv[2:]) as client:
        model = client.put_graph("distilgpt2", opserve.load(FILE))
        with model.session(STATE, initial=EMPTY) as session:
            print(text + tokenizer.decode(generate(session, tokenizer.encode(text).ids, 32)))
