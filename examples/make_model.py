"""Build and train a small network that tells horizontal stripes from vertical ones.

python examples/make_model.py FOLDER writes stripes-symbol.json, stripes-0000.params and image.npy there.
"""

import sys
from pathlib import Path

import numpy as np

import opserve

rng = np.random.default_rng(0)


def stripes(count):
    """Noisy images, and for each 0 if its stripes are horizontal and 1 if vertical."""
    labels = rng.integers(2, size=count)
    waves = np.sin(np.arange(16) * rng.uniform(0.8, 2, (count, 1)) + rng.uniform(0, 6, (count, 1)))
    images = np.where(labels[:, None, None], waves[:, None, :], waves[:, :, None])
    return np.float32(images + rng.normal(0, 0.3, images.shape))[:, None], np.float32(labels)


def build():
    graph = opserve.Graph()

    def weight(name, *shape):
        return graph.alloc_arg(name, np.float32(rng.normal(0, 0.3, shape)))

    data = graph.input("data", shape=("N", 1, "H", "W"))
    conv = graph.add(
        "Convolution",
        data,
        weight("filters", 8, 1, 3, 3),
        kernel=(3, 3),
        num_filter=8,
        no_bias=True,
        name="conv",
    )
    moving = graph.alloc_aux("mean", np.zeros(8, "float32")), graph.alloc_aux("var", np.ones(8, "float32"))
    norm = graph.add("BatchNorm", conv, weight("gamma", 8), weight("beta", 8), *moving, name="norm")
    pool = graph.add("Pooling", graph.add("relu", norm), pool_type="avg", global_pool=True, name="pool")
    scores = graph.add(
        "FullyConnected", pool, weight("classes", 2, 8), weight("bias", 2), num_hidden=2, name="scores"
    )
    graph.outputs = [graph.add("SoftmaxOutput", scores, normalization="batch", name="softmax")]
    return graph


def train(graph, steps=60):
    model = opserve.compile(graph)
    for _ in range(steps):
        images, labels = stripes(32)
        inputs = {"data": images, "softmax_label": labels, **graph.args, **graph.aux}
        _, backward = model.vjp(inputs, wrt=list(graph.args), is_train=True)
        graph.aux |= model.run(inputs, is_train=True).aux
        graph.args = {name: graph.args[name] - 0.5 * grad for name, grad in backward().items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    graph = build()
    train(graph)
    opserve.save(graph, folder / "stripes-symbol.json", folder / "stripes-0000.params")
    np.save(folder / "image.npy", stripes(1)[0])
    images, labels = stripes(500)
    print(f"accuracy on new images: {np.mean(opserve.compile(graph)(data=images).argmax(1) == labels):.2f}")
