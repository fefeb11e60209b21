"""Python's numbers and nested lists as tensors. They have no dtype, and take one from their use."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import FLOAT32, FLOAT64, STRING, Array, DType, is_text
from opserve.base.errors import InvalidInput, OpserveError, ShapeMismatch, TooLarge, excerpt
from opserve.base.limits import limits
from opserve.base.text import as_text, first_item

NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_FLOAT32_EXACT, _FLOAT64_EXACT = 2.0**24, 2.0**53  # from these sizes on, they round whole numbers


class Bare:
    """A number or a nested list, whose dtype is still to be chosen."""

    __slots__ = ("numbers",)

    def __init__(self, numbers: Any) -> None:
        self.numbers = numbers


def as_tensor(value: Any) -> Array | Bare:
    """A caller's tensor (anything with `__array__` or DLPack) in native byte order, or its bare numbers."""
    if type(value) is not np.ndarray:
        if type(value) is Bare:
            return value
        if isinstance(first_item(value), str | bytes):
            return as_text(value)
        if isinstance(value, list | tuple | int | float) and not isinstance(value, np.generic):
            return Bare(value)
        if not (hasattr(value, "__array__") or hasattr(value, "__dlpack__")):
            raise InvalidInput(
                f"a tensor is an array, a number, text or a list of them; got {type(value).__name__}"
            )
        value = np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    if value.dtype.kind in "USTO":
        return as_text(value)
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))


def settle(tensor: Any, wanted: DType | None = None) -> Array:
    """Bare numbers in the wanted dtype, which must hold them.

    With none wanted they are float32, or float64 where float32 would round one of 2^24 or more. A bare list
    on the wire may hold text, unless all its words are those for numbers that aren't finite.
    """
    if type(tensor) is not Bare:
        return tensor
    first = first_item(tensor.numbers)
    if isinstance(first, bytes) or (
        isinstance(first, str) and (wanted == STRING or _has_words(tensor.numbers))
    ):
        return as_text(tensor.numbers)
    if wanted is not None and not is_text(wanted):
        return from_numbers(tensor.numbers, wanted)
    wide = from_numbers(tensor.numbers, FLOAT64)
    if wanted is not None and not wide.size:
        return wide.astype(wanted)
    if (large := wide[abs(wide) >= _FLOAT32_EXACT]).size:
        with np.errstate(over="ignore"):
            if (large.astype(FLOAT32) != large).any():
                return wide
    return wide.astype(FLOAT32)


def _has_words(nested: Any) -> bool:
    return any(isinstance(item, str) and item not in NOT_FINITE for item in np.array(nested, object).flat)


def settle_beside(tensors: Sequence[Any], texts: Collection[int] = ()) -> list[Array]:
    """An operator's inputs, of which those at the places in `texts` are meant as strings."""
    if Bare not in map(type, tensors):
        return list(tensors)
    if texts:
        tensors = [settle(x, STRING) if place in texts else x for place, x in enumerate(tensors)]
    return _settle_together(tensors)


def settle_named(tensors: Mapping[str, Any], dtypes: Mapping[str, DType | None]) -> dict[str, Array]:
    """A graph's inputs. Those that it has no dtype for are settled as an operator's are."""
    settled = dict(tensors)
    for name, tensor in tensors.items():
        if (dtype := dtypes.get(name)) is not None:
            try:
                settled[name] = settle(tensor, dtype)
            except OpserveError as error:
                raise error.at(f"input {excerpt(name)}") from None
    free = {name: tensor for name, tensor in tensors.items() if dtypes.get(name) is None}
    return settled | dict(zip(free, _settle_together([*free.values()]), strict=True))


def _settle_together(tensors: Sequence[Any]) -> list[Array]:
    """The bare ones get one dtype. Floating arrays among the others choose it, or else their values do."""
    given = [x.dtype for x in tensors if x is not None and type(x) is not Bare and x.dtype.kind in "fc"]
    if not given:
        settled = [*map(settle, tensors)]
        given = [x.dtype for x, tensor in zip(settled, tensors, strict=True) if type(tensor) is Bare]
        if len(given) < 2 or FLOAT64 not in given:
            return settled
    is_wide = any(dtype.name in ("float64", "complex128") for dtype in given)
    return [settle(x, FLOAT64 if is_wide else FLOAT32) for x in tensors]


def settle_like(tensors: Sequence[Any], likes: Iterable[Any]) -> list[Array]:
    """Each bare one takes the dtype of its counterpart, as a gradient does of its output."""
    dtypes = (None if like is None else like.dtype for like in likes)
    return [settle(tensor, next(dtypes, None)) for tensor in tensors]


def as_host_array(value: Any) -> Array:
    return settle(as_tensor(value))


def as_inputs(values: Iterable[Any]) -> list[Array]:
    """What a caller passes to an operator, as arrays. None stays."""
    return settle_beside([None if value is None else as_tensor(value) for value in values])


def checked_shape(shape: list[int]) -> tuple[int, ...]:
    limits.check_rank(len(shape))
    if math.prod(filter(None, shape)) >= 2**58:
        raise TooLarge(f"no array can have the shape {shape}")
    return tuple(shape)


def check_nesting(nesting: tuple[int, ...], shape: tuple[int, ...]) -> None:
    """A tensor's data is a flat list, or else nested as its shape says. Lists show nothing past a 0."""
    if len(nesting) > 1 and nesting != (shape[: shape.index(0) + 1] if 0 in shape else shape):
        raise ShapeMismatch(f"the shape is {shape}, but data is nested as {nesting}")


def exact(numbers: Any) -> Array:
    """A number or nested lists as an array, which holds Python's objects where no dtype keeps them all."""
    try:
        found = np.array(numbers)
    except ValueError:
        raise InvalidInput("the lists of a tensor must be equally long, and not too deeply nested") from None
    checked_shape(list(found.shape))
    may_be_rounded = found.dtype == FLOAT64 and (abs(found) >= _FLOAT64_EXACT).any()
    return np.array(numbers, object) if may_be_rounded or found.dtype.kind not in "biuf" else found


def from_numbers(numbers: Any, dtype: DType, shape: tuple[int, ...] | None = None) -> Array:
    """From a flat or nested list. With a shape, a complex element is two numbers, real and imaginary."""
    found = exact(numbers)
    if found.dtype == object:
        for number in found.flat:
            is_number = isinstance(number, int | float | np.integer | np.floating | np.bool_)
            if not (is_number or (dtype.kind in "fc" and isinstance(number, str) and number in NOT_FINITE)):
                raise InvalidInput(f"{excerpt(number)} is not a value of {dtype}")
    if shape is None:
        return fitted(found, dtype)
    layout = (*shape, 2) if dtype.kind == "c" else shape
    if found.size != math.prod(layout):
        raise InvalidInput(
            f"{dtype} of shape {shape} takes {math.prod(layout):,} numbers, got {found.size:,}"
        )
    if dtype.kind != "c" or found.shape != (math.prod(shape), 2):  # a flat list of pairs
        check_nesting(found.shape, layout)
    array = fitted(found, np.finfo(dtype).dtype if dtype.kind == "c" else dtype)
    return array.reshape(-1).view(dtype).reshape(shape)


def fitted(array: Array, dtype: DType) -> Array:
    """Real numbers in another dtype. It may round a float, but nothing wraps, is cut off or overflows."""
    if array.dtype == dtype:
        return array
    if dtype.kind in "fc":
        try:
            array = array.astype(FLOAT64) if array.dtype == object else array
            with np.errstate(over="raise"):
                return array.astype(dtype, copy=False)
        except (OverflowError, FloatingPointError):
            raise InvalidInput(
                f"a number is too large for {dtype}, which holds up to {np.finfo(dtype).max:.5g}"
            ) from None
    if array.dtype.kind in "fO":
        with np.errstate(invalid="ignore"):
            fractions = array[array % 1 != 0]  # NaN and the infinities too
        if fractions.size:
            raise InvalidInput(f"{fractions[0]} is not a value of {dtype}")
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if array.size and not low <= int(array.min()) <= int(array.max()) <= high:
        raise InvalidInput(f"{dtype} holds {low} to {high}, but data spans {array.min()} to {array.max()}")
    return array.astype(dtype, copy=False)
