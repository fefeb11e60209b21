"""The cache on disk: machine code, weights, models as they were read, and plans.

Processes share it. An entry appears whole or not at all, and may go at any time. Where the folder is missing,
full or read-only, nothing is found in it and nothing kept.
"""

import ctypes
import hashlib
import mmap
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from opserve.base.arrays import Array
from opserve.base.files import DRAFTS_PREFIX, replacing

_KINDS = ("kernels", "objects", "weights", "models", "plans")  # the folder may hold others' files too
_USUAL_LIMIT = 8 << 30
_OLDEST_DRAFT = 3600  # seconds; its writer has been killed

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_room: dict[Path, int] = {}  # bytes that this process may write before it counts them all again


def folder() -> Path:
    import platformdirs  # which the light client lacks; it keeps nothing

    return Path(os.environ.get("OPSERVE_CACHE_DIR") or platformdirs.user_cache_dir("opserve"))


def digest(content: Any) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


def read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(memoryview(stored)[32:]).digest():
            _note_use(path)
            return stored[32:]
    return None


def write(path: Path, content: bytes) -> None:
    """The checksum shows what a power cut has damaged."""
    with suppress(OSError):
        _write(path, hashlib.sha256(content).digest() + content, durable=False)


def _write(path: Path, content: Any, durable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if _room.get(root := folder(), 0) < len(content):
        _room[root] = _made_room(root, len(content))
    _room[root] -= len(content)
    with replacing(path, durable=durable) as (draft,):
        draft.write_bytes(content)


def _note_use(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def _made_room(root: Path, wanted: int) -> int:
    """Delete what has gone unused for longest. The cache leaves half of the free space to others."""
    files = []
    for kind in _KINDS:
        for parent, _, names in os.walk(root / kind):
            with suppress(FileNotFoundError):  # another process is at it too
                if DRAFTS_PREFIX not in parent:
                    files += [(Path(parent, name).stat(), Path(parent, name)) for name in names]
                elif Path(parent).stat().st_mtime < time.time() - _OLDEST_DRAFT:
                    shutil.rmtree(parent, ignore_errors=True)
    used = sum(status.st_size for status, _ in files)
    limit = min(
        int(os.environ.get("OPSERVE_CACHE_BYTES", _USUAL_LIMIT)), (used + shutil.disk_usage(root).free) // 2
    )
    if wanted > limit:
        raise OSError("it is larger than the cache")
    room = max(wanted, limit // 16)
    for status, path in sorted(files, key=lambda file: file[0].st_mtime):
        if used + room > limit:
            path.unlink(missing_ok=True)
            used -= status.st_size
            with suppress(OSError):
                path.parent.rmdir()
    return room


class Mapped:
    """A file of weights, for NumPy. Python's own `mmap` would keep a descriptor open for each."""

    def __init__(self, name: str, size: int) -> None:
        with (path := folder() / "weights" / name).open("rb") as file:
            if os.fstat(file.fileno()).st_size != size:
                raise OSError("it has been cut short")
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), "it can't be mapped")
        _note_use(path)
        self.name, self.size, self.address = name, size, address
        self._span, self._libc = (ctypes.c_void_p(address), ctypes.c_size_t(size)), _libc
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}

    @property
    def is_on_disk(self) -> bool:
        return (folder() / "weights" / self.name).exists()

    def release(self) -> None:
        self._libc.madvise(*self._span, mmap.MADV_DONTNEED)

    def __del__(self) -> None:
        if hasattr(self, "_span"):
            self._libc.munmap(*self._span)


_open: WeakValueDictionary[str, Mapped] = WeakValueDictionary()


def mapped(name: str, size: int) -> Mapped:
    return _open.get(name) or _open.setdefault(name, Mapped(name, size))


def keep(content: Array) -> str:
    """The name of a file of these bytes. Mapping it reads no checksum, so it goes to the disk first."""
    path = folder() / "weights" / digest(content)
    if not path.exists() or path.stat().st_size != content.size:
        _write(path, content, durable=True)
    return path.name


def mapping_of(array: Any) -> Any:
    """The mapped file that an array lies in: ours, or another that is only read."""
    while array is not None and not isinstance(array, Mapped | mmap.mmap):
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return array if isinstance(array, Mapped) or (array is not None and memoryview(array).readonly) else None


def release(array: Array) -> None:
    """Let go of the pages of the file that it lies in, if any. They come back if they are read again."""
    if isinstance(mapping := mapping_of(array), Mapped):
        mapping.release()
    elif mapping is not None:
        mapping.madvise(mmap.MADV_DONTNEED)
