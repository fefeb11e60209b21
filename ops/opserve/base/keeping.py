"""Objects as entries of the cache on disk. Their large arrays are files of their own, which are mapped."""

import io
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from opserve.base import disk_cache
from opserve.base.arrays import Array, DType, read_only
from opserve.base.errors import OpserveError, note_fallback
from opserve.base.sources import imported_digest
from opserve.base.system import collector_paused

T = TypeVar("T")

LARGE = 1 << 16  # bytes
_LINE, _ALIGNED_FROM = 64, 256  # kernels are quicker on arrays that start on a cache line
_VERSIONS = sys.version, np.__version__


class _Pickler(pickle.Pickler):
    def __init__(self, file: Any, reduced: Callable[[Any], Any], writes: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._reduced, self._writes = reduced, writes

    def reducer_override(self, thing: Any) -> Any:
        """An array keeps its strides, which a plan's tables rely on."""
        if type(thing) is not np.ndarray or thing.dtype.kind not in "biufc" or not thing.size:
            return self._reduced(thing)
        start, layout = thing.ctypes.data, (thing.shape, thing.dtype, thing.strides)
        low, high = (
            (start, start + thing.nbytes)
            if thing.flags.c_contiguous
            else np.lib.array_utils.byte_bounds(thing)
        )
        if high - low < LARGE:
            return _copied, (_bytes(thing, low, high).tobytes(), start - low, *layout)
        file = disk_cache.mapping_of(thing)
        if isinstance(file, disk_cache.Mapped) and (not self._writes or file.is_on_disk):
            return _mapped, (file.name, file.size, start - file.address, *layout)
        content = _bytes(thing, low, high)
        name = disk_cache.keep(content) if self._writes else disk_cache.digest(content)
        return _mapped, (name, high - low, start - low, *layout)


def _bytes(array: Array, low: int, high: int) -> Array:
    """All from its lowest address to its highest."""
    if array.flags.c_contiguous:
        return array.reshape(-1).view("uint8")
    interface = {"version": 3, "shape": (high - low,), "typestr": "|u1", "data": (low, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=array))


def _copied(content: bytes, offset: int, shape: Any, dtype: DType, strides: Any) -> Array:
    if len(content) < _ALIGNED_FROM:
        return np.ndarray(shape, dtype, content, offset, strides)
    memory = np.empty(len(content) + _LINE, "uint8")
    memory[(start := -memory.ctypes.data % _LINE) :][: len(content)] = np.frombuffer(content, "uint8")
    return read_only(np.ndarray(shape, dtype, memory, start + offset, strides))


def _mapped(name: str, size: int, offset: int, shape: Any, dtype: DType, strides: Any) -> Array:
    return np.ndarray(shape, dtype, np.asarray(disk_cache.mapped(name, size)), offset, strides)


def _as_it_is(thing: Any) -> Any:
    return NotImplemented


def _pickled(thing: Any, reduced: Callable[[Any], Any] = _as_it_is, writes: bool = True) -> bytes:
    pickler = _Pickler(file := io.BytesIO(), reduced, writes)
    pickler.fast = not writes  # then equal things give equal bytes, whichever of their parts are shared
    pickler.dump(thing)
    return file.getvalue()


def content_digest(thing: Any) -> str:
    """Of something without cycles. Nothing is written."""
    with collector_paused():
        return disk_cache.digest(_pickled(thing, writes=False))


def in_shared_files(thing: T) -> T:
    """The same, with its large arrays where all processes hold them once; or else as it is."""
    try:
        return pickle.loads(_pickled(thing))  # type: ignore[no-any-return]
    except OSError as error:
        note_fallback(
            "weights are held by each process", f"the cache can't take them: {error.strerror or error}"
        )
        return thing


def path_of(kind: str, key: Any) -> Path | None:
    """Where what `key` determines is kept. None while opserve's own files are being changed."""
    source = imported_digest()
    return disk_cache.folder() / kind / disk_cache.digest(f"{source} {_VERSIONS} {key}") if source else None


def save(path: Path, thing: Any, reduced: Callable[[Any], Any] = _as_it_is) -> None:
    """`reduced` may give another way to pickle a part."""
    try:
        with collector_paused():
            disk_cache.write(path, _pickled(thing, reduced))
    except (OSError, pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        note_fallback("it isn't kept for the next start", str(error))


def load(path: Path) -> Any:
    """None if it isn't there, or a file of its weights has gone."""
    if (content := disk_cache.read(path)) is not None:
        with suppress(OSError, OpserveError), collector_paused():
            return pickle.loads(content)
    return None
