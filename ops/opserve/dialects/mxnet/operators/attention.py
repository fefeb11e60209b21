"""The two products of multi-head attention, on projections that are interleaved head by head.

A projection has shape (time, batch, heads × parts × size). Its parts are, in this order, those of the
queries, keys and values that it holds. Attention maps have shape (batch × heads, query time, key time).
"""

from opserve.base.arrays import Array, widened
from opserve.composites.derived import derived, each_other
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Dim, Shape, exact_quotient, require_rank


def _split(projection: Array, heads: int, parts: int) -> Array:
    """A view of shape (parts, batch × heads, time, size)."""
    time, batch, width = projection.shape
    split = widened(projection).reshape(time, batch * heads, parts, width // (heads * parts))
    return split.transpose(2, 1, 0, 3)


def _split_shape(projection: Shape, name: str, heads: int, parts: int) -> tuple[Dim, Dim, Dim]:
    """The time, the batch and a head's size."""
    require_rank(projection, name, 3)
    time, batch, width = projection
    return time, batch, exact_quotient(width, heads * parts, f"the last dimension of {name}")


def _scaled(x: Array) -> Array:
    return x / x.shape[-1] ** 0.5


@derived("_contrib_div_sqrt_dim", shape="(...,size)->(...,size)")
def div_sqrt_dim(data: Array) -> Array:
    """Divide by the square root of the last dimension."""
    return _scaled(data)


@derived("_contrib_interleaved_matmul_selfatt_qk", reads=["queries_keys_values"])
def selfatt_qk(queries_keys_values: Array, *, heads: Positive) -> Array:
    """Self-attention's scores: `queries @ keys.T / sqrt(size)` for each head."""
    queries, keys, _ = _split(queries_keys_values, heads, 3)
    return _scaled(queries) @ keys.swapaxes(1, 2)


@selfatt_qk.register_shape
def _(queries_keys_values: Shape, *, heads: int) -> Shape:
    time, batch, _ = _split_shape(queries_keys_values, "queries_keys_values", heads, 3)
    return batch * heads, time, time


@derived("_contrib_interleaved_matmul_selfatt_valatt", reads=each_other("queries_keys_values", "attention"))
def selfatt_valatt(
    queries_keys_values: Array, attention: Array, *, heads: Positive, output_shape: Shape
) -> Array:
    """Self-attention's result: `attention @ values` for each head, with the heads side by side."""
    return (attention @ _split(queries_keys_values, heads, 3)[2]).swapaxes(0, 1).reshape(output_shape)


@selfatt_valatt.register_shape
def _(queries_keys_values: Shape, *, heads: int) -> dict[str, Shape]:
    time, batch, size = _split_shape(queries_keys_values, "queries_keys_values", heads, 3)
    return {"attention": (batch * heads, time, time), "output": (time, batch, heads * size)}


@derived("_contrib_interleaved_matmul_encdec_qk", reads=each_other("queries", "keys_values"))
def encdec_qk(queries: Array, keys_values: Array, *, heads: Positive) -> Array:
    """The scores of one sequence's queries against another's keys: `queries @ keys.T / sqrt(size)`."""
    return _scaled(_split(queries, heads, 1)[0]) @ _split(keys_values, heads, 2)[0].swapaxes(1, 2)


@encdec_qk.register_shape
def _(queries: Shape, keys_values: Shape, *, heads: int) -> dict[str, Shape]:
    time, batch, _ = _split_shape(queries, "queries", heads, 1)
    require_rank(keys_values, "keys_values", 3)
    key_time = keys_values[0]
    return {"keys_values": (key_time, batch, 2 * queries[2]), "output": (batch * heads, time, key_time)}


@derived("_contrib_interleaved_matmul_encdec_valatt", reads=each_other("keys_values", "attention"))
def encdec_valatt(keys_values: Array, attention: Array, *, heads: Positive, output_shape: Shape) -> Array:
    """`attention @ values` over another sequence's values, with the heads side by side."""
    return (attention @ _split(keys_values, heads, 2)[1]).swapaxes(0, 1).reshape(output_shape)


@encdec_valatt.register_shape
def _(keys_values: Shape, attention: Shape, *, heads: int) -> dict[str, Shape]:
    key_time, batch, size = _split_shape(keys_values, "keys_values", heads, 2)
    require_rank(attention, "attention", 3)
    time = attention[1]
    return {"attention": (batch * heads, time, key_time), "output": (time, batch, heads * size)}
