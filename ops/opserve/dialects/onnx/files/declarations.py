"""What the writer knows of each value: what is inferred, and past that what the file declared."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from opserve.base.specs import Spec, fits
from opserve.dialects.onnx.files.reading import OUTPUT_TYPES
from opserve.dialects.onnx.files.tensors import from_text
from opserve.dialects.onnx.operators.operator import ELEMENT_TYPES
from opserve.expr.algebra import substitute
from opserve.expr.nodes import PrimExpr, Var, variables
from opserve.graph.inference import Inference, declared_spec, infer
from opserve.graph.nodes import ONNX_INPUT, Node, Value
from opserve.operators.shapes import Hole
from opserve.operators.solver import plain
from opserve.program.form import Symbol


class Aliases:
    """Nothing holds two axes with one name to one size, so each gets its own while the graph is written."""

    def __init__(self) -> None:
        self._seen: set[Var] = set()
        self._meanings: dict[str, PrimExpr] = {}

    def apart(self, spec: Spec) -> Spec:
        return Spec(spec.shape and tuple(map(self._alias, spec.shape)), spec.dtype)

    def as_named(self, spec: Spec) -> Spec:
        sizes = (
            plain(substitute(x, self._meanings)) if isinstance(x, PrimExpr) else x for x in spec.shape or ()
        )
        return Spec(spec.shape and tuple(sizes), spec.dtype)

    def _alias(self, size: Any) -> Any:
        names = set(variables(size)) if isinstance(size, PrimExpr) else set()
        if self._seen.isdisjoint(names):
            self._seen |= names
            return size
        self._meanings[alias := f"_alias{len(self._meanings)}"] = size
        return Var(alias)


def infer_for_file(
    nodes: Sequence[Node], given: Mapping[str, Any], fixed: Mapping[str, Any], outputs: Mapping[str, Any]
) -> Inference:
    """`outputs` are the file's declarations by name, which outlast the nodes that a pass replaces."""
    inferred = infer(nodes, given, fixed=fixed)
    declared: dict[Value, Spec] = {}
    for node in nodes:
        unknown = [value for value in node.outputs if inferred.specs[value].shape is None]
        own = (
            {info.name: info for info in output_types(node, [x.name for x in node.outputs])}
            if unknown
            else {}
        )
        declared |= {x: rank_only(info) for x in unknown if (info := own.get(x.name, outputs.get(x.name)))}
    if ranks := _with_open_sizes(declared):
        inferred = infer(nodes, given, fixed=fixed, earlier=ranks)
    # Callers may replace a default. So no size may depend on one, though ranks do.
    defaults = {
        x.name: as_declared(x, fixed[x.name]) for x in nodes if ONNX_INPUT in x.attrs and x.name in fixed
    }
    if not defaults:
        return inferred
    fixed = {name: array for name, array in fixed.items() if name not in defaults}
    return infer(nodes, {**given, **defaults}, fixed=fixed, earlier=_with_open_sizes(inferred.specs))


def _with_open_sizes(specs: Mapping[Value, Spec]) -> dict[Value, Symbol]:
    return {
        value: Symbol(tuple(Hole() for _ in shape), dtype)
        for value, (shape, dtype) in specs.items()
        if shape is not None and dtype is not None and not value.node.is_variable
    }


def rank_only(info: Any) -> Spec:
    """Nothing holds a value to its declared sizes, and those of a loop's may change from step to step."""
    tensor = info.type.tensor_type
    dtype = ELEMENT_TYPES.get(tensor.elem_type)
    return Spec(
        (None,) * len(tensor.shape.dim) if tensor.HasField("shape") and dtype is not None else None, dtype
    )


def as_declared(variable: Node, default: Any) -> Spec:
    """What callers may give in a default's place. The default itself may have been edited."""
    shape = declared_spec(variable).shape
    holds = shape is not None and fits(default.shape, tuple(x if isinstance(x, int) else None for x in shape))
    return Spec(shape if holds else default.shape, default.dtype)


def container_type(value: Value) -> Any:
    """What its file declared of a value that isn't a tensor there, as ZipMap's isn't. Else None."""
    infos = output_types(value.node, [x.name for x in value.node.outputs])
    return next((x for x in infos if x.name == value.name and not x.type.HasField("tensor_type")), None)


def output_types(node: Node, names: Sequence[str]) -> list[Any]:
    """What its file declared of its outputs, less their sizes, since it may have other inputs now."""
    declared = from_text(onnx.GraphProto, node.attrs.get(OUTPUT_TYPES, "")).output
    for info, name in zip(declared, names, strict=False):
        info.name = name
        for dim in info.type.tensor_type.shape.dim:
            dim.Clear()
    return [info for info in declared if info.HasField("type")]
