"""What a server is started with. Its workers get the same; the keys are kept apart, in `Access`."""

import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
import platformdirs
from msgspec.structs import replace

from opserve.base.errors import InvalidInput
from opserve.base.system import available_cores, memory_limit

MIB = 1 << 20
KEY_VARIABLES = ("OPSERVE_API_KEY", "OPSERVE_WRITE_KEY")

AnyPath: TypeAlias = str | os.PathLike[str]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=1)]
Seconds: TypeAlias = Annotated[float, msgspec.Meta(gt=0)]

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}

PROCESS_BYTES = 128 * MIB  # Python and the libraries, in the server and in each worker
# Beside a call's working memory, a worker has a quarter as much in caches. We allow that again for weights.
_WORKER_SHARES = 1.5
_QUEUE_SHARES = 1.25  # the bodies that are held, and idle shared memory
_USEFUL_MEMORY, _LEAST_MEMORY = 1024 * MIB, 16 * MIB  # of one call


class Settings(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    store: str
    plugins: tuple[str, ...] = ()
    devices: tuple[str, ...] = ("cpu",)
    workers: Count = 1
    threads: Count = 1
    timeout: Seconds = 60
    client_timeout: Seconds = 30
    reload: bool = False
    warm: bool = False
    access_log: bool = False
    max_call_bytes: int = 256 * MIB
    max_graph_bytes: int = 2048 * MIB
    max_memory_bytes: int = 4096 * MIB
    max_session_bytes: int | None = None  # of each worker; by default, a quarter of its working memory
    max_nodes: Count = 100_000
    max_rank: Annotated[int, msgspec.Meta(ge=1, le=32)] = 32
    max_queue: Annotated[int, msgspec.Meta(ge=0)] = 256
    max_queue_bytes: int = 1024 * MIB

    @property
    def room_needed(self) -> int:
        """The memory that the server and its workers may take together, within their limits."""
        worker = PROCESS_BYTES + _WORKER_SHARES * self.max_memory_bytes
        return int(PROCESS_BYTES + _QUEUE_SHARES * self.max_queue_bytes + self.workers * worker)


def settings_for(
    plugins: Iterable[AnyPath],
    store: AnyPath | None,
    workers: int | None,
    threads: int | None,
    device: str,
    **flags: Any,
) -> Settings:
    """Check the flags, and fill in the defaults that depend on the machine."""
    cores, devices = available_cores(), [name.strip() for name in device.split(",")]
    sizes = {name: size for name, size in flags.items() if name.endswith("_bytes")}
    given = {name: _byte_size(name, size) for name, size in sizes.items() if size is not None}
    fields = {
        "store": str(Path(store or platformdirs.user_data_path("opserve") / "store").resolve()),
        "plugins": [os.fspath(plugin) for plugin in plugins],
        "devices": devices,
        "workers": len(devices) if workers is None else workers,
        "threads": 1 if threads is None else threads,
        **{name: value for name, value in flags.items() if name not in sizes},
    }
    try:
        settings = msgspec.convert(fields | given, Settings)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"a setting is wrong: {error}") from None
    if may_drop_workers := workers is None and device == "cpu":
        settings = replace(settings, workers=max(1, cores // max(settings.threads, 4)))
    if (limit := memory_limit()) is not None:
        settings = _fitted(settings, limit, given, may_drop_workers)
    _ensure_temporary_folder(settings.store)
    return replace(settings, threads=threads or max(1, cores // settings.workers))


def _fitted(settings: Settings, limit: int, given: dict[str, int], may_drop_workers: bool) -> Settings:
    """Lower the defaults until all processes together fit in a container's memory."""
    # A body that is larger than the queue is let in alone, and an uploaded graph is then copied twice.
    most = {"max_queue_bytes": limit // 8, "max_call_bytes": limit // 8, "max_graph_bytes": limit // 4}
    lowered = {name: min(size, getattr(settings, name)) for name, size in most.items()}
    settings = replace(settings, **lowered | given)
    for_workers = limit - replace(settings, workers=0).room_needed
    if may_drop_workers:
        each = PROCESS_BYTES + _WORKER_SHARES * given.get("max_memory_bytes", _USEFUL_MEMORY)
        settings = replace(settings, workers=max(1, min(settings.workers, int(for_workers / each))))
    fitting = int((for_workers / settings.workers - PROCESS_BYTES) / _WORKER_SHARES) // MIB * MIB
    memory = min(settings.max_memory_bytes, max(fitting, _LEAST_MEMORY))
    return replace(settings, max_memory_bytes=given.get("max_memory_bytes", memory))


def _ensure_temporary_folder(store: str) -> None:
    """Archives are unpacked in one, and plugins expect one. Under a read-only root it is the store's."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        os.environ["TMPDIR"] = store


def _byte_size(name: str, size: int | str) -> int:
    found = re.fullmatch(r"(\d+) ?([kmg]?)(i?b)?", str(size).lower())
    if not found:
        raise InvalidInput(f"{name}: {size!r} is not a size such as 1048576, 512KiB, 256MiB or 2GiB")
    return int(found[1]) * _UNITS[found[2]]
