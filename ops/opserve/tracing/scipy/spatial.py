"""`scipy.spatial.distance`. Where a distance is 0, so is its gradient."""

import math
from typing import Any

import numpy as np
from scipy.spatial import distance

from opserve.operators.shapes import require_rank, same
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.trace import refuse


def _sum(terms: Tensor, w: Tensor) -> Tensor:
    return (terms if w is None else terms * w).sum(-1)


def _root(total: Tensor, p: float = 2) -> Tensor:
    """No root is taken of 0, so that no derivative of any order is NaN there."""
    safe = np.where(total == 0, 1, total)
    return np.where(total == 0, 0, np.sqrt(safe) if p == 2 else safe ** (1 / p))


def _sqeuclidean(u: Tensor, v: Tensor, w: Tensor = None) -> Tensor:
    return _sum(np.square(u - v), w)


def _chebyshev(u: Tensor, v: Tensor, w: Tensor = None) -> Tensor:
    return (abs(u - v) if w is None else abs(u - v) * (as_stand_in(w) > 0)).max(-1)


def _minkowski(u: Tensor, v: Tensor, p: float = 2, w: Tensor = None) -> Tensor:
    if (p := float(p)) <= 0:
        raise ValueError("p must be greater than 0")
    return _chebyshev(u, v, w) if p == math.inf else _root(_sum(abs(u - v) ** p, w), p)


def _cosine(u: Tensor, v: Tensor, w: Tensor = None) -> Tensor:
    if u.ndim == 1:
        return np.clip(1 - _sum(u * v, w) / np.sqrt(_sum(u * u, w) * _sum(v * v, w)), 0, 2)
    u, v = (x / np.sqrt(_sum(x * x, w))[..., None] for x in (u, v))  # all pairs are then one product
    return np.clip(1 - np.einsum("...i,...i", u if w is None else u * w, v), 0, 2)


def _correlation(u: Tensor, v: Tensor, w: Tensor = None) -> Tensor:
    u, v = (x - (_sum(x, w) / _sum(np.ones_like(x), w))[..., None] for x in (u, v))
    return _cosine(u, v, w)


def _canberra(u: Tensor, v: Tensor, w: Tensor = None) -> Tensor:
    sizes = abs(u) + abs(v)
    return _sum(abs(u - v) / np.where(sizes == 0, 1, sizes), w)


# Each takes points along the last axis.
_METRICS: dict[str, Any] = {
    "braycurtis": lambda u, v, w=None: _sum(abs(u - v), w) / _sum(abs(u + v), w),
    "canberra": _canberra,
    "chebyshev": _chebyshev,
    "cityblock": lambda u, v, w=None: _sum(abs(u - v), w),
    "correlation": _correlation,
    "cosine": _cosine,
    "euclidean": lambda u, v, w=None: _root(_sqeuclidean(u, v, w)),
    "mahalanobis": lambda u, v, VI: _root(_sum((u - v) @ VI, u - v)),
    "minkowski": _minkowski,
    "seuclidean": lambda u, v, V: _root((np.square(u - v) / V).sum(-1)),
    "sqeuclidean": _sqeuclidean,
}


def _points(x: Tensor) -> Tensor:
    require_rank((x := as_stand_in(x)).shape, "the points", 2)
    if x.dtype.kind == "c":
        refuse("a distance between complex points", "pass their real and imaginary parts")
    return x.astype(float)


def _between(u: Tensor, v: Tensor, metric: Any, points: list[Tensor], options: dict[str, Any]) -> Tensor:
    if not isinstance(metric, str) or (metric := metric.lower()) not in _METRICS:
        refuse(f"the metric {metric!r}", f"use one of {', '.join(_METRICS)}")
    if metric == "seuclidean" and options.get("V") is None:
        options["V"] = np.concatenate(points).var(0, ddof=1)
    if metric == "mahalanobis" and options.get("VI") is None:
        options["VI"] = np.linalg.inv(np.atleast_2d(np.cov(np.concatenate(points).T)))
    return _METRICS[metric](u, v, **options)


@implements(distance.cdist, keeps_order=True)
def cdist(XA: Tensor, XB: Tensor, metric: Any = "euclidean", **options: Any) -> Tensor:
    first, second = _points(XA), _points(XB)
    same(first.shape[1], second.shape[1], "the numbers of columns of XA and XB")
    return _between(first[:, None], second, metric, [first, second], options)


@implements(distance.pdist)
def pdist(X: Tensor, metric: Any = "euclidean", **options: Any) -> Tensor:
    points = _points(X)
    return apply("np::above_diagonal", _between(points[:, None], points, metric, [points], options))


@implements(distance.squareform)
def squareform(X: Tensor, force: str = "no", checks: bool = True) -> Tensor:
    X = as_stand_in(X)
    if X.ndim not in (1, 2) or force.lower() == ("tovector", "tomatrix")[X.ndim - 1]:
        raise ValueError(f"an array of {X.ndim} dimensions can't be converted with force={force!r}")
    if X.ndim == 2:
        same(X.shape[0], X.shape[1], "the sides of a distance matrix")
        if checks and not ((X == X.T).all() & (X.diagonal() == 0).all()):
            raise ValueError("a distance matrix must be symmetric, with zeros on its diagonal")
        return apply("np::above_diagonal", X)
    side = math.isqrt(2 * (count := int(X.size))) + 1
    if side * (side - 1) != 2 * count:
        raise ValueError(f"no number of points has {count} pairs")
    places = distance.squareform(np.arange(1, count + 1))
    return np.pad(X, (1, 0))[places]


def _of_two_points(name: str) -> None:
    @implements(getattr(distance, name))
    def between(u: Tensor, v: Tensor, *rest: Any, **options: Any) -> Tensor:
        u, v = as_stand_in(u), as_stand_in(v)
        if (u.ndim, v.ndim, u.dtype, v.dtype) != (1, 1, "float64", "float64"):
            refuse(f"{name} of anything but two vectors of float64", "use cdist")
        return _METRICS[name](u, v, *rest, **options)


for _name in _METRICS:
    _of_two_points(_name)
