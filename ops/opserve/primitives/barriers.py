"""Primitives that give their data as it is, but stop a call or a gradient that would be wrong."""

from typing import Any

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput, PluginFailed
from opserve.operators.batch import Batch
from opserve.operators.builtin import builtin
from opserve.operators.own import Traits


def _of_the_data(data: Any) -> Any:
    return data


@builtin("np::checked", accepts="anything", indices=["is_right"], dtypes=_of_the_data)
def checked(data: Array, is_right: Array, *, problem: str, is_callers: bool = False) -> Array:
    """The data, or an error unless all of `is_right` is true. That may blame the caller's input."""
    if not is_right.all():
        raise (InvalidInput if is_callers else PluginFailed)(problem)
    return data


checked.is_a_check = True
checked.register_shape(lambda data: [data])
checked.register_backward(lambda grad: grad)


@checked.register_map
def _(batch: Batch) -> Array:
    return batch.apply(batch.whole()[0], batch.inputs[1])


@builtin(
    "np::unfollowed",
    accepts="anything",
    mixed=["sources"],
    dtypes=_of_the_data,
    traits=Traits(moves="reshape"),
)
def unfollowed(data: Array, *sources: Array, reason: str) -> Array:
    """The data, which depends on the sources in a way that has no known derivative."""
    return data


unfollowed.register_shape(lambda data: [data])


@unfollowed.register_backward
def _(grad: Array, *, reason: str, wrt: list[str], num_args: int) -> list[Array | None]:
    if [*wrt] != ["data"]:
        raise PluginFailed(reason)
    return [grad, *[None] * num_args]
