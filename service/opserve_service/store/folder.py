"""Files that are whole or absent, whatever happens: named records, and blobs named by their content.

Writers take turns under a lock. Readers need none, since every file arrives by a rename.
"""

import fcntl
import hashlib
import mmap
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec

from opserve.base.errors import Conflict, InvalidInput, StoreFailed, Unavailable, excerpt
from opserve.base.files import sync
from opserve.operators.registry import NAME

FORMAT = 1
_RETRY_SECONDS = 0.005
R = TypeVar("R")

# A worker replaces this, so that waiting for the disk doesn't count against a call's time limit.
while_on_disk: Callable[[], AbstractContextManager[Any]] = nullcontext


class _Sealed(msgspec.Struct):
    name: str
    sha256: str
    record: msgspec.Raw


def _sha256(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


def _take(lock: IO[bytes]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def checksum_of(pieces: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def check_name(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InvalidInput(
            f"{excerpt(name)} can't be stored: a name is up to 128 letters, digits, _, . and -, "
            "and starts with neither . nor -"
        )


class Folder:
    def __init__(self, path: str, patience: float) -> None:
        """A writer waits `patience` seconds for its turn."""
        self.path, self._patience = Path(path), patience
        marker = self.path / "format"
        if not marker.exists():
            with self._failing():
                for part in "graphs", "ops", "blobs":
                    (self.path / part).mkdir(parents=True, exist_ok=True)
            with self.writing():
                self._publish([f"{FORMAT}\n".encode()], lambda _: marker)
        if (found := marker.read_text(errors="replace").strip()) != str(FORMAT):
            raise StoreFailed(f"the store {path} has format {excerpt(found)}; this release reads {FORMAT}")

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreFailed(f"the store can't be written: {error.strerror}") from error

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the lock that every change needs."""
        with while_on_disk(), self._failing(), (self.path / "lock").open("ab") as lock:
            deadline = time.monotonic() + self._patience
            while not _take(lock):
                if time.monotonic() > deadline:
                    raise Unavailable(
                        f"another writer has held the store's lock for {self._patience:g} seconds"
                    )
                time.sleep(_RETRY_SECONDS)
            yield

    def _publish(self, pieces: Iterable[Any], destination: Callable[[str], Path]) -> str:
        """Write, sync and rename. Under the lock one draft will do, and the next replaces a stale one."""
        draft, digest = self.path / "draft", hashlib.sha256()
        try:
            with draft.open("wb") as file:
                for piece in pieces:
                    digest.update(piece)
                    file.write(piece)
            sync(draft)
            sync(draft.replace(destination(digest.hexdigest())).parent)
        finally:
            draft.unlink(missing_ok=True)
        return digest.hexdigest()

    def names(self, kind: str) -> list[str]:
        return sorted(path.stem for path in (self.path / kind).glob("*.json") if NAME.fullmatch(path.stem))

    def _sealed(self, kind: str, name: str) -> _Sealed | None:
        try:
            with open(f"{self.path}/{kind}/{name}.json", "rb", buffering=0) as file:  # noqa: PTH123  (quicker)
                return msgspec.json.decode(file.read(), type=_Sealed)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise StoreFailed(f"the stored entry {kind}/{name} is damaged: {error}") from None

    def read(self, kind: str, name: str, record: type[R]) -> R | None:
        sealed = self._sealed(kind, name) if NAME.fullmatch(name) else None
        if sealed is None or (sealed.name != name and sealed.name.lower() == name.lower()):
            return None  # the second on a file system that ignores case
        if sealed.name != name or _sha256(sealed.record) != sealed.sha256:
            raise StoreFailed(f"the stored entry {kind}/{name} is damaged: its checksum doesn't match")
        return msgspec.json.decode(sealed.record, type=record)

    def write(self, kind: str, name: str, record: Any) -> None:
        check_name(name)
        path = self.path / kind / f"{name}.json"
        if path.exists() and name not in self.names(kind):
            raise Conflict(f"this file system can't tell {name!r} from a stored name in another case")
        encoded = msgspec.json.encode(record)
        self._publish(
            [msgspec.json.encode(_Sealed(name, _sha256(encoded), msgspec.Raw(encoded)))], lambda _: path
        )

    def delete(self, kind: str, name: str) -> bool:
        if name not in self.names(kind):
            return False
        (self.path / kind / f"{name}.json").unlink()
        sync(self.path / kind)
        return True

    def write_blob(self, pieces: Iterable[Any]) -> str:
        return self._publish(pieces, lambda digest: self.path / "blobs" / digest)

    def read_blob(self, digest: str) -> Any:
        """The checked bytes, mapped: every worker shares their pages."""
        with while_on_disk(), (self.path / "blobs" / digest).open("rb") as file:
            empty = os.fstat(file.fileno()).st_size == 0
            data = b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if _sha256(data) != digest:
                raise OSError(0, f"the checksum of blob {digest[:12]} doesn't match")
        if data:
            data.madvise(mmap.MADV_DONTNEED)  # most of it is never read again, once it has been packed  # type: ignore[union-attr]
        return data

    def keep_blobs(self, digests: set[str]) -> None:
        for path in (self.path / "blobs").iterdir():
            if path.name not in digests and len(path.name) == 64:
                path.unlink()
