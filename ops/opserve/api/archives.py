"""Models as they are shipped: a zip, a .mar or a tar, with one model somewhere in it."""

import errno
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from opserve.base.errors import InvalidGraph, TooLarge, excerpt
from opserve.dialects.mxnet.files.checkpoint import MAX_FILES, models_under, only

MAX_BYTES = 8 << 30
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ENDINGS = (".zip", ".mar", ".model", ".tar", ".tar.gz", ".tgz")


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None] | None  # None for a folder, a link or a device


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ENDINGS) and path.is_file()


@contextmanager
def unpacked(archive: Path) -> Iterator[Path]:
    """The archive's one symbol or ONNX file, in a folder that lasts as long as the block."""
    with tempfile.TemporaryDirectory(prefix="opserve-") as name:
        folder = Path(name)
        try:
            _unpack(archive, folder)
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                problem = (
                    f"there is no room to unpack {archive} in {folder.parent}; set TMPDIR to another folder"
                )
                raise OSError(error.errno, problem) from None
            raise InvalidGraph(
                f"{archive} can't be unpacked; it may be cut short or no archive: {error}"
            ) from None
        if not (models := models_under(folder)):
            raise InvalidGraph(f"{archive} holds no symbol JSON and no .onnx file")
        yield only(models, f"the model in {archive}")


def _unpack(archive: Path, folder: Path) -> None:
    total = 0
    for count, member in enumerate(_members(archive)):
        total, path = total + member.size, PureWindowsPath(member.name)  # which splits at either slash
        if count >= MAX_FILES or total > MAX_BYTES:
            raise TooLarge(f"{archive} unpacks to more than {MAX_BYTES:,} bytes or {MAX_FILES:,} files")
        if path.anchor or ".." in path.parts:
            raise InvalidGraph(f"{archive} has a file outside its own folder: {excerpt(member.name)}")
        if member.open and (source := member.open()):
            target = folder.joinpath(*path.parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with source, target.open("wb") as file:
                shutil.copyfileobj(source, file)


def _members(archive: Path) -> Iterator[_Member]:
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                yield _Member(
                    info.filename, info.file_size, None if info.is_dir() else partial(zipped.open, info)
                )
    else:
        with tarfile.open(archive) as tar:
            for entry in tar:
                yield _Member(
                    entry.name, entry.size, partial(tar.extractfile, entry) if entry.isfile() else None
                )
