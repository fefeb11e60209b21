"""The processor that kernels are compiled for, and the register tile that suits it."""

import os
import platform
from typing import NamedTuple

import llvmlite.binding as llvm

from opserve.base.errors import InvalidInput


class Target(NamedTuple):
    cpu: str
    features: str
    lanes: int  # floats in a vector
    rows: int  # a matrix product keeps rows × vectors sums in registers
    vectors: int

    @property
    def panel(self) -> int:
        """How many filters one register tile covers."""
        return self.lanes * self.vectors


_TILES = {"avx512": (16, 7, 2), "avx2": (8, 6, 2), "neon": (4, 6, 4), "generic": (4, 4, 2)}
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


def _detect() -> Target:
    """The host or, with OPSERVE_CPU, another processor's tile. LLVM splits vectors that are too wide."""
    features = llvm.get_host_cpu_features()
    best = "avx512" if features.get("avx512f") else "avx2" if features.get("avx2") else "generic"
    chosen = os.environ.get("OPSERVE_CPU") or (best if IS_X86 else "neon")
    if chosen not in _TILES:
        raise InvalidInput(f"OPSERVE_CPU must be one of {', '.join(_TILES)}, got {chosen!r}")
    if chosen == "generic":
        return Target("generic", "", *_TILES[chosen])
    if chosen == "avx2" and best == "avx512":
        return Target("haswell", "", *_TILES[chosen])
    return Target(llvm.get_host_cpu_name(), features.flatten(), *_TILES[chosen])


TARGET = _detect()
LANES = TARGET.lanes
NARROW = LANES // 2  # in a row as short as this, more lanes are wasted than walking across rows costs
