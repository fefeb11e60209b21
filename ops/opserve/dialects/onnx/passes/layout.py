"""Identities, reshapes and padding."""

from typing import Any

import numpy as np

from opserve.dialects.onnx.passes.editing import add_beside, attributes, integers, onnx_pattern
from opserve.expr.nodes import PrimExpr
from opserve.graph.graph import Graph
from opserve.graph.nodes import Node, Value
from opserve.operators.shapes import Shape
from opserve.passes.known import Known
from opserve.passes.pattern import replace_node

_NEUTRAL = {"onnx::Add": 0, "onnx::Sub": 0, "onnx::Mul": 1, "onnx::Div": 1, "onnx::Pow": 1}


def simplify_onnx(graph: Graph) -> None:
    if any(node.op.startswith("onnx::") for node in graph.nodes):
        known = Known(graph)
        for node in reversed(graph.nodes):  # so that a node's inputs are still those that are known
            if node.inputs and node.op.startswith("onnx::") and known.expansion(node):
                _simplify_node(graph, node, known)
        _pad_in_convolution(graph)


def _simplify_node(graph: Graph, node: Node, known: Known) -> None:
    if any(map(graph.is_used, node.outputs[1:])):
        return
    if (same := _passed_on(graph, node, known)) is not None:
        replace_node(graph, node, [same])
    elif _only_reshapes(node, known):
        _shorten_reshape(graph, node, known)


def _passed_on(graph: Graph, node: Node, known: Known) -> Value | None:
    """The input that is the node's output too, if there is one."""
    expansion, shape = known.expansion(node), known.shape(node.outputs[0])
    assert expansion is not None
    if expansion.outputs and expansion.outputs[0] is expansion.inputs[0] and not expansion.wanted:
        return node.inputs[0]
    if node.op in _NEUTRAL:
        for kept, other in [node.inputs, node.inputs[::-1]][: 1 + node.traits.commutative]:
            array = graph.constant(other)
            is_neutral = array is not None and (array == _NEUTRAL[node.op]).all()
            if is_neutral and shape is not None and known.shape(kept) == shape:
                return kept
    return None


def _only_reshapes(node: Node, known: Known) -> bool:
    expansion = known.expansion(node)
    if expansion is None or expansion.outputs is None or expansion.wanted or len(node.outputs) > 1:
        return False
    symbol = expansion.outputs[0]
    while (
        symbol is not expansion.inputs[0] and symbol.source and symbol.source.call.traits.moves == "reshape"
    ):
        symbol = symbol.source.reads[0]
    return symbol is expansion.inputs[0] and node.op != "onnx::Expand"


def _shorten_reshape(graph: Graph, node: Node, known: Known) -> None:
    """One Reshape by a constant, in place of a chain of them or of the arithmetic that gave its shape."""
    sources = [node.inputs[0]]
    while _only_reshapes(sources[-1].node, known):
        sources.append(sources[-1].node.inputs[0])
    is_computed = any(graph.constant(value) is None for value in node.inputs[1:])
    for source in reversed(sources if is_computed else sources[1:]):
        before, after = known.shape(source), known.shape(node.outputs[0])
        if before == after:
            replace_node(graph, node, [source])
            return
        spelled = _spelled(before, after)
        if spelled is not None and (
            not {0, -1} <= set(spelled) or _leaves_open(node, spelled.index(-1), known)
        ):
            replace_node(
                graph, node, [add_beside(graph, node, "Reshape", source, np.array(spelled, "int64"))]
            )
            return


def _leaves_open(node: Node, axis: int, known: Known) -> bool:
    """Whether it has -1 for that axis already. Beside a size that is 0, a new -1 would fail."""
    sizes = known.contents(node.inputs[1]) if node.op == "onnx::Reshape" else None
    return sizes is not None and sizes.flat[axis] == -1


def _spelled(before: Shape | None, after: Shape | None) -> list[Any] | None:
    """A shape in Reshape's own terms: 0 keeps a size, and one -1 takes what is left."""
    if before is None or after is None or 0 in (*before, *after):
        return None
    kept = (
        isinstance(size, PrimExpr) and before[axis : axis + 1] == (size,) for axis, size in enumerate(after)
    )
    spelled = [
        0 if is_kept else size if isinstance(size, int) else -1
        for size, is_kept in zip(after, kept, strict=True)
    ]
    return spelled if spelled.count(-1) <= 1 else None


def _pad_in_convolution(graph: Graph) -> None:
    for match in onnx_pattern("Conv", onnx_pattern("Pad", "x", name="padded", shared=True)).find(graph):
        pad, layer = match["padded"].node, match.node
        widths, others = integers(graph, pad, "pads"), [graph.constant(value) for value in pad.inputs[2:]]
        is_zero = not pad.kwargs.get("value") and all(x is not None and not x.any() for x in others)
        if widths is None or pad.kwargs["mode"] != "constant" or not is_zero or "axes" in dict(pad.roles()):
            match.skip("the Pad before it isn't known to pad with zeros")
            continue
        before, after = np.split(np.array(widths), 2)
        if min(widths) < 0 or before[:2].any() or after[:2].any() or layer.kwargs["auto_pad"] != "NOTSET":
            match.skip("the Pad before it isn't of the spatial axes alone, or it has auto_pad")
            continue
        total = np.concatenate([before[2:], after[2:]]) + (layer.kwargs["pads"] or 0)
        match.replace(
            add_beside(
                graph, layer, "Conv", match["x"], *layer.inputs[1:], **attributes(layer) | {"pads": total}
            )
        )
