"""Joining tensors along an axis."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from opserve.base.arrays import Array, Namespace
from opserve.base.errors import ShapeMismatch
from opserve.operators.batch import along
from opserve.operators.builtin import builtin
from opserve.operators.own import Traits
from opserve.operators.shapes import (
    Hole,
    Shape,
    merge,
    normalize_axis,
    show,
    with_dim,
)
from opserve.primitives.slices import on_axis


def cut(data: Array, axis: int, sizes: Sequence[int], start: int = 0) -> list[Array]:
    return [data[on_axis(axis, *bounds)] for bounds in pairwise(accumulate(sizes, initial=start))]


def common_shape(shapes: Sequence[Shape], but: int | None = None) -> Shape:
    """What the shapes must all be, leaving out the axis `but`."""
    common, *others = (shape if but is None else with_dim(shape, but) for shape in shapes)
    for shape, other in zip(shapes[1:], others, strict=True):
        merged = merge(common, other) if len(shape) == len(shapes[0]) else None
        if merged is None:
            wanted = "the same shape" if but is None else f"the same shape apart from axis {but}"
            raise ShapeMismatch(f"the inputs must have {wanted}, got {show(shapes[0])} and {show(shape)}")
        common = merged
    return common


def _concat(*args: Array, dim: int = 1, xp: Namespace) -> Array:
    """Join the inputs end to end along the axis `dim`."""
    return xp.concatenate(args, dim)


def _concat_shape(*args: Shape | None, dim: int) -> dict[str, Shape]:
    known = [shape for shape in args if shape is not None]
    if not known:
        return {}
    axis = normalize_axis(dim, len(known[0]), "dim")
    common = common_shape(known, but=axis)
    sizes = [Hole() if shape is None else shape[axis] for shape in args]
    # A sum of holes would be as unknown as one, and could grow past the limit on expressions.
    total = sum(sizes) if len(known) == len(args) else Hole()
    named = {f"arg{index}": size for index, size in enumerate(sizes)} | {"output": total}
    return {name: (*common[:axis], size, *common[axis:]) for name, size in named.items()}


def _concat_backward(grad: Array, args_shape: list[tuple[int, ...]], *, dim: int) -> list[Array]:
    return cut(grad, dim, [shape[dim] for shape in args_shape])


# Gluon packs an RNN's weights with the second. It keeps its name, since MXNet infers its shapes differently.
for _name, _aliases in ("Concat", ["concat"]), ("_rnn_param_concat", []):
    _operator = builtin(
        _name,
        aliases=_aliases,
        accepts="anything",
        traits=Traits(moves="copy"),
        maps=along("dim"),
        identity_when=lambda num_args: num_args == 1,
        keeps_rows=lambda *args, dim: dim % len(args[0]) != 0,
    )(_concat)
    _operator.register_shape(_concat_shape)
    _operator.register_backward(_concat_backward)
