"""A driver without a GPU: strict arrays, and the real CUDA sources compiled as C++ and run as one thread."""

import atexit
import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import types
from pathlib import Path

import numpy as np

from opserve.runtime.cuda.driver import Driver
from opserve.testing import strict

ON_REAL_GPU = os.environ.get("OPSERVE_TEST_GPU") == "1"
AS_HOST_CODE = """
#include <math.h>
#define __global__
#define __device__
#define WARP 1
static const struct { int x; } blockIdx = {0}, threadIdx = {0}, blockDim = {1}, gridDim = {1};
static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static float __int_as_float(unsigned bits) { union { unsigned u; float f; } both = {bits}; return both.f; }
static float __shfl_xor_sync(unsigned, float value, int) { return value; }
"""


COMPILE = ["g++", "-fPIC", "-x"]


@functools.cache
def precompiled_header():
    """Reading math.h takes longer than compiling a kernel."""
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    (header := Path(folder) / "host.h").write_text(AS_HOST_CODE)
    subprocess.run([*COMPILE, "c++-header", header], check=True)
    return header


@functools.cache
def host_library(source):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernels.so"
        command = [*COMPILE, "c++", "-include", precompiled_header(), "-shared", "-nostdlib", "-o", library]
        subprocess.run([*command, "-", "-lm"], input=source, text=True, check=True)
        return ctypes.CDLL(library)


def column_major(pointer, rows, columns, leading):
    floats = np.ctypeslib.as_array(
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float)), [(columns - 1) * leading + rows]
    )
    return np.lib.stride_tricks.as_strided(floats, (rows, columns), (4, 4 * leading))


def sgemm_strided_batched(
    handle,
    transpose_a,
    transpose_b,
    m,
    n,
    k,
    alpha,
    a,
    lda,
    stride_a,
    b,
    ldb,
    stride_b,
    beta,
    c,
    ldc,
    stride_c,
    count,
):
    """As cuBLAS documents it, for alpha 1, beta 0 and B as it is."""
    assert not transpose_b and lda >= (k if transpose_a else m) and ldb >= k and ldc >= m
    for index in range(count):
        first = a.value + 4 * index * stride_a.value
        left = column_major(first, k, m, lda).T if transpose_a else column_major(first, m, k, lda)
        right = column_major(b.value + 4 * index * stride_b.value, k, n, ldb)
        column_major(c.value + 4 * index * stride_c.value, m, n, ldc)[...] = left @ right
    return 0


class StandInDriver(Driver):
    def __init__(self):
        self.xp, self._pinned, self._handle = strict, np.empty, None
        self._stream = types.SimpleNamespace(synchronize=lambda: None)
        self._library = types.SimpleNamespace(cublasSgemmStridedBatched=sgemm_strided_batched)
        self.sources, self.uploads, self.replays, self.capturing = set(), 0, 0, False

    active = staticmethod(contextlib.nullcontext)

    def upload(self, host, into=None):
        assert not self.capturing
        self.uploads += 1
        return super().upload(host, into)

    def _kernel(self, source, name):
        def launch(grid, block, arguments):
            kinds = {np.int32: ctypes.c_int, np.float32: ctypes.c_float}
            assert grid[0] > 0 and all(
                type(x) in kinds or (x.dtype == "float32" and x.flags.c_contiguous) for x in arguments
            )
            passed = [
                kinds[type(x)](x) if type(x) in kinds else ctypes.c_void_p(x.data.ptr) for x in arguments
            ]
            getattr(host_library(source), name)(*passed)

        self.sources.add(source)
        return launch

    def capture(self, work):
        def replay():
            self.replays, self.capturing = self.replays + 1, True
            try:
                return work()
            finally:
                self.capturing = False

        return replay

    def free_unused(self):
        pass
