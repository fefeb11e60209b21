"""A graph as a table: each node's shapes, parameters and arithmetic."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from opserve.base.arrays import shown as shown_dtype
from opserve.base.specs import is_fixed
from opserve.base.tables import Table
from opserve.graph.graph import Graph
from opserve.graph.inference import infer
from opserve.graph.interface import known_specs, required_inputs
from opserve.graph.nodes import Node, Value
from opserve.operators.kwargs import to_text
from opserve.operators.solver import PartialShape

_size = math.prod
_LONGEST_KWARG = 500


def _inner_product(shapes: list[Any], output: Any, kwargs: dict[str, Any], row_axis: int = 0) -> int:
    return int(_size(output) * shapes[0][row_axis if kwargs["transpose_a"] else -1])


# Multiply-adds, from the inputs' shapes, the output's shape and the kwargs. Other operators count as none.
_PRODUCTS: dict[str, Callable[[list[Any], Any, dict[str, Any]], int]] = {
    "Convolution": lambda shapes, output, _: _size(output) * _size(shapes[1][1:]),
    "Deconvolution": lambda shapes, output, _: _size(shapes[0]) * _size(shapes[1][1:]),
    "FullyConnected": lambda shapes, output, _: _size(output) * shapes[1][1],
    "RNN": lambda shapes, output, _: _size(shapes[0][:2]) * _size(shapes[1]),
    "np::matmul": lambda shapes, output, _: _size(output) * shapes[0][-1],
    "dot": _inner_product,
    "batch_dot": partial(_inner_product, row_axis=-2),
    "_linalg_gemm2": partial(_inner_product, row_axis=-2),
    "_contrib_interleaved_matmul_selfatt_qk": lambda shapes, output, _: _size(shapes[0]) // 3 * output[2],
    "_contrib_interleaved_matmul_selfatt_valatt": lambda shapes, output, _: _size(output) * shapes[1][2],
}


@dataclass
class Port:
    """One of a node's inputs or outputs."""

    role: str  # the operator's name for it
    name: str
    shape: PartialShape | None
    dtype: str | None
    source: int | None  # the row that makes it; None for a parameter


@dataclass
class Row:
    name: str
    op: str
    shapes: list[PartialShape | None]
    parameters: int
    flops: int | None  # None where it depends on unknown sizes
    kwargs: dict[str, str]
    inputs: list[Port]
    outputs: list[Port]


@dataclass
class Summary:
    nodes: list[Row]
    parameters: int
    flops: int | None
    inputs: list[str]
    outputs: list[str]
    constraints: list[str]
    missing_ops: list[str]


def summarize(graph: Graph, shapes: Mapping[str, Any]) -> Summary:
    nodes = graph.nodes
    inferred = infer(nodes, known_specs(graph, shapes))
    shown = [node for node in nodes if graph.constant(node.outputs[0]) is None]
    places = {node: place for place, node in enumerate(shown)}

    def port(role: str, value: Value) -> Port:
        spec = inferred.specs[value]
        dtype = None if spec.dtype is None else shown_dtype(spec.dtype)
        return Port(role, value.name, spec.shape, dtype, places.get(value.node))

    def row(node: Node) -> Row:
        inputs = [inferred.specs[value].shape for value in node.inputs]
        outputs = [inferred.specs[value].shape for value in node.outputs]
        weights = sum(array.size for value in node.inputs if (array := graph.constant(value)) is not None)
        calls: list[Any] = [(node.op, node.kwargs, inputs, outputs[0])]
        if node in inferred.expansions:
            steps = inferred.expansions[node].steps
            calls = [
                (x.call.operator.name, x.call.kwargs, [y.shape for y in x.reads], x.outputs[0].shape)
                for x in steps
            ]
        products = [call for call in calls if call[0] in _PRODUCTS]
        flops = None
        if all(is_fixed(shape) for _, _, given, result in products for shape in (*given, result)):
            flops = sum(2 * _PRODUCTS[op](given, result, kwargs) for op, kwargs, given, result in products)
        return Row(
            node.name,
            "input" if node.is_variable else node.shown_op,
            outputs,
            weights,
            flops,
            {key: _shown_kwarg(value) for key, value in node.kwargs.items() if key != "op_type"},
            [port(role, value) for role, value in node.roles()],
            [port("output" if node.is_variable else value.role, value) for value in node.outputs],
        )

    rows = [*map(row, shown)]
    total = None if any(row.flops is None for row in rows) else sum(row.flops or 0 for row in rows)
    parameters = sum(array.size for array in graph.parameters().values())
    inputs = list(required_inputs(graph))
    return Summary(
        rows, parameters, total, inputs, graph.output_names, inferred.constraints, graph.missing_ops
    )


def _shown_kwarg(value: Any) -> str:
    if isinstance(value, Graph):
        return f"a graph of {sum(not node.is_variable for node in value.nodes):,} nodes"
    text = repr(value) if isinstance(value, Table) else to_text(value)
    return text if len(text) <= _LONGEST_KWARG else f"{text[:_LONGEST_KWARG]}…"
