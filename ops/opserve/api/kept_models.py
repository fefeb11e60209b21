"""Models as they were last read, whose weights are mapped from the cache and not held in memory.

A model's own file is never mapped, since its owner may write over it.
"""

import time
from collections.abc import Callable
from pathlib import Path

from opserve.base import keeping
from opserve.graph.graph import Graph
from opserve.graph.nodes import with_inner
from opserve.operators.registry import registry

_WORTH_KEEPING = 1 << 20  # bytes of files
_SETTLED = 2e9  # nanoseconds, within which a file system may give two writes one time

Stamp = tuple[str, int, int, int, int, int]


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return (
        str(path.absolute()),
        status.st_dev,
        status.st_ino,
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
    )


def kept(paths: list[Path], read: Callable[[list[Stamp]], Graph]) -> Graph:
    """What `read` gives for these files. It adds the stamp of any other that it reads, before it does."""
    stamps, now = [*map(stamp, paths)], time.time_ns()
    entry = keeping.path_of("models", (stamps, sorted({*registry.plugins, *registry.formulas})))
    if entry and (found := keeping.load(entry)) and all(map(_is_unchanged, found[0])):
        return found[1]  # type: ignore[no-any-return]
    graph = read(stamps)
    if sum(x[3] for x in stamps) < _WORTH_KEEPING:
        return graph
    graph.args, graph.aux = keeping.in_shared_files((graph.args, graph.aux))
    is_all_ours = not any(node.op == "Custom" or node.missing_op for node in with_inner(graph.nodes))
    if entry and is_all_ours and all(now - max(x[-2:]) > _SETTLED and _is_unchanged(x) for x in stamps):
        keeping.save(entry, (stamps, graph))
    return graph


def _is_unchanged(earlier: Stamp) -> bool:
    return (path := Path(earlier[0])).is_file() and stamp(path) == earlier
