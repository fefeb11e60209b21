"""All that touches CuPy's CUDA interface or cuBLAS. Without a GPU, tests put a stand-in here."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import Unavailable

_BLOCK, _MOST_BLOCKS = 256, 1 << 16
_WORKSPACE_BYTES = 32 << 20
_CUBLAS_ALLOC_FAILED, _CUBLAS_FLOAT32_MATH, _CUBLAS_TF32_MATH = 3, 0, 3


class Matrices(NamedTuple):
    """Row-major matrices within a dense array: where the first starts, and how far apart they are."""

    array: Array
    offset: int = 0
    stride: int = 0


@cache
def _keep_subnormals(compiler: Any) -> None:
    """CuPy compiles every kernel to take a float32 below 1.2e-38 for 0, and has no option against that.

    `log(1e-40)` would be -inf. The kernels that are compiled without the flag get cache keys of their own.
    """
    compile_source, cache_key = compiler._compile_using_nvrtc_no_warning, compiler._get_cupy_cache_key

    def compile_exactly(source: str, options: Sequence[str] = (), *rest: Any, **named: Any) -> Any:
        return compile_source(source, tuple(x for x in options if x != "-ftz=true"), *rest, **named)

    compiler._compile_using_nvrtc_no_warning = compile_exactly
    compiler._get_cupy_cache_key = lambda: f"{cache_key()} with subnormals"


class Driver:
    def __init__(self, index: int) -> None:
        self._tf32 = os.environ.get("OPSERVE_TF32") == "1"
        os.environ["CUPY_TF32"] = str(int(self._tf32))  # for the reference operators
        try:
            import cupy
            import cupyx
        except ImportError as error:
            raise Unavailable(
                f"the device cuda needs CuPy, which opserve's extra `cuda` installs: {error}"
            ) from None
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            raise Unavailable(
                f"the device cuda needs a GPU and its driver, and CuPy finds none: {error}"
            ) from None
        if index >= count:
            raise Unavailable(f"there is no device cuda:{index}; CuPy finds {count} GPU(s)")
        _keep_subnormals(cupy.cuda.compiler)
        self.xp, self._pinned, self._device = cupy, cupyx.empty_pinned, cupy.cuda.Device(index)
        self._kernel = lru_cache(maxsize=1024)(cupy.RawKernel)
        with self._device:
            self._stream = cupy.cuda.Stream(non_blocking=True)
            self._start_cublas()

    def _start_cublas(self) -> None:
        """A handle of our own, since CuPy's refuses calls while a stream is being captured."""
        from cuda.pathfinder import load_nvidia_dynamic_lib

        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self._handle = ctypes.c_void_p()
        self._workspace = self.xp.empty(_WORKSPACE_BYTES, "uint8")  # so that it never allocates in a capture
        self._cublas("Create_v2", ctypes.byref(self._handle))
        self._cublas("SetStream_v2", self._handle, ctypes.c_void_p(self._stream.ptr))
        workspace = ctypes.c_void_p(self._workspace.data.ptr), ctypes.c_size_t(_WORKSPACE_BYTES)
        self._cublas("SetWorkspace_v2", self._handle, *workspace)
        self._cublas("SetMathMode", self._handle, _CUBLAS_TF32_MATH if self._tf32 else _CUBLAS_FLOAT32_MATH)

    def _cublas(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"cublas{name}")(*arguments):
            raise (MemoryError if status == _CUBLAS_ALLOC_FAILED else RuntimeError)(
                f"cublas{name} failed: {status}"
            )

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._device, self._stream:
            yield

    def upload(self, host: Array, into: Array = None) -> Array:
        """Through pinned memory, from CuPy's pool of it."""
        staged = self._pinned(host.shape, host.dtype)
        staged[...] = host
        into = self.xp.empty(host.shape, host.dtype) if into is None else into
        if host.size:
            into.set(staged)
            self._stream.synchronize()  # before the pool hands that memory out again
        return into

    def download(self, array: Array) -> Array:
        staged = self._pinned(array.shape, array.dtype)
        if array.size:
            self.dense(array).get(out=staged)
        return staged.copy()  # results may be kept for long, and pinned memory is scarce

    def dense(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else array.copy(order="C")

    def launch(self, source: str, name: str, threads: int, *arguments: Any) -> None:
        scalars = {int: np.int32, float: np.float32}
        typed = tuple(scalars[type(x)](x) if type(x) in scalars else x for x in arguments)
        self._kernel(source, name)((min(-(-threads // _BLOCK), _MOST_BLOCKS),), (_BLOCK,), typed)

    def multiply(
        self,
        left: Matrices,
        right: Matrices,
        result: Matrices,
        sizes: Sequence[int],
        transpose_right: bool = False,
    ) -> None:
        """`sizes` are the count, rows, columns and depth. cuBLAS is column-major, so it gets right @ left."""
        count, rows, columns, depth = sizes

        def described(matrices: Matrices, width: int) -> tuple[Any, ...]:
            return (
                ctypes.c_void_p(matrices.array.data.ptr + 4 * matrices.offset),
                width,
                ctypes.c_longlong(matrices.stride),
            )

        one, zero = (ctypes.byref(ctypes.c_float(number)) for number in (1, 0))
        first, second = described(right, depth if transpose_right else columns), described(left, depth)
        shape = (int(transpose_right), 0, columns, rows, depth)
        self._cublas(
            "SgemmStridedBatched",
            self._handle,
            *shape,
            one,
            *first,
            *second,
            zero,
            *described(result, columns),
            count,
        )

    def capture(self, work: Callable[[], list[Array]]) -> Callable[[], list[Array]]:
        """Record device work as a CUDA graph. The function returned replays it, into the same results."""
        pool = self.xp.cuda.MemoryPool()  # its own, so that nothing else is given the graph's memory
        with self.xp.cuda.using_allocator(pool.malloc):
            work()  # compiles the kernels, and fills the pool
            self._stream.begin_capture()
            try:
                results = work()
            finally:
                graph = self._stream.end_capture()

        def replay(kept: Any = pool) -> list[Array]:
            graph.launch(self._stream)
            return results

        return replay

    def synchronize(self) -> None:
        """Raises if the context is broken, as it stays after an illegal access."""
        self._stream.synchronize()

    def free_unused(self) -> None:
        self.xp.get_default_memory_pool().free_all_blocks()


open_driver = cache(Driver)
