"""How MXNet holds real numbers as integers: 0 stands for 0, and the largest code for the range's far end."""

from typing import Any, NamedTuple

from opserve.base.arrays import DTYPES, FLOAT32, DType
from opserve.base.errors import InvalidInput
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.rounding import nearest_code
from opserve.tracing.symbolic import numpy as np

INT8, UINT8, INT32 = (DTYPES[name] for name in ("int8", "uint8", "int32"))
RANGED_OUTPUTS = ["output", "min_output", "max_output"]

_LARGEST_CODE = {INT8: 127, UINT8: 255, INT32: 2**31 - 128}  # that float32 has too
_NARROWEST_RANGE = 1e-20  # a tensor of zeros has none at all

Range = tuple[Any, Any]  # two numbers, or two tensors of one element


class Quantized(NamedTuple):
    """A tensor with its range, in the order in which operators give them."""

    codes: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, real: Tensor, dtype: DType, bounds: Range, whole: bool = False) -> "Quantized":
        """Round to the nearest code. What lies outside the range saturates."""
        low, high = map(_as_bound, bounds)
        scale = _levels(dtype, whole) / np.maximum(magnitude(low, high), _NARROWEST_RANGE)
        return cls(saturated(real * scale, dtype), low, high)

    def step(self, whole: bool = False) -> Tensor:
        """The distance between the numbers that two adjacent codes stand for."""
        return magnitude(self.low, self.high) / _levels(self.codes.dtype, whole)

    def real(self) -> Tensor:
        return self.codes.astype(FLOAT32) * self.step()


def _largest_code(dtype: DType) -> int:
    if dtype not in _LARGEST_CODE:
        raise InvalidInput(f"a quantized tensor must be int8, uint8 or int32, got {dtype}")
    return _LARGEST_CODE[dtype]


def _levels(dtype: DType, whole: bool) -> float:
    """The codes above zero. Most of MXNet's operators add a half to that; the `whole` ones don't."""
    return _largest_code(dtype) + (0.0 if whole else 0.5)


def _as_bound(bound: Any) -> Tensor:
    tensor = np.asarray(bound, FLOAT32)
    if tensor.shape not in ((), (1,)):
        raise InvalidInput(f"each end of a range must have the shape (1,), got {tensor.shape}")
    return tensor.reshape(1)


def magnitude(low: Any, high: Any) -> Tensor:
    return np.maximum(abs(_as_bound(low)), abs(_as_bound(high))).reshape(())


def symmetric(low: Any, high: Any) -> Range:
    far_end = magnitude(low, high)
    return -far_end, far_end


def saturated(x: Tensor, dtype: DType) -> Tensor:
    largest = _largest_code(dtype)
    return nearest_code(x, np.iinfo(dtype).min, largest).astype(dtype)


def calibration(low: float | None, high: float | None) -> Range | None:
    return None if low is None or high is None else (low, high)


def measured(real: Tensor) -> Range:
    return real.min(), real.max()


def products(sums: Tensor, first: Quantized, second: Quantized) -> Quantized:
    """Sums of products of two tensors' codes, with the range that tells what they stand for."""
    far_end = _as_bound(first.step(whole=True) * second.step(whole=True) * _levels(INT32, whole=True))
    return Quantized(saturated(sums, INT32), -far_end, far_end)
