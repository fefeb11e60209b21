"""Local rewrites that keep values and gradients."""

from typing import Any

from opserve.base.arrays import DTYPES, FLOAT32, DType
from opserve.dialects.onnx.passes.layout import simplify_onnx
from opserve.graph.graph import Graph
from opserve.graph.inference import declared_spec
from opserve.graph.nodes import Value
from opserve.passes.custom import builtin_pass
from opserve.passes.pattern import Pattern, replace_node
from opserve.primitives.layers.windows import is_channels_last


@builtin_pass
def simplify(graph: Graph) -> None:
    """Remove identities, merge chains of reshapes and of transposes, and move Pad into Convolution."""
    for rewrite in _drop_identities, _merge_reshapes, simplify_onnx, _merge_transposes, _pad_in_convolution:
        rewrite(graph)


def _drop_identities(graph: Graph) -> None:
    for node in graph.nodes:
        if node.call and node.call.own.is_identity(node.call.env):
            if all(node.call.infer_dtypes([dtype]) == [dtype] for dtype in _possible_dtypes(node.inputs[0])):
                replace_node(graph, node, node.inputs[:1])
            else:
                graph.skipped.append((node.name, "it may change the dtype"))
    for match in Pattern("Cast", "x").find(graph):
        if match["x"].dtype is not None and match["x"].dtype == match.node.kwargs["dtype"]:
            match.replace(match["x"])


def _possible_dtypes(value: Value) -> list[DType]:
    """One of each kind that it may be. An input is boolean only if it says so."""
    if value.dtype is not None:
        return [value.dtype]
    may_be_bool = not value.node.is_variable or declared_spec(value.node).dtype == "bool"
    return [FLOAT32, DTYPES["int32"], *[DTYPES["bool"]] * may_be_bool]


def _merge_reshapes(graph: Graph) -> None:
    for match in Pattern("Reshape", "reshaped").find(graph):
        shape, earlier = match.node.kwargs["shape"], match["reshaped"].node
        if earlier.traits.moves != "reshape":
            continue
        if shape and all(dim > 0 or dim == -1 for dim in shape):
            match.replace(graph.add("Reshape", earlier.inputs[0], shape=shape))
        else:
            match.skip("its shape is given in terms of its input's dimensions")
    for match in Pattern("Flatten", Pattern("Flatten", name="flat", shared=True)).find(graph):
        match.replace(match["flat"])


def _merge_transposes(graph: Graph) -> None:
    for op, order in ("transpose", "axes"), ("onnx::Transpose", "perm"):
        for match in Pattern(op, Pattern(op, "x", name="inner", shared=True)).find(graph):
            first, second = match["inner"].node.kwargs[order], match.node.kwargs[order]
            reverse = range(len(first or second or ()))[::-1]  # what a transpose without an order does
            axes = [(first or reverse)[axis] % len(reverse) for axis in second or reverse]
            opset = {name: x for name, x in match.node.kwargs.items() if name == "opset"}
            kwargs: dict[str, Any] = {order: axes, **opset}
            match.replace(match["x"] if axes == sorted(axes) else graph.add(op, match["x"], **kwargs))
    for match in Pattern("transpose", "x").find(graph):
        axes = match.node.kwargs["axes"]
        if axes and all(axis % len(axes) == place for place, axis in enumerate(axes)):
            match.replace(match["x"])


def _pad_in_convolution(graph: Graph) -> None:
    for match in Pattern("Convolution", Pattern("Pad", "x", name="padded", shared=True)).find(graph):
        pad, kwargs = match["padded"].node.kwargs, match.node.kwargs
        before, after = pad["pad_width"][::2], pad["pad_width"][1::2]
        if pad["mode"] != "constant" or pad["constant_value"] != 0:
            match.skip("the Pad before it doesn't pad with zeros")
        elif before != after or any(before[:2]) or is_channels_last(kwargs["layout"]):
            match.skip("the Pad before it isn't the same on both sides of each spatial axis")
        else:
            own = kwargs["pad"] or [0] * len(before[2:])
            total = [outer + inner for outer, inner in zip(before[2:], own, strict=True)]
            kwargs = {**kwargs, "pad": total}
            match.replace(graph.add("Convolution", match["x"], *match.node.inputs[1:], **kwargs))
