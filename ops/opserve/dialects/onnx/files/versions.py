"""A node in a later operator set than its own: what each version of the standard changed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from opserve.base.specs import Spec
from opserve.dialects.onnx.operators.arithmetic import LARGEST_FLOAT
from opserve.dialects.onnx.operators.operator import OLDEST_OPSET


class NoLaterForm(Exception):
    """The later version can't say the same, so the node must be written in terms of others."""


@dataclass
class Draft:
    """A node about to be written. An input is a name, a constant, or the first output of another draft."""

    op_type: str
    inputs: list[Any]
    attributes: dict[str, Any] = field(default_factory=dict)
    output_count: int = 1
    known: Callable[[int], Any] = lambda place: Spec(None, None)  # an input's array if constant, or its spec
    domain: str = ""

    def put(self, place: int, value: Any) -> None:
        """Unless it has that input, which wins over an attribute."""
        self.inputs += [""] * (place + 1 - len(self.inputs))
        self.inputs[place] = self.inputs[place] or value


Change = Callable[[Draft], Draft | None]  # edits the draft, and may give another that ends in its results


def _as_inputs(*names: str) -> Change:
    """These attributes became the inputs after the first."""

    def change(node: Draft) -> None:
        for place, name in enumerate(names, 1):
            value = node.attributes.pop(name, None)
            if isinstance(value, float):
                number = np.array(value, "float32")
                is_single = node.known(0).dtype == "float32"
                node.put(place, number if is_single else Draft("CastLike", [number, node.inputs[0]]))
            elif value is not None:
                node.put(place, np.array(value, "float32" if name == "scales" else "int64", ndmin=1))

    return change


def _stating(**defaults: Any) -> Change:
    """What was implied must now be said."""
    return lambda node: node.attributes.update(defaults | node.attributes)


def _unless(is_lost: Callable[[Draft], Any], dropping: str = "") -> Change:
    def change(node: Draft) -> None:
        if is_lost(node):
            raise NoLaterForm
        node.attributes.pop(dropping, None)

    return change


def _on_integers(node: Draft) -> bool:
    return (dtype := node.known(0).dtype) is not None and dtype.kind != "f"


def _dft_axis(node: Draft) -> None:
    if "axis" in node.attributes:
        node.put(2, np.array(node.attributes.pop("axis"), "int64"))


def _grid_modes(node: Draft) -> None:
    if "mode" in node.attributes:
        node.attributes["mode"] = node.attributes["mode"].removeprefix("bi")


def _even_split(node: Draft) -> None:
    if not any(not isinstance(x, str) or x for x in node.inputs[1:]):
        node.attributes.setdefault("num_outputs", node.output_count)


def _scatter(node: Draft) -> None:
    node.op_type = "ScatterElements"


def _resize(node: Draft) -> None:
    """The nearest pixel was the one below where an axis grows, and the one above where it shrinks."""
    if len(node.inputs) != 2:
        raise NoLaterForm
    (data, scales), mode = node.inputs, node.attributes.get("mode", "nearest").removeprefix("bi")
    known = node.known(1) if node.op_type == "Resize" else np.ones(1)  # Upsample never shrinks
    only_grows = isinstance(known, np.ndarray) and (known >= 1).all()
    node.op_type, node.inputs = "Resize", [data, "", scales]
    node.attributes = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if mode == "nearest" and not only_grows:
        smaller, larger = (Draft(bound, [scales, np.ones((), "float32")]) for bound in ("Min", "Max"))
        shrunk = Draft("Resize", [data, "", smaller], node.attributes | {"nearest_mode": "ceil"})
        node.inputs = [shrunk, "", larger]


def _one_hot(node: Draft) -> None:
    """A negative index was out of range."""
    indices = Draft("Cast", node.inputs[:1], {"to": onnx.TensorProto.INT64})
    is_negative = Draft("Less", [indices, np.array(0, "int64")])
    node.inputs[0] = Draft("Where", [is_negative, np.array(2**31 - 1, "int64"), indices])


def _on_matrix(node: Draft) -> Draft | None:
    """All axes from `axis` on counted as one."""
    data, axis = node.inputs[0], node.attributes.get("axis", 1)
    node.attributes["axis"] = -1
    if axis in (-1, len(node.known(0).shape or ()) - 1):
        return None
    node.inputs[0] = Draft("Flatten", [data], {"axis": axis})
    return Draft("Reshape", [node, Draft("Shape", [data])], {"allowzero": 1})


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# The versions in which the same node came to mean something else.
_MEANINGS: dict[str, dict[int, Change]] = {
    "BatchNormalization": {14: _unless(lambda node: node.output_count > 1)},
    "Clip": {11: _stating(min=-LARGEST_FLOAT, max=LARGEST_FLOAT)},
    "DFT": {20: _stating(axis=1)},
    "Dropout": {10: _unless(lambda node: node.output_count > 1)},  # the mask became boolean
    "Erf": {13: _unless(_on_integers)},
    "GroupNormalization": {21: _unless(lambda node: True)},  # a scale for each channel
    "HammingWindow": {29: _stating(alpha=25 / 46, beta=21 / 46)},
    "MeanVarianceNormalization": {13: _stating(axes=(0, 2, 3))},  # ONNX's checker loses the default
    "OneHot": {11: _one_hot},
    "Resize": {11: _resize},
    "RoiAlign": {16: _stating(coordinate_transformation_mode="output_half_pixel")},
    "Scan": {9: _unless(lambda node: True)},  # no batch axis
    **{name: {13: _on_matrix} for name in ("Hardmax", "LogSoftmax", "Softmax")},
    **{name: {28: _unless(_on_integers)} for name in ("ReduceLogSum", "ReduceLogSumExp")},
}
# The versions in which a spelling was retired. We run the old one in any version, so any node may have it.
_SPELLINGS: dict[str, dict[int, Change]] = {
    "BatchNormalization": {9: _unless(lambda node: node.attributes.get("spatial") == 0, dropping="spatial")},
    "Clip": {11: _as_inputs("min", "max")},
    "DFT": {20: _dft_axis},
    "Dropout": {12: _as_inputs("ratio")},
    "GridSample": {20: _grid_modes},
    "Pad": {11: _as_inputs("pads", "value")},
    "ReduceSum": {13: _as_inputs("axes")},
    "Resize": {13: _unless(lambda node: "tf_half_pixel_for_nn" in node.attributes.values())},
    "Scatter": {11: _scatter},
    "Slice": {10: _as_inputs("starts", "ends", "axes")},
    "Split": {13: _as_inputs("split"), 18: _even_split},
    "Squeeze": {13: _as_inputs("axes")},
    "TopK": {10: _as_inputs("k")},
    "Unsqueeze": {13: _as_inputs("axes")},
    "Upsample": {9: _as_inputs("scales"), 10: _resize},
    **{f"Reduce{name}": {18: _as_inputs("axes")} for name in _REDUCTIONS},
}
# Outside the standard domain: the last version up to which an operator only gained attributes.
_EXTENDED_UNTIL = {"ai.onnx.ml::TreeEnsembleClassifier": 4, "ai.onnx.ml::TreeEnsembleRegressor": 4}


def raised(node: Draft, old: int, new: int) -> Draft:
    """The draft for operator set `new`, which is 18 or later, with its meaning in `old`; or NoLaterForm."""
    if old > new and not is_same_between(node.op_type, old, new):
        raise NoLaterForm
    changes = [change for since, change in _MEANINGS.get(node.op_type, {}).items() if old < since <= new]
    changes += [change for since, change in _SPELLINGS.get(node.op_type, {}).items() if since <= new]
    result = node
    for change in changes:
        result = change(node) or result
    if old != new and not (schema_of(node.op_type, new) and is_spelled_for(node, new)):
        raise NoLaterForm
    return result


def is_same_between(op_type: str, old: int, new: int, domain: str = "") -> bool:
    """Whether every node of this type that is valid in set `old` stands as it is in `new`."""
    if old == new or (not domain and OLDEST_OPSET <= old < new):
        changed = [*_MEANINGS.get(op_type, ()), *_SPELLINGS.get(op_type, ())]
        return not any(old < since <= new for since in changed)
    if not domain and old < OLDEST_OPSET < new:
        return is_same_between(op_type, old, OLDEST_OPSET) and is_same_between(op_type, OLDEST_OPSET, new)
    if old < new <= _EXTENDED_UNTIL.get(f"{domain}::{op_type}", 0):
        return True
    first, second = (schema_of(op_type, version, domain) for version in (old, new))
    return bool(first and second and first.since_version == second.since_version)


def is_spelled_for(node: Draft, opset: int) -> bool:
    """False if the standard has retired the operator, or lacks one of these attributes."""
    schema = schema_of(node.op_type, opset, node.domain)
    return schema is None or (not schema.deprecated and node.attributes.keys() <= schema.attributes.keys())


def schema_of(op_type: str, opset: int, domain: str = "") -> Any:
    """None if the installed ONNX doesn't know the operator in that set."""
    is_known = 0 < opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(op_type, opset, domain)
    return onnx.defs.get_schema(op_type, opset, domain) if is_known else None
