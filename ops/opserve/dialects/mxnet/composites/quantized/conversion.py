"""From real numbers to MXNet's quantized tensors, and back."""

from typing import Literal, TypeAlias

from opserve.base.arrays import FLOAT32, DType
from opserve.composites.base import composite
from opserve.composites.subgraphs import numbered_outputs
from opserve.dialects.mxnet.composites.quantized.codes import (
    INT8,
    UINT8,
    Quantized,
    Range,
    calibration,
    magnitude,
    measured,
    saturated,
    symmetric,
)
from opserve.tracing.dispatch import Tensor
from opserve.tracing.symbolic import numpy as np

OutType: TypeAlias = Literal["auto", "int8", "uint8"]

_OUTPUTS = numbered_outputs(3)
_AS_ONEDNN = (
    "In uint8 the code 0 stands for 0, as with oneDNN. Without that, MXNet has it stand for the minimum."
)


def _chosen(out_type: OutType, calibrated: Range | None) -> DType:
    is_never_negative = calibrated is not None and calibrated[0] >= 0
    return UINT8 if out_type == "uint8" or (out_type == "auto" and is_never_negative) else INT8


@composite("_contrib_quantize", outputs=_OUTPUTS, differs=_AS_ONEDNN)
def quantize(
    data: Tensor, min_range: Tensor, max_range: Tensor, *, out_type: Literal["int8", "uint8"] = "uint8"
) -> Quantized:
    """Convert to 8 bits over a given range. The second and third outputs are the codes' range."""
    bounds = symmetric(min_range, max_range) if out_type == "int8" else (min_range, max_range)
    return Quantized.of(data, np.dtype(out_type), bounds, whole=True)


@composite("_contrib_quantize_v2", outputs=_OUTPUTS, differs=_AS_ONEDNN)
def quantize_v2(
    data: Tensor,
    *,
    out_type: OutType = "int8",
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
) -> Quantized:
    """Convert to 8 bits over the calibrated range, or else over the data's own.

    `auto` is uint8 where the calibrated range has no negative numbers. Data of 8 bits passes as it is.
    """
    calibrated = calibration(min_calib_range, max_calib_range)
    if data.dtype in (INT8, UINT8):
        low, high = calibrated or ((-127.5, 127.5) if data.dtype == INT8 else (0, 255.5))
        return Quantized(data, np.asarray([low], FLOAT32), np.asarray([high], FLOAT32))
    dtype, bounds = _chosen(out_type, calibrated), calibrated or measured(data)
    return Quantized.of(
        data.astype(FLOAT32, copy=False), dtype, symmetric(*bounds) if dtype == INT8 else bounds
    )


@composite("_contrib_quantize_asym", outputs=["output", "scale", "shift"])
def quantize_asym(
    data: Tensor, *, min_calib_range: float | None = None, max_calib_range: float | None = None
) -> list[Tensor]:
    """`data * scale + shift` as uint8, which spans the calibrated range, or else the data's own."""
    bounds = calibration(min_calib_range, max_calib_range) or measured(data)
    low, high = (np.asarray(bound, FLOAT32).reshape(1) for bound in bounds)
    scale = 255 / np.where(high > low, high - low, np.maximum(abs(high), 1))
    shift = 255 - high * scale
    return [saturated(data * scale + shift, UINT8), scale, shift]


@composite("_contrib_requantize", outputs=_OUTPUTS)
def requantize(
    data: Tensor,
    min_range: Tensor,
    max_range: Tensor,
    *,
    out_type: OutType = "int8",
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
) -> Quantized:
    """Narrow int32 codes to 8 bits, over the calibrated range or else over the data's own."""
    real, calibrated = (
        Quantized(data, min_range, max_range).real(),
        calibration(min_calib_range, max_calib_range),
    )
    dtype, far_end = _chosen(out_type, calibrated), magnitude(*calibrated or measured(real))
    return Quantized.of(real, dtype, (-far_end if dtype == INT8 else 0, far_end), whole=True)


@composite("_contrib_dequantize", differs=_AS_ONEDNN)
def dequantize(
    data: Tensor, min_range: Tensor, max_range: Tensor, *, out_type: Literal["float32"] = "float32"
) -> Tensor:
    """The real numbers that codes stand for."""
    return Quantized(data, min_range, max_range).real()
