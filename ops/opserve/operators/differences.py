"""Derivatives by central differences, for code that has no backward and can't be traced."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput
from opserve.base.progress import Progress, reporting

Direction: TypeAlias = Sequence[Array | None]  # a tangent per input; None is zero

_NOISE = 8  # roundings that a result is assumed to carry
_SMALL = 0.1  # below this, a value's size says little about the scale on which the function changes


def is_floating(tensor: Any) -> bool:
    return tensor is not None and tensor.dtype.kind in "fc"


def unit(like: Array, index: tuple[int, ...], part: complex = 1) -> Array:
    """Zeros but for one element."""
    array = np.zeros(like.shape, like.dtype)
    array[index] = part
    return array


def parts_of(tensor: Array) -> tuple[complex, ...]:
    """The directions in which one element can move."""
    return (1, 1j) if tensor.dtype.kind == "c" else (1,)


def inner(first: Sequence[Array | None], second: Sequence[Array | None]) -> float:
    """The real inner product. An exact zero in the first masks an infinite slope in the second."""
    pairs = [(a, b) for a, b in zip(first, second, strict=False) if a is not None and b is not None]
    return float(sum(np.vdot(a[a != 0], _wide(b)[a != 0]).real for a, b in pairs))


def _wide(array: Array) -> Array:
    return np.array(array, np.result_type(array.dtype, "float64"))


class Differences:
    """The slopes of a function at one point."""

    def __init__(self, function: Callable[[list[Array]], Sequence[Array]], inputs: Sequence[Array]) -> None:
        self._function, self._inputs = function, list(inputs)
        with reporting(None):
            outputs = function(self._inputs)
        self._centre = [_wide(y) if is_floating(y) else None for y in outputs]
        self._epsilon = max((float(np.finfo(y.dtype).eps) for y in outputs if is_floating(y)), default=0.0)

    def along(self, direction: Direction) -> list[Array | None]:
        """Each floating output's derivative.

        The step is the cube root of the dtype's precision, times the size of the values that move. For small
        values that may drown in rounding, so a step fit for values near 1 is tried too, and is taken wherever
        the two agree to within that rounding.
        """
        moving = [(x, t) for x, t in zip(self._inputs, direction, strict=False) if t is not None and t.any()]
        if not moving:
            return [y if y is None else np.zeros_like(y) for y in self._centre]
        epsilon = max(self._epsilon, *(float(np.finfo(x.dtype).eps) for x, _ in moving))
        sizes = np.concatenate([np.abs(_wide(x)[t != 0]) for x, t in moving])
        speeds = np.concatenate([np.abs(_wide(t)[t != 0]) for _, t in moving])
        smallest = max(float(np.finfo(x.dtype).tiny) for x, _ in moving)
        short = epsilon ** (1 / 3) * float(np.min(np.where(sizes > smallest, sizes, 1) / speeds))
        long = epsilon ** (1 / 3) * float(np.min(np.fmax(sizes, 1) / speeds))
        with reporting(None), np.errstate(all="ignore"):
            slopes = self._central(direction, short)
            if short < _SMALL * long:
                with suppress(InvalidInput):
                    rows = zip(slopes, self._central(direction, long), self._centre, strict=True)
                    slopes = [
                        y if y is None else np.where(abs(b - a) <= _NOISE * epsilon * abs(y) / short, b, a)
                        for a, b, y in rows
                    ]
        return slopes

    def _central(self, direction: Direction, step: float) -> list[Any]:
        """One-sided where the function refuses the other side, as at the edge of its domain."""
        try:
            above = self._at(direction, step)
        except InvalidInput:
            return _quotients(self._centre, self._at(direction, -step), step)
        try:
            return _quotients(above, self._at(direction, -step), 2 * step)
        except InvalidInput:
            return _quotients(above, self._centre, step)

    def _at(self, direction: Direction, step: float) -> list[Array | None]:
        moved = list(self._inputs)
        for place, tangent in enumerate(direction):
            if tangent is not None:
                moved[place] = np.asarray(moved[place] + step * _wide(tangent), moved[place].dtype)
        outputs = list(zip(self._function(moved), self._centre, strict=True))
        if any(centre is not None and y.shape != centre.shape for y, centre in outputs):
            raise InvalidInput("a small change of its inputs changes a shape, so it has no derivative here")
        return [None if centre is None else _wide(y) for y, centre in outputs]

    def gradients(self, out_grads: Sequence[Array | None], places: Sequence[int]) -> dict[int, Array]:
        """The gradients of the inputs at these places, by moving one element at a time."""
        grads = {place: np.zeros(self._inputs[place].shape, self._inputs[place].dtype) for place in places}
        progress, done, total = Progress(), 0, sum(grad.size for grad in grads.values())
        for place, grad in grads.items():
            for index in np.ndindex(grad.shape):
                for part in parts_of(grad):
                    slopes = self.along([*[None] * place, unit(grad, index, part)])
                    grad[index] += part * inner(out_grads, slopes)
                progress(done := done + 1, total)
        return grads


def _quotients(above: Sequence[Any], below: Sequence[Any], distance: float) -> list[Any]:
    return [a if a is None else (a - b) / distance for a, b in zip(above, below, strict=True)]


def any_weights(outputs: Sequence[Any]) -> list[Array]:
    """Gradients for the outputs, which favour no direction."""
    rng = np.random.default_rng(0)
    return [np.asarray(sum(x * rng.standard_normal(y.shape) for x in parts_of(y)), y.dtype) for y in outputs]
