"""A digest of opserve's own source, for as long as the files on disk are those that it was imported from."""

import hashlib
import os
import sys
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

_ROOT = Path(__file__).parents[1]


def _stamps() -> dict[str, tuple[int, int, int]]:
    """An installer may keep a file's modification time, but not its change time."""
    stamps = {}
    for folder, inner, names in os.walk(_ROOT):
        inner[:] = [name for name in inner if name != "__pycache__"]
        for path in (f"{folder}/{name}" for name in names if name.endswith(".py")):
            with suppress(FileNotFoundError):
                status = os.stat(path)  # noqa: PTH116  (quicker)
                stamps[path] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps


_AT_IMPORT = _stamps()


@cache
def _digest() -> str:
    digest = hashlib.sha256()
    for path in map(Path, sorted(_AT_IMPORT)):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def source_digest() -> str | None:
    """None once a file has changed, as in an upgrade: this process may then have old modules and new."""
    try:
        digest = _digest()
    except OSError:
        return None
    return digest if _AT_IMPORT and _stamps() == _AT_IMPORT else None


def imported_digest() -> str | None:
    return _digest_with(len(sys.modules))


@lru_cache(maxsize=1)
def _digest_with(module_count: int) -> str | None:
    """What was true of the imported modules stays so until there are more."""
    return source_digest()
