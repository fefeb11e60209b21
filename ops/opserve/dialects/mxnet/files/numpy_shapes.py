"""Files written under NumPy's rules for shapes, where `()` is 0-d, 0 is empty and -1 is unknown.

A few classic operators mean something else there. They are read as the operator that always means that,
so no node depends on which kind of file it came from.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from opserve.base.errors import InvalidInput
from opserve.operators.kwargs import Kwarg

ATTRIBUTE = "is_np_shape"

_SHAPE = Kwarg.of("shape", tuple[int, ...], None)
_SQUEEZES = Kwarg.of("squeeze_axis", bool, False)
_FILLS = {f"_{name}": f"_npi_{name}" for name in ("zeros", "ones", "full")}


def are_stated(attrs: Any) -> bool:
    return isinstance(attrs, Mapping) and attrs.get(ATTRIBUTE) in (["int", 1], ("int", 1))


def respelled(op: str, kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    with suppress(InvalidInput):  # the operator will say what is wrong
        if op in _FILLS or op in _FILLS.values():
            classic = op.removeprefix("_npi")
            shape = _SHAPE.parse(kwargs.get("shape", None if classic == "_full" else ()))
            if shape is None or -1 in shape:  # only the classic ones infer sizes from their use
                return classic, kwargs
            return _FILLS[classic] if not shape or 0 in shape else op, kwargs
        if op in ("_linalg_det", "_linalg_slogdet"):
            return op.replace("_linalg", "_npi"), kwargs
        if op == "Reshape" and "target_shape" not in kwargs and _SHAPE.parse(kwargs.get("shape")) == ():
            return "_np_reshape", {"newshape": ()}
        if op in ("SliceChannel", "_split_v2") and _SQUEEZES.parse(kwargs.get("squeeze_axis", False)):
            parts = {"sections" if key == "num_outputs" else key: value for key, value in kwargs.items()}
            if str(parts.get("sections")) != "1":  # the one output would change its name
                return "_npi_split", {"indices": (), **parts}
    return op, kwargs
