"""Writing files so that they appear whole or not at all. The light client imports this too."""

import errno
import filecmp
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

DRAFTS_PREFIX = ".opserve-draft-"  # of the folders that hold drafts, which only a killed process leaves


class _Move(NamedTuple):
    draft: Path
    target: Path


@contextmanager
def replacing(*paths: str | os.PathLike[str], durable: bool = True) -> Iterator[list[Path]]:
    """Give a draft path for each file or new folder. The drafts take their places if the block succeeds.

        with replacing("net-symbol.json", "net-0000.params") as (symbol, params):
            ...

    A draft has its file's name, and whatever else is written beside a draft appears beside that file. Put
    first the file by which readers find the others: it is never there with others that aren't its own.
    Links are followed and permissions kept. A pipe or a device is given as it is, to be written directly.
    With `durable`, the files are on the disk when the block ends.
    """
    with ExitStack() as stack:
        moves: dict[Path, _Move] = {}

        def draft_of(path: Path) -> Path:
            if _is_stream(path):
                return path
            target = Path(os.path.realpath(path))
            if any(target == move.target for move in moves.values()):
                raise OSError(errno.EINVAL, "Two of the files to write are the same file", str(path))
            if target.exists() and not os.access(target, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
            try:
                folder = tempfile.mkdtemp(prefix=DRAFTS_PREFIX, dir=target.parent)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from None
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            moves[path] = _Move(Path(folder, path.name), target)
            return moves[path].draft

        yield [draft_of(Path(path)) for path in paths]
        for path, (draft, _) in list(moves.items()):
            for other in set(draft.parent.iterdir()) - {draft}:
                shutil.move(other, draft_of(path.with_name(other.name)))
        written = [move for move in moves.values() if move.draft.exists()]
        for draft, target in written:
            if durable:
                for part in *draft.rglob("*"), draft:
                    sync(part)
            _keep_permissions(target, draft)
        _publish(written, stack)
        if durable:
            for folder in {target.parent for _, target in written}:
                with suppress(PermissionError):  # a folder that we may write to but not list
                    sync(folder)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    is_folder = path.is_dir()
    if is_folder and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # from a file system that has no such call
            raise
    finally:
        os.close(descriptor)


def _is_stream(path: Path) -> bool:
    """/dev/stdout may lead to a regular file, but one that the shell holds open, so it can't be replaced."""
    folder = Path(os.path.realpath(path.parent))
    if folder.match("/dev/fd") or folder.match("/proc/*/fd"):
        return True
    return path.exists() and (
        not path.is_file() or (path.is_symlink() and _is_stream(folder / path.readlink()))
    )


def _keep_permissions(old: Path, new: Path) -> None:
    if not old.exists():
        return
    status = old.stat()
    if hasattr(os, "chown"):
        for owner in (-1, status.st_gid), (status.st_uid, -1):
            with suppress(OSError):  # only root can give a file away
                os.chown(new, *owner)
    with suppress(OSError):  # FAT and some network disks have no modes
        new.chmod(stat.S_IMODE(status.st_mode))


def _publish(moves: list[_Move], cleanup: ExitStack) -> None:
    """Several names can't change at once, so the first is taken away before the others, and put back last."""
    if len(moves) > 1 and moves[0].target.is_file() and filecmp.cmp(*moves[0], shallow=False):
        moves = moves[1:]  # as when only a model's weights have changed
    if len(moves) == 1:
        moves[0].draft.replace(moves[0].target)
        return
    aside = [
        (target, draft.with_name("old" if draft.name != "old" else "older"))
        for draft, target in moves
        if target.exists()
    ]
    begun: list[tuple[Path, Path]] = []
    try:
        for source, destination in *aside, *reversed(moves):
            begun.append((source, destination))
            source.replace(destination)
    except BaseException:
        postponed = cleanup.pop_all()  # if the old files can't be put back, they must not be deleted
        for source, destination in reversed(begun):
            if not source.exists():
                destination.replace(source)
        postponed.close()
        raise
