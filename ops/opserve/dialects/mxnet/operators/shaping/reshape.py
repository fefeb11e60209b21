"""The same elements in the same order, under another shape."""

from collections import Counter
from collections.abc import Mapping, Sequence

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput, ShapeMismatch
from opserve.composites.derived import derived
from opserve.operators.own import Traits
from opserve.operators.shapes import (
    Dim,
    Shape,
    exact_quotient,
    normalize_axis,
    product,
    require_rank,
    same,
    show,
)

_INFER = -1
_CODES = {0: "copy", -2: "copy the rest", -3: "merge", -4: "split"}


def _fit(source: Shape, wanted: Sequence[Dim | None], factors: Counter[Dim] | None = None) -> Shape:
    """A shape with as many elements as `source`. One of the wanted dimensions may be None, to be inferred.

    `factors` are the source's dimensions, where some are known to split further.
    """
    given = [dim for dim in wanted if dim is not None]
    if len(wanted) - len(given) > 1:
        raise InvalidInput(f"only one dimension can be inferred, got {show(wanted)}")
    # Cancelling what both sides share keeps formulas short, and lets an empty batch through.
    have, need = factors or Counter(source), Counter(given)
    left, right = product((have - need).elements()), product((need - have).elements())
    try:
        if None in wanted:
            inferred = exact_quotient(left, right, "the size")
            return tuple(inferred if dim is None else dim for dim in wanted)
        if 0 not in have & need:
            same(left, right, "the sizes")
    except ShapeMismatch:
        raise ShapeMismatch(f"the elements of shape {show(source)} don't fill shape {show(wanted)}") from None
    return tuple(given)


def decoded(
    codes: Sequence[int], meanings: Mapping[int, str], source: Shape, reverse: bool, name: str
) -> Shape:
    """The shape that the kwarg `name` stands for. Its codes walk along the source's dimensions."""
    order = -1 if reverse else 1
    pending, unused, factors = iter(codes[::order]), iter(source[::order]), Counter(source)
    dims: list[Dim | None] = []

    def use() -> Dim:
        if (dim := next(unused, None)) is None:
            raise ShapeMismatch(f"{name} refers to more dimensions than the {len(source)} that data has")
        return dim

    for code in pending:
        match meanings.get(code):
            case "copy":
                dims.append(use())
            case "skip":
                same(use(), 1, f"a dimension that {code} skips, and 1,")
            case "copy the rest":
                dims += unused
            case "merge":
                dims.append(product([use(), use()]))
            case "split":
                whole, sizes = use(), (next(pending, 0), next(pending, 0))
                if not all(size > 0 or size == _INFER for size in sizes):
                    raise InvalidInput(
                        f"{code} in {name} must be followed by two positive sizes, of which one may be -1"
                    )
                dims += (parts := _fit((whole,), [None if size == _INFER else size for size in sizes]))
                factors[whole] -= 1
                factors.update(parts)
            case _ if code >= _INFER:
                dims.append(None if code == _INFER else code)
                next(unused, None)
            case _:
                known = f"{max(_INFER, *meanings)} to {min(meanings)}"
                raise InvalidInput(f"{name} takes sizes and the codes {known}, got {code}")
    return _fit(source, dims[::order], factors)


@derived(
    "Reshape",
    traits=Traits(moves="reshape"),
    aliases=["reshape"],
    accepts="anything",
    differs="A -1 that comes after a -4 or -2 is inferred where it stands; MXNet puts it on another axis.",
)
def reshape(
    data: Array,
    *,
    shape: tuple[int, ...] = (),
    reverse: bool = False,
    target_shape: tuple[int, ...] = (),
    keep_highest: bool = False,
    output_shape: Shape,
) -> Array:
    """Give the elements a new shape.

    Besides sizes, `shape` takes codes, which walk along the input's dimensions (from the right, with
    `reverse`): 0 copies one, -1 stands for whatever is left over, -2 copies all that remain, -3 merges two,
    and -4 splits one into the two sizes that follow.

    Old files have `target_shape` instead, where 0 is inferred and `keep_highest` keeps the first dimension.
    """
    return data.reshape(output_shape)


@reshape.register_shape
def _(
    data: Shape, *, shape: tuple[int, ...], reverse: bool, target_shape: tuple[int, ...], keep_highest: bool
) -> Shape:
    if shape:
        return decoded(shape, _CODES, data, reverse, "shape")
    if not target_shape:
        raise InvalidInput("kwarg 'shape' must have at least one dimension")
    kept = data[:1] if keep_highest else ()
    return _fit(data, [*kept, *(size if size > 0 else None for size in target_shape[len(kept) :])])


@derived("Flatten", traits=Traits(moves="reshape"), aliases=["flatten"], accepts="anything")
def flatten(data: Array, *, output_shape: Shape) -> Array:
    """Merge all axes after the first."""
    return data.reshape(output_shape)


@flatten.register_shape
def _(data: Shape) -> Shape:
    require_rank(data, "data", at_least=1)
    return data[0], product(data[1:])


@derived("expand_dims", traits=Traits(moves="reshape"), accepts="anything")
def expand_dims(data: Array, *, axis: int, output_shape: Shape) -> Array:
    """Insert an axis of size 1, which is `axis` of the result."""
    return data.reshape(output_shape)


@expand_dims.register_shape
def _(data: Shape, *, axis: int) -> Shape:
    axis = normalize_axis(axis, len(data) + 1)
    return *data[:axis], 1, *data[axis:]


@derived("squeeze", traits=Traits(moves="reshape"), accepts="anything")
def squeeze(data: Array, *, axis: tuple[int, ...] | None = None, output_shape: Shape) -> Array:
    """Remove the given axes of size 1, or all of them. If none is left, the shape is (1,)."""
    return data.reshape(output_shape)


@squeeze.register_shape
def _(data: Shape, *, axis: tuple[int, ...] | None) -> Shape | None:
    if axis is None:
        if not all(isinstance(dim, int) for dim in data):
            return None  # even the rank depends on which of the names are 1
        return tuple(dim for dim in data if dim != 1) or (1,)
    removed = {normalize_axis(each, len(data)) for each in axis}
    for each in removed:
        same(data[each], 1, f"the size of axis {each} and 1")
    return tuple(dim for each, dim in enumerate(data) if each not in removed) or (1,)


@derived(
    "reshape_like", traits=Traits(moves="reshape", shapes_only_from=1), accepts="anything", mixed=["rhs"]
)
def reshape_like(
    lhs: Array,
    rhs: Array,
    *,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
    output_shape: Shape,
) -> Array:
    """Reshape `lhs` to the shape of `rhs`, or a range of its axes to a range of `rhs`'s."""
    return lhs.reshape(output_shape)


def _axis_range(name: str, begin: int | None, end: int | None, rank: int) -> tuple[int, int]:
    first, last, _ = slice(begin, end).indices(rank)
    if first > last or max(abs(begin or 0), abs(end or 0)) > rank:
        raise InvalidInput(f"{name}_begin {begin} to {name}_end {end} is no range of {rank} dimension(s)")
    return first, last


@reshape_like.register_shape
def _(
    lhs: Shape,
    rhs: Shape,
    *,
    lhs_begin: int | None,
    lhs_end: int | None,
    rhs_begin: int | None,
    rhs_end: int | None,
) -> Shape:
    first, last = _axis_range("lhs", lhs_begin, lhs_end, len(lhs))
    wanted = rhs[slice(*_axis_range("rhs", rhs_begin, rhs_end, len(rhs)))]
    return *lhs[:first], *_fit(lhs[first:last], wanted), *lhs[last:]
