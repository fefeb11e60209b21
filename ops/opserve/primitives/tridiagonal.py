"""The system of equations that gives a spline its slopes."""

import numpy as np

from opserve.base.arrays import Array, Namespace
from opserve.operators.batch import leading
from opserve.operators.builtin import builtin
from opserve.operators.call import applied
from opserve.primitives.hosted import scipy_linalg

_LONG = 100  # unknowns, from which LAPACK is quicker, if the ends are not coupled
_REDUCTIONS = 7  # each squares what couples the unknowns, which starts at about a half


@builtin(
    "np::tridiagonal", shape="(...,n),(...,n),(...,n),(...,n)->(...,n)", accepts="anything", maps=leading
)
def tridiagonal(below: Array, middle: Array, above: Array, right: Array, *, xp: Namespace) -> Array:
    """The solution along the last axis, whose ends are neighbours. The diagonal must be twice the rest."""
    if xp is np and right.size == right.shape[-1] > _LONG and not (below.flat[0] or above.flat[-1]):
        parts = below.ravel()[1:], middle.ravel(), above.ravel()[:-1], right.ravel()
        return scipy_linalg().get_lapack_funcs("gtsv", parts)(*parts)[3].reshape(right.shape)
    for step in range(_REDUCTIONS):
        rows = below / middle, above / middle, right / middle
        before, after = ([xp.roll(x, sign << step, -1) for x in rows] for sign in (1, -1))
        below, above, right = rows
        middle, right = 1 - below * before[1] - above * after[0], right - below * before[2] - above * after[2]
        below, above = -below * before[0], -above * after[1]
    return right / middle


@tridiagonal.gradient()
def _(grad: Array, below: Array, middle: Array, above: Array, output: Array, *, xp: Namespace) -> list[Array]:
    share = applied(
        tridiagonal, xp.roll(above, 1, -1).conj(), middle.conj(), xp.roll(below, -1, -1).conj(), grad
    )
    return [*(-share * xp.roll(output, shift, -1).conj() for shift in (1, 0, -1)), share]
