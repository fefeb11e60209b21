"""A scale and a shift per channel, moved into the weights of the layer before them."""

from collections.abc import Sequence

import numpy as np

from opserve.base.arrays import Array
from opserve.passes.pattern import Match


def absorbed(
    match: Match, weights: Sequence[Array], scale: Array, shift: Array, axis: int, groups: int
) -> list[Array] | None:
    """A new weight and bias, from a weight and perhaps a bias. None if their dtype can't hold them.

    `axis` is the weight's for the output channels. Unless that is 0, the weight has the input channels first,
    and only the outputs of one of the `groups`.
    """
    (weight, *bias), shape = weights, [1] * weights[0].ndim
    shape[0], shape[axis] = len(weight), -1
    factors = np.repeat(scale.reshape(groups, -1), len(weight) // groups, axis=0) if axis else scale
    folded = [weight * factors.reshape(shape), shift + scale * bias[0] if bias else shift]
    if weight.dtype.kind == "f":
        info, (largest, largest_bias) = np.finfo(weight.dtype), (np.abs(x).max(initial=0) for x in folded)
        # They must stay finite, and not shrink to where digits are lost.
        if largest <= info.max and largest_bias <= info.max and not 0 < largest < info.smallest_normal:
            return [array.astype(weight.dtype) for array in folded]
    match.skip(f"the weights would leave the range of {weight.dtype}")
    return None
