"""ResNet-50 on a GPU beside PyTorch eager with cuDNN: in true float32, from and to host memory."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

import opserve
from benchmarks.common import heading, interleaved, row

rng = np.random.default_rng(0)


def resnet50():
    graph = opserve.Graph()

    def parameter(low, high, *shape):
        return graph.alloc_arg("weight", np.float32(rng.uniform(low, high, shape)))

    def layer(x, filters, size, stride=1):
        spread, window = (
            (3 / (x.shape[1] * size * size)) ** 0.5,
            {"kernel": (size, size), "stride": (stride, stride), "pad": (size // 2,) * 2},
        )
        x = graph.add(
            "Convolution",
            x,
            parameter(-spread, spread, filters, x.shape[1], size, size),
            num_filter=filters,
            no_bias=True,
            **window,
        )
        return graph.add(
            "BatchNorm",
            x,
            *(parameter(low, low + 0.2, filters) for low in (0.8, -0.1, -0.1, 0.9)),
            fix_gamma=False,
        )

    x = graph.add("relu", layer(graph.input("data", ("N", 3, 224, 224)), 64, 7, 2))
    x = graph.add("Pooling", x, kernel=(3, 3), stride=(2, 2), pad=(1, 1))
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            inner = graph.add("relu", layer(graph.add("relu", layer(x, width, 1, stride)), width, 3))
            x = graph.add(
                "relu",
                graph.add(
                    "elemwise_add", layer(inner, 4 * width, 1), x if block else layer(x, 4 * width, 1, stride)
                ),
            )
    x = graph.add("Pooling", x, pool_type="avg", global_pool=True)
    graph.outputs = [
        graph.add("FullyConnected", x, parameter(-0.04, 0.04, 1000, 2048), num_hidden=1000, no_bias=True)
    ]
    return graph


IN_TORCH = {
    "Convolution": lambda k, x, w: functional.conv2d(x, w, None, k["stride"], k["pad"]),
    "BatchNorm": lambda k, x, gamma, beta, mean, var: functional.batch_norm(
        x, mean, var, gamma, beta, eps=k["eps"]
    ),
    "relu": lambda k, x: x.relu(),
    "elemwise_add": lambda k, x, y: x + y,
    "Pooling": lambda k, x: (
        x.mean((2, 3)) if k["global_pool"] else functional.max_pool2d(x, k["kernel"], k["stride"], k["pad"])
    ),
    "FullyConnected": lambda k, x, w: functional.linear(x, w),
}


def in_torch(graph, device):
    weights, nodes = {name: torch.from_numpy(x).to(device) for name, x in graph.args.items()}, graph.nodes

    @torch.inference_mode()
    def run(data):
        given, values = weights | {"data": torch.from_numpy(data).to(device)}, {}
        for node in nodes:
            inputs = (values[value.node] for value in node.inputs)
            values[node] = given[node.name] if node.is_variable else IN_TORCH[node.op](node.kwargs, *inputs)
        return values[nodes[-1]].cpu().numpy()

    return run


def main(device="cuda", rounds=50):
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    graph = resnet50()
    ours, theirs = opserve.compile(graph, device), in_torch(graph, device)
    heading(f"ResNet-50 on {device}", "Batch", "opserve, ms", "PyTorch", "Ratio")
    for batch in 1, 32:
        data = rng.standard_normal((batch, 3, 224, 224), "float32")
        for _ in range(2):  # the second run is the captured one
            np.testing.assert_allclose(ours(data=data), theirs(data), rtol=1e-3, atol=1e-3)
        times = interleaved(lambda data=data: ours(data=data), partial(theirs, data), rounds=rounds)
        row(batch, *(f"{1e3 * seconds:.2f}" for seconds in times), f"{times[0] / times[1]:.2f}")


if __name__ == "__main__":
    main()
