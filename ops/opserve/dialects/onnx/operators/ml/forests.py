"""ONNX's two layouts of trees as that of `np::trees`, in which every split asks "at most this?"."""

from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import Array
from opserve.base.limits import limits
from opserve.base.tables import Table, remembered
from opserve.operators.shapes import require
from opserve.primitives.trees import NEUTRAL, Combine, forest_of

# In the order of their numbers, in the later layout.
_MODES = [*(f"BRANCH_{x}" for x in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")), "LEAF"]
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(len(_MODES))


class Trees(NamedTuple):
    kwargs: dict[str, Any]  # of the primitive
    feature_count: int
    is_mirrored: bool  # whether the primitive reads the features, and then the same negated


class _Splits(NamedTuple):
    """As ONNX has them. In `yes` and `no`, ~i is leaf i."""

    modes: Array
    features: Array
    values: Array
    missing_is_yes: Array
    yes: Array
    no: Array


def _below(values: Array) -> Array:
    """Bounds that exactly the smaller numbers are at most. No number is at most NaN."""
    with np.errstate(all="ignore"):
        return np.where(values == -np.inf, np.nan, np.nextafter(values, -np.inf))


def _comparisons(splits: _Splits) -> tuple[Array, Array, Array]:
    """Each split's threshold and children, and whether it tests its feature negated.

    NaN fails every test. Where it must go with the small numbers, the test is for the large ones.
    """
    modes = np.where(np.isnan(splits.values), _LEQ, splits.modes)
    bounds: Array = np.where((modes == _LT) | (modes == _GTE), _below(splits.values), splits.values)
    small_is_yes = modes <= _LT
    is_mirrored = (small_is_yes == splits.missing_is_yes) & (splits.modes < _EQ)
    thresholds = np.where(is_mirrored, np.where(np.isnan(bounds), np.inf, _below(-bounds)), bounds)
    children = np.where(splits.missing_is_yes, [splits.no, splits.yes], [splits.yes, splits.no]).T
    return thresholds, children.copy(), is_mirrored


class _Searches:
    """Tests of membership as binary searches, whose further splits are numbered from `first` on."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.added: list[tuple[int, float, int, int]] = []  # a feature, a threshold and two children

    def split(self, feature: int, members: Array, inside: int, outside: int, missing: int) -> tuple[Any, ...]:
        """The threshold and the children of the search's top."""
        members = np.unique(members[~np.isnan(members)])
        cuts = np.stack([_below(members), members], 1).ravel().tolist()

        def top(low: int, high: int) -> tuple[float, int, int]:
            middle = (low + high) // 2
            return cuts[middle], node(low, middle), node(middle + 1, high)

        def node(low: int, high: int) -> int:
            """For the gaps from `low` to `high`. Gap i ends with cut i, so the odd ones are the members."""
            if low == high:
                return inside if low % 2 else outside
            self.added.append((feature, *top(low, high)))
            return self.first + len(self.added) - 1

        return top(0, len(cuts)) if cuts and missing == outside else (np.inf, node(0, len(cuts)), missing)


def _trees(splits: _Splits, sets: list[Array], roots: Array, leaves: dict[str, Any]) -> Trees:
    """`sets` has the members for each split of the mode BRANCH_MEMBER."""
    modes, features, count = splits.modes, splits.features, len(splits.modes)
    require(((modes >= _LEQ) & (modes <= _MEMBER)).all(), "nodes_modes has an unknown mode")
    require(((features >= 0) & (features < 2**30)).all(), "nodes_featureids has a feature out of range")
    require(len(sets) >= (modes == _MEMBER).sum(), "a node of the mode BRANCH_MEMBER has no members")
    (thresholds, children, is_mirrored), searches, members = (
        _comparisons(splits),
        _Searches(count),
        iter(sets),
    )
    for at in np.flatnonzero(modes >= _EQ).tolist():
        yes, no, own = splits.yes[at], splits.no[at], splits.values[at : at + 1]
        ends = (no, yes, yes) if modes[at] == _NEQ else (yes, no, yes if splits.missing_is_yes[at] else no)
        top = searches.split(features[at], next(members) if modes[at] == _MEMBER else own, *ends)
        thresholds[at], children[at] = top[0], top[1:]
    added, feature_count = np.array(searches.added).reshape(-1, 4), int(features.max(initial=0)) + 1
    kwargs: dict[str, Any] = leaves | {
        "features": Table(np.append(features + feature_count * is_mirrored, added[:, 0].astype("int64"))),
        "thresholds": Table(np.append(thresholds, added[:, 1])),
        "children": Table(np.append(children, added[:, 2:].astype("int64"))),
        "roots": Table(roots),
    }
    forest_of(**kwargs)  # which refuses a circle
    return Trees(kwargs, feature_count, bool(is_mirrored.any()))


def _leaves(
    count: int, owners: Array, columns: Array, weights: Array, size: int, combine: Combine
) -> dict[str, Any]:
    """From weights that each belong to a leaf and a column. A leaf keeps only the span that it needs."""
    require(((columns >= 0) & (columns < size)).all(), f"a leaf's target must lie from 0 to {size - 1}")
    if size == 1:  # scikit-learn's exporter repeats weights, of which ONNX Runtime reads only the first
        owners, firsts = np.unique(owners, return_index=True)
        columns, weights = columns[firsts], weights[firsts]
    starts = np.full(count, size)
    np.minimum.at(starts, owners, columns)
    width = int((columns - starts[owners]).max(initial=0)) + 1
    limits.check_memory(8 * count * width)
    starts, values = np.minimum(starts, size - width), np.full(count * width, NEUTRAL[combine])
    getattr(np, combine).at(values, owners * width + columns - starts[owners], weights)
    return {"starts": Table(starts), "values": Table(values), "size": size, "combine": combine}


def _columns(**tables: tuple[Table | None, str]) -> list[Array]:
    """Attributes that must be equally long, each in a dtype. One that isn't there is all zeros."""
    (first, (leader, _)), *_ = tables.items()
    count = len(leader or ())
    for name, (table, _) in tables.items():
        require(table is None or len(table) == count, f"{name} must have {count:,} items, as {first} has")
    return [
        np.zeros(count, dtype) if x is None else x.array.ravel().astype(dtype, copy=False)
        for x, dtype in tables.values()
    ]


@remembered
def of_numbered_nodes(
    *,
    nodes_treeids: Table,
    nodes_nodeids: Table,
    nodes_featureids: Table,
    nodes_modes: Table,
    nodes_values: Table | None,
    nodes_truenodeids: Table,
    nodes_falsenodeids: Table,
    nodes_missing_value_tracks_true: Table | None,
    treeids: Table,
    nodeids: Table,
    ids: Table,
    weights: Table | None,
    size: int,
    combine: Combine,
) -> Trees:
    """The earlier layout, in which splits and leaves are known by a tree's number and their own."""
    require(
        nodes_values is not None and weights is not None, "it needs the nodes' values and the leaves' weights"
    )
    trees, nodes, features, names, values, yes, no, missing = _columns(
        nodes_treeids=(nodes_treeids, "int64"),
        nodes_nodeids=(nodes_nodeids, "int64"),
        nodes_featureids=(nodes_featureids, "int64"),
        nodes_modes=(nodes_modes, "T"),
        nodes_values=(nodes_values, "float64"),
        nodes_truenodeids=(nodes_truenodeids, "int64"),
        nodes_falsenodeids=(nodes_falsenodeids, "int64"),
        nodes_missing_value_tracks_true=(nodes_missing_value_tracks_true or None, "bool"),
    )
    leaf_trees, leaf_nodes, columns, terms = _columns(
        treeids=(treeids, "int64"),
        nodeids=(nodeids, "int64"),
        ids=(ids, "int64"),
        weights=(weights, "float64"),
    )
    require(len(trees) > 0, "it has no nodes")

    def keys_of(tree: Array, node: Array) -> Array:
        require(not ((tree | node) >> 31).any(), "a tree's or a node's number is out of range")
        return tree << 31 | node

    known, order = np.unique(keys_of(trees, nodes), return_index=True)
    require(len(known) == len(nodes), "two nodes of a tree have one number")
    numbers = {name: number for number, name in enumerate(_MODES)}
    modes = np.array([numbers.get(name, -1) for name in names.tolist()])
    is_leaf = modes == _LEAF
    renumbered = np.where(is_leaf, -is_leaf.cumsum(), (~is_leaf).cumsum() - 1)

    def find(tree: Array, node: Array) -> Array:
        places = np.searchsorted(known, keys := keys_of(tree, node)).clip(max=len(known) - 1)
        require((known[places] == keys).all(), "a child or a weight names a node that its tree doesn't have")
        return renumbered[order[places]]

    children = (find(trees[~is_leaf], side[~is_leaf]) for side in (yes, no))
    splits = _Splits(*(x[~is_leaf] for x in (modes, features, values, missing)), *children)
    owners = find(leaf_trees, leaf_nodes)
    used = owners < 0  # a split's own weights count for nothing
    leaves = _leaves(int(is_leaf.sum()), ~owners[used], columns[used], terms[used], size, combine)
    return _trees(splits, [], renumbered[np.sort(np.unique(trees, return_index=True)[1])], leaves)


@remembered
def of_listed_nodes(
    *,
    tree_roots: Table,
    nodes_featureids: Table,
    nodes_modes: Table,
    nodes_splits: Table,
    nodes_truenodeids: Table,
    nodes_trueleafs: Table,
    nodes_falsenodeids: Table,
    nodes_falseleafs: Table,
    nodes_missing_value_tracks_true: Table | None,
    membership_values: Table | None,
    leaf_targetids: Table,
    leaf_weights: Table,
    n_targets: int,
    combine: Combine,
) -> Trees:
    """The later layout, in which splits and leaves are two lists, and known by their places."""
    modes, features, values, missing, yes, yes_is_leaf, no, no_is_leaf = _columns(
        nodes_modes=(nodes_modes, "int64"),
        nodes_featureids=(nodes_featureids, "int64"),
        nodes_splits=(nodes_splits, "float64"),
        nodes_missing_value_tracks_true=(nodes_missing_value_tracks_true or None, "bool"),
        nodes_truenodeids=(nodes_truenodeids, "int64"),
        nodes_trueleafs=(nodes_trueleafs, "bool"),
        nodes_falsenodeids=(nodes_falsenodeids, "int64"),
        nodes_falseleafs=(nodes_falseleafs, "bool"),
    )
    columns, weights = _columns(
        leaf_targetids=(leaf_targetids, "int64"), leaf_weights=(leaf_weights, "float64")
    )

    def nodes_at(places: Array, is_leaf: Any) -> Array:
        is_there = (places >= 0) & (places < np.where(is_leaf, len(columns), len(modes)))
        require(is_there.all(), "a root or a child is out of range")
        return np.where(is_leaf, ~places, places)

    splits = _Splits(modes, features, values, missing, nodes_at(yes, yes_is_leaf), nodes_at(no, no_is_leaf))
    (members,), (roots,) = (
        _columns(members=(membership_values, "float64")),
        _columns(roots=(tree_roots, "int64")),
    )
    sets = np.split(members, np.flatnonzero(np.isnan(members))) if members.size else []
    leaves = _leaves(len(columns), np.arange(len(columns)), columns, weights, n_targets, combine)
    return _trees(splits, sets, nodes_at(roots, False), leaves)
