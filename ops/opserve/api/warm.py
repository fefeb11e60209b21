"""Compiling the common kernels ahead of the first request."""

from typing import Any

import numpy as np

from opserve.api.compiled import CompiledGraph
from opserve.graph.graph import Graph
from opserve.graph.nodes import Value

_CHANNELS = 16


def warm_up(device: str = "cpu") -> None:
    """Run a small network that has every common kind of layer."""
    graph = Graph()
    value, channels = graph.input("data"), 3

    def weights(*shape: int) -> Value:
        return graph.alloc_arg("weight", np.zeros(shape, "float32"))

    for size, stride, groups in (
        (3, 2, 1),
        (3, 1, 1),
        (3, 2, 1),
        (3, 1, _CHANNELS),
        (3, 2, _CHANNELS),
        (1, 1, 1),
    ):
        window: dict[str, Any] = {
            "kernel": (size, size),
            "stride": (stride, stride),
            "pad": (size // 2, size // 2),
        }
        weight = weights(_CHANNELS, channels // groups, size, size)
        value = graph.add(
            "Convolution", value, weight, num_filter=_CHANNELS, num_group=groups, no_bias=True, **window
        )
        channels = _CHANNELS
    for size in 2, 3:
        value = graph.add("Pooling", value, kernel=(size, size), stride=(2, 2), pad=(1, 1))
    value = graph.add("Flatten", graph.add("Pooling", value, pool_type="avg", global_pool=True))
    graph.outputs = [
        graph.add("softmax", graph.add("LayerNorm", value, weights(channels), weights(channels)))
    ]
    CompiledGraph(graph, device, threads=1)(data=np.zeros((1, 3, 32, 32), "float32"))
