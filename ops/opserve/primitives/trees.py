"""Decision trees: each row goes down every tree, and the leaves that it reaches are combined."""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from opserve.base.arrays import Array, DType, Namespace
from opserve.base.errors import InvalidInput
from opserve.base.tables import Table, remembered
from opserve.operators.batch import leading
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Shape, require, require_rank

Combine: TypeAlias = Literal["add", "minimum", "maximum"]
NEUTRAL = {"add": 0.0, "minimum": np.inf, "maximum": -np.inf}


class Forest(NamedTuple):
    """Trees whose every index is in range, and whose every path ends. Split i is node i, and leaf i is ~i."""

    features: Array
    thresholds: Array
    children: Array  # for each split: where a feature that is at most its threshold goes, and where any other
    roots: Array
    depths: Array  # of each tree's longest path
    starts: Array  # each leaf's first column
    values: Array  # a row for each leaf
    feature_count: int
    combine: Combine

    def thresholds_for(self, dtype: DType) -> Array:
        """Rounded down, they split the numbers of this dtype just as they did."""
        with np.errstate(all="ignore"):
            nearest = self.thresholds.astype(dtype)
            return np.where(nearest > self.thresholds, np.nextafter(nearest, dtype.type(-np.inf)), nearest)


def _indices(table: Table, name: str, count: int, low: int, end: int) -> Array:
    array = table.array.ravel()
    if len(array) != count or (count and array.dtype.kind not in "iu"):
        raise InvalidInput(f"the trees need {count:,} integers for their {name}, got {len(array):,} items")
    if count and not low <= array.min() <= array.max() < end:
        raise InvalidInput(f"the trees' {name} must lie from {low:,} to {end - 1:,}")
    return array.astype("int64", copy=False)


def _heights(children: Array) -> Array:
    """The longest path from each split, and a last 0 for leaves. Splits may be shared."""
    count, layers = len(children), []
    children = np.where(children < 0, count, children)
    parents = np.bincount(children.ravel(), minlength=count + 1)
    parents[count] = -1
    layer = np.flatnonzero(parents == 0)
    while layer.size:
        layers.append(layer)
        below, arrivals = np.unique(children[layer], return_counts=True)
        parents[below] -= arrivals
        layer = below[parents[below] == 0]
    if sum(map(len, layers)) < count:
        raise InvalidInput("a path through the trees runs in a circle")
    heights = np.zeros(count + 1, "int64")
    for layer in reversed(layers):
        heights[layer] = 1 + heights[children[layer]].max(1)
    return heights


@remembered
def forest_of(
    *,
    features: Table,
    thresholds: Table,
    children: Table,
    roots: Table,
    starts: Table,
    values: Table,
    size: int,
    combine: Combine,
) -> Forest:
    """From the primitive's kwargs."""
    splits, leaves = len(thresholds), len(starts)
    if not leaves or not values or len(values) % leaves:
        raise InvalidInput(f"the trees' {leaves:,} leaves can't share {len(values):,} values equally")
    tested = _indices(features, "features", splits, 0, 2**31)
    pairs = _indices(children, "children", 2 * splits, -leaves, splits).reshape(splits, 2)
    tops = _indices(roots, "roots", len(roots), -leaves, splits)
    return Forest(
        tested,
        thresholds.array.ravel().astype("float64", copy=False),
        pairs,
        tops,
        _heights(pairs)[np.maximum(tops, -1)],
        _indices(starts, "leaves' columns", leaves, 0, size - len(values) // leaves + 1),
        values.array.astype("float64", copy=False).reshape(leaves, -1),
        int(tested.max(initial=-1)) + 1,
        combine,
    )


@builtin("np::trees", maps=leading)
def trees(
    data: Array,
    *,
    features: Table,
    thresholds: Table,
    children: Table,
    roots: Table,
    starts: Table,
    values: Table,
    size: Positive,
    combine: Combine = "add",
    xp: Namespace,
) -> Array:
    """`size` scores for the features along the last axis, combined tree after tree.

    Split i sends a row to `children[2 * i]` if its feature is at most the threshold, and else, as with NaN,
    to `children[2 * i + 1]`. A child or a root `~i` is leaf i, whose share of `values` is for the columns
    from `starts[i]` on.
    """
    forest = forest_of(
        features=features,
        thresholds=thresholds,
        children=children,
        roots=roots,
        starts=starts,
        values=values,
        size=size,
        combine=combine,
    )
    tested, bounds, pairs, firsts, terms = map(
        xp.asarray,
        (
            forest.features,
            forest.thresholds,
            forest.children,
            forest.starts,
            forest.values.astype(data.dtype),
        ),
    )
    rows = data.reshape(data.size // data.shape[-1], data.shape[-1])
    scores, everyone = xp.full((len(rows), size), NEUTRAL[combine], data.dtype), xp.arange(len(rows))
    for root in forest.roots.tolist():
        nodes = xp.full(len(rows), root)
        while (walking := everyone[nodes >= 0]).size:
            at = nodes[walking]
            nodes[walking] = xp.where(rows[walking, tested[at]] <= bounds[at], pairs[at, 0], pairs[at, 1])
        key = everyone[:, None], firsts[~nodes, None] + xp.arange(terms.shape[1])
        scores[key] = getattr(xp, combine)(scores[key], terms[~nodes])
    return scores.reshape(*data.shape[:-1], size)


@trees.register_shape
def _(data: Shape, **kwargs: Any) -> Shape:
    require_rank(data, "data", at_least=1)
    needed = max(forest_of(**kwargs).feature_count, 1)
    require(data[-1] >= needed, f"the trees read {needed} feature(s), and the data has {data[-1]}")
    return (*data[:-1], kwargs["size"])


trees.flat()
