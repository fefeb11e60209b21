"""What this process may use of the machine. Limits come from its control group and those above it."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

MOUNT, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_NO_LIMIT = 1 << 62  # cgroup v1 writes "none" as a number near 2^63


def available_cores(mount: Path | None = None) -> int:
    """The cores that we may run on, or fewer where a CPU quota is lower."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu", mount or MOUNT):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:  # cgroup v2, then v1
            if len(quota := [number for file in files for number in _numbers(group / file)]) == 2:
                cores = min(cores, max(1, quota[0] // quota[1]))
    return cores


def memory_limit() -> int | None:
    """The lowest limit on the memory of this process together with its children."""
    found = [_NO_LIMIT]
    for group in _groups("memory", MOUNT):
        found += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
        # Version 1 also tells the limit of parents that a container can't see.
        found.append(_statistics(group).get("hierarchical_memory_limit", _NO_LIMIT))
    return min(found) if min(found) < _NO_LIMIT else None


def groups_killed_whole() -> list[Path]:
    """The groups with a memory limit at which the kernel would kill all their processes, and not just one."""
    found, dies_whole = [], False
    for group in _groups("memory", MOUNT):
        dies_whole |= _numbers(group / "memory.oom.group") == [1]
        if dies_whole and _numbers(group / "memory.max"):
            found.append(group)
    return found


def memory_left(group: Path) -> int:
    """Below a version 2 group's limit. Cached files count as free, since the kernel can drop them."""
    statistics = _statistics(group)
    cached = statistics.get("active_file", 0) + statistics.get("inactive_file", 0)
    limit, used = _numbers(group / "memory.max") or [_NO_LIMIT], _numbers(group / "memory.current") or [0]
    return limit[0] - used[0] + cached


def _groups(controller: str, mount: Path) -> list[Path]:
    """The folders of our own group and then its parents, in version 1 if that has the controller."""
    entries = [line.split(":", 2) for line in _text(MEMBERSHIP).splitlines()]
    paths = {name: path for _, names, path in entries for name in names.split(",")}
    in_version_1 = controller in paths and (mount / controller).is_dir()
    top = mount / controller if in_version_1 else mount
    parts = PurePosixPath(paths.get(controller if in_version_1 else "", "/")).parts[1:]
    # A container may have its own group mounted at the top, and still be told the whole path from the host's.
    while parts and (".." in parts or not os.path.isdir(top.joinpath(*parts))):  # noqa: PTH112  (never raises)
        parts = parts[1:]
    return [top.joinpath(*parts[:depth]) for depth in range(len(parts), -1, -1)]


def _text(file: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""


def _numbers(file: Path) -> list[int]:
    """Without "max" and -1, which mean no limit."""
    return [int(word) for word in _text(file).split() if word.isdigit()]


def _statistics(group: Path) -> dict[str, int]:
    words = _text(group / "memory.stat").split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


@contextmanager
def collector_paused() -> Iterator[None]:
    """For making very many objects that last, which the garbage collector would go over again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
