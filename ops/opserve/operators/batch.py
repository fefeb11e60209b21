"""What an operator's rule for `map` works with, and the rules that many operators share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opserve.base.specs import Spec


class Batch(NamedTuple):
    """A call for `count` rows at once. A rule gives its outputs, with the rows as their first axis."""

    call: Any
    count: int  # type: ignore[assignment]
    inputs: Sequence[Any]  # stand-ins. Those that are mapped have the rows as their first axis
    is_mapped: Sequence[bool]
    specs: Sequence[Spec]  # of one row's outputs

    def apply(self, *inputs: Any, **changes: Any) -> Any:
        """The same operator on other inputs, and with some other kwargs."""
        return self.call.operator(*inputs, **self.call.kwargs | changes)

    def rank(self, place: int = 0) -> int:
        """That of one row of an input."""
        return int(self.inputs[place].ndim - self.is_mapped[place])

    def whole(self) -> list[Any]:
        """The inputs, each with the rows' axis."""
        pairs = zip(self.inputs, self.is_mapped, strict=True)
        return [
            x if is_mapped or x is None else np.broadcast_to(x, (self.count, *x.shape))
            for x, is_mapped in pairs
        ]

    def padded(self, place: int, rank: int) -> Any:
        """An input that broadcasts against others whose rows have this rank."""
        x = self.inputs[place]
        return x.reshape(self.count, *[1] * (rank + 1 - x.ndim), *x.shape[1:]) if self.is_mapped[place] else x

    def like_outputs(self, result: Any) -> Any:
        return result.reshape(self.count, *self.specs[0].shape)


def broadcasting(batch: Batch) -> Any:
    """For an operator whose inputs broadcast against each other."""
    places = range(len(batch.inputs))
    return batch.apply(*(batch.padded(place, max(map(batch.rank, places))) for place in places))


def pointwise(batch: Batch) -> Any:
    """For an elementwise one that may need its inputs to have one shape."""
    shape = batch.specs[0].shape
    padded = (batch.padded(place, len(shape)) for place in range(len(batch.inputs)))
    return batch.apply(*(np.broadcast_to(x, (batch.count, *shape)) for x in padded))


def leading(batch: Batch) -> Any:
    """For one that works on its inputs' last axes."""
    return batch.apply(*batch.whole())


def along(kwarg: str) -> Callable[[Batch], Any]:
    """For one that works along the axis or axes in this kwarg, of which None is all."""

    def rule(batch: Batch) -> Any:
        axes, rank = batch.call.kwargs[kwarg], batch.rank()
        axes = tuple(range(rank)) if axes is None else axes
        shifted = axes + (axes >= 0) if isinstance(axes, int) else tuple(axis + (axis >= 0) for axis in axes)
        return batch.apply(*batch.whole(), **{kwarg: shifted})

    return rule


def folded_into_rows(batch: Batch, is_weight: Sequence[bool], apply: Callable[..., Any]) -> list[Any] | None:
    """For a layer that takes each row of its first axis on its own: the two axes of rows become one."""
    if any(map(min, is_weight, batch.is_mapped)):
        return None
    inputs = [
        x if stays or x is None else whole.reshape(batch.count * whole.shape[1], *whole.shape[2:])
        for x, whole, stays in zip(batch.inputs, batch.whole(), is_weight, strict=True)
    ]
    results = apply(*inputs)
    pairs = zip(results if isinstance(results, tuple | list) else [results], batch.specs, strict=True)
    return [result.reshape(batch.count, *spec.shape) for result, spec in pairs]
