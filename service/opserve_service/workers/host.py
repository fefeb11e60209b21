"""The calls that only Linux has, each with what other systems do without it."""

import ctypes
import fcntl
import os
import sys
import tempfile
import termios
from contextlib import suppress
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Otherwise every tensor's pages are mapped and faulted in anew."""
    with suppress(AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 128 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def volunteer_for_oom_kill() -> None:
    """Where the kernel ends one process when memory runs out, that should be a worker and not the server."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def resident_bytes(pid: int) -> int:
    """Nothing, once the process has gone."""
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def unsent_bytes(socket: int) -> int:
    """What the kernel holds for a connection's other end."""
    if sys.platform != "linux":
        return 0
    return int.from_bytes(fcntl.ioctl(socket, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def shared_file() -> tuple[int, str]:
    """A file in memory, and the path by which a child process can open it.

    A memfd doesn't count against /dev/shm, and goes when its process does.
    """
    if sys.platform == "linux":
        descriptor = os.memfd_create("opserve")
        return descriptor, f"/proc/{os.getpid()}/fd/{descriptor}"
    return tempfile.mkstemp(prefix="opserve-")


def close_shared_file(descriptor: int, path: str) -> None:
    os.ftruncate(descriptor, 0)  # frees its pages, even while a worker still maps it
    os.close(descriptor)
    if sys.platform != "linux":
        Path(path).unlink()
