"""Operators that look categories up, which are numbers or strings."""

from typing import Any

from opserve.base.arrays import STRING, Array, shown
from opserve.base.tables import Table, remembered
from opserve.dialects.onnx.operators.ml.scores import chosen
from opserve.dialects.onnx.operators.ngrams import places_in
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.dialects.onnx.operators.text import holds_text
from opserve.operators.shapes import require
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.taking import take
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np


def _found(x: Tensor, keys: Table, finds_nan: bool = False) -> Tensor:
    """Where each element first is among the keys, or their number if it isn't."""
    kinds = f"its input is {shown(x.dtype)}, and its keys are {shown(keys.array.dtype)}"
    require(holds_text(x) == (keys.array.dtype == STRING), kinds)
    if holds_text(x):
        return apply("np::find_text", x, keys=keys)
    distinct, firsts = np.unique(keys.array, return_index=True)
    dtype = np.result_type(x, distinct)
    found = take(
        as_stand_in(np.append(firsts, len(keys))), places_in(x.astype(dtype), distinct.astype(dtype))
    )
    return np.where(np.isnan(x), firsts[-1], found) if finds_nan and np.isnan(distinct[-1]) else found


@remembered
def _backwards(*, table: Table) -> Table:
    return Table(table.array.ravel()[::-1])


@remembered
def _with_default(*, values: Table, default: Any) -> Table:
    return Table(np.append(values.array, np.array(default, values.array.dtype)))


def _mapped(
    x: Tensor, keys: Table | None, values: Table | None, default: Any, finds_nan: bool = False
) -> Tensor:
    require(bool(keys) and len(keys or ()) == len(values or ()), "it needs keys, and as many values")
    assert keys is not None and values is not None
    return chosen(_found(x, keys, finds_nan), _with_default(values=values, default=default))


@onnx_op("ai.onnx.ml::CategoryMapper", takes_text=True, own_dtype=True)
def category_mapper(
    x: Tensor,
    *,
    cats_int64s: Table,
    cats_strings: Table,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    """Of two equal keys, the last counts."""
    numbers, strings = _backwards(table=cats_int64s), _backwards(table=cats_strings)
    if holds_text(x):
        return _mapped(x, strings, numbers, default_int64)
    return _mapped(x, numbers, strings, default_string)


@onnx_op("ai.onnx.ml::LabelEncoder", takes_text=True, own_dtype=True)
def label_encoder(
    x: Tensor,
    *,
    classes_strings: Table | None = None,
    keys_floats: Table | None = None,
    keys_int64s: Table | None = None,
    keys_strings: Table | None = None,
    keys_tensor: Table | None = None,
    values_floats: Table | None = None,
    values_int64s: Table | None = None,
    values_strings: Table | None = None,
    values_tensor: Table | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    opset: int,
) -> Tensor:
    if classes_strings:  # the first version
        defaults = {"default_int64": default_int64, "default_string": default_string}
        numbers = Table(np.arange(len(classes_strings)))
        return category_mapper(x, cats_int64s=numbers, cats_strings=classes_strings, **defaults)  # type: ignore[arg-type]
    keys = keys_tensor or keys_strings or keys_int64s or keys_floats
    values = values_tensor or values_strings or values_int64s or values_floats
    default = {"T": default_string, "f": default_float}.get(
        values.array.dtype.kind if values else "", default_int64
    )
    return _mapped(x, keys, values, default if default_tensor is None else default_tensor.item(), opset >= 4)


@onnx_op("ai.onnx.ml::OneHotEncoder", takes_text=True, own_dtype=True)
def one_hot_encoder(
    x: Tensor, *, cats_int64s: Table | None = None, cats_strings: Table | None = None, zeros: int = 1
) -> Tensor:
    categories = cats_strings or cats_int64s
    require(bool(categories), "it needs cats_int64s or cats_strings")
    assert categories is not None
    count = len(categories)
    from_end = _found(x if holds_text(x) else x.astype("int64"), _backwards(table=categories))
    if not zeros:
        problem = "a category is unknown, and `zeros` is 0"
        from_end = apply("np::checked", from_end, from_end < count, problem=problem, is_callers=True)
    return (from_end[..., None] == np.arange(count)[::-1]).astype("float32")
