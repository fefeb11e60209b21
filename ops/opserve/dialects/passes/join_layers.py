"""Layers that an exporter has spelled out, as the one operator that ONNX has for each."""

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

from opserve.dialects.onnx.passes.editing import add_beside, integers, number
from opserve.dialects.onnx.passes.editing import onnx_pattern as op
from opserve.graph.graph import Graph
from opserve.graph.nodes import Node, Value
from opserve.operators.shapes import Shape
from opserve.passes.custom import builtin_pass
from opserve.passes.known import Known
from opserve.passes.pattern import Match, Pattern

_LAYER_NORM_SINCE, _GELU_SINCE = 17, 20
_Shapes: TypeAlias = dict[Value, Shape]  # () where the rank isn't known


@builtin_pass
def join_layers(graph: Graph) -> None:
    """Join a spelled-out LayerNormalization, Gelu or Gemm, where the graph's ONNX operator set has one."""
    if any(node.op.startswith("onnx::") for node in graph.nodes):
        known = Known(graph)
        shapes = {value: known.shape(value) or () for node in graph.nodes for value in node.outputs}
        for join in _join_layer_norms, _join_gelus, _join_gemms:
            join(graph, shapes)


def _replace(match: Match, shapes: _Shapes, op_type: str, *inputs: Value, **kwargs: Any) -> None:
    new = add_beside(match.graph, match.node, op_type, *inputs, **kwargs)
    shapes[new] = shapes[match.node.outputs[0]]
    match.replace(new)


def _is_about(graph: Graph, value: Value, wanted: float) -> bool:
    """In float64, a constant that was rounded to float32 spells another function."""
    found, slack = number(graph, value), 1e-14 if value.dtype == "float64" else 1e-6
    return found is not None and math.isclose(found, wanted, rel_tol=slack)


def _layer_norms() -> Iterator[Pattern]:
    def centred() -> Pattern:
        return op("Sub", "x", op("ReduceMean", "x", name="mean"), name="centred")

    for squared in op("Pow", centred(), "two"), op("Mul", centred(), "centred"):
        spread = op("Sqrt", op("Add", op("ReduceMean", squared, name="variance"), "epsilon"))
        scaled = op("Mul", op("Div", centred(), spread), "gain")
        yield from (op("Add", scaled, "bias"), scaled)


def _join_layer_norms(graph: Graph, shapes: _Shapes) -> None:
    for pattern in _layer_norms():
        for match in pattern.find(graph):
            x, shape = match["x"], shapes[match["x"]]
            weights = [match["gain"], match["bias"]] if match.node.op == "onnx::Add" else [match["gain"]]
            fit = all(
                array is not None and array.shape == shape[-1:] for array in map(graph.constant, weights)
            )
            if match.node.kwargs["opset"] < _LAYER_NORM_SINCE:
                match.skip(f"LayerNormalization needs operator set {_LAYER_NORM_SINCE}")
            elif x.dtype == "float64":
                match.skip("LayerNormalization may take its statistics in float32")
            elif shape and fit and _is_layer_norm(match, len(shape)):
                epsilon = number(graph, match["epsilon"])
                _replace(match, shapes, "LayerNormalization", x, *weights, epsilon=epsilon)


def _is_layer_norm(match: Match, rank: int) -> bool:
    graph, squared = match.graph, match["variance"].node.inputs[0].node

    def is_over_last(mean: Node) -> bool:
        return bool(mean.kwargs["keepdims"]) and integers(graph, mean, "axes") in ((-1,), (rank - 1,))

    is_squared = squared.op == "onnx::Mul" or number(graph, squared.inputs[1]) == 2
    has_means = is_over_last(match["mean"].node) and is_over_last(match["variance"].node)
    return is_squared and has_means and number(graph, match["epsilon"]) is not None


def _gelus() -> Iterator[tuple[Pattern, str, dict[str, float]]]:
    """Each spelling, with its `approximate` and the numbers that it must have."""
    gates = [
        (op("Erf", op("Div", "x", "root")), "none", {"root": math.sqrt(2)}),
        (op("Erf", op("Mul", "x", "root")), "none", {"root": math.sqrt(0.5)}),
    ]
    cubes = [(op("Pow", "x", "three"), {"three": 3.0}), (op("Mul", op("Mul", "x", "x"), "x"), {})]
    for cube, power in cubes:
        inner = op("Mul", op("Add", "x", op("Mul", cube, "small")), "root")
        gates.append(
            (op("Tanh", inner), "tanh", {"small": 0.044715, "root": math.sqrt(2 / math.pi), **power})
        )
    for gate, approximate, numbers in gates:
        factors: list[Pattern | str] = ["x", op("Add", gate, "one"), "half"]
        for last in range(3):
            product = op("Mul", op("Mul", *factors[:last], *factors[last + 1 :]), factors[last])
            yield product, approximate, {"one": 1, "half": 0.5, **numbers}


def _join_gelus(graph: Graph, shapes: _Shapes) -> None:
    for pattern, approximate, numbers in _gelus():
        for match in pattern.find(graph):
            if not all(_is_about(graph, match[name], wanted) for name, wanted in numbers.items()):
                continue
            if match.node.kwargs["opset"] < _GELU_SINCE:
                match.skip(f"Gelu needs operator set {_GELU_SINCE}")
            elif shapes[match["x"]] or not any(
                shapes[match[name]] for name in numbers
            ):  # or they add an axis
                _replace(match, shapes, "Gelu", match["x"], approximate=approximate)


def _join_gemms(graph: Graph, shapes: _Shapes) -> None:
    for match in op("Add", op("MatMul", "x", "weight"), "bias").find(graph):
        weight, bias = graph.constant(match["weight"]), graph.constant(match["bias"])
        is_dense = weight is not None and bias is not None and weight.shape[1:] == (bias.size,) == bias.shape
        if is_dense and len(shapes[match["x"]]) == 2 and match["weight"].dtype in ("float32", "float64"):
            _replace(match, shapes, "Gemm", match["x"], match["weight"], match["bias"])
