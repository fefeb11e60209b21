"""Searching a sorted table, with a value in each lane."""

from opserve.kernels.cpu.control import either, loop, repeat_while, share
from opserve.kernels.cpu.conversion import in_precision
from opserve.kernels.cpu.launch import Launch, task_count
from opserve.kernels.cpu.staging import Cell, Int, Integers, Lanes, Staged, at_least, at_most, where
from opserve.kernels.cpu.target import LANES
from opserve.kernels.cpu.views import View

# That every lane is compared with, before it halves what is left. Loading a lane at a time takes far longer.
_MOST_PIVOTS = 32


def _search(
    task: Staged,
    table: Staged,
    values: Staged,
    target: Staged,
    sizes: tuple[Staged, Staged],
    dtype: str,
    is_right: bool,
    tasks: Staged,
) -> None:
    length, count = sizes
    span = length // _MOST_PIVOTS + 1

    def is_before(entries: Lanes, sought: Staged) -> Staged:
        """NaN comes last."""
        entry = in_precision(entries, dtype, dtype)
        return (
            (entry <= sought) | sought.differs(sought)
            if is_right
            else ~(entry >= sought) & entry.equals(entry)
        )

    def counted(first: Staged, stop: Staged, step: Staged, sought: Staged) -> Staged:
        found = Cell(first.to_integers())
        for pivot in loop(first + step - 1, stop, step):
            passes = is_before((table + pivot).broadcast(), sought)
            found.value = where(passes, found.value + step.to_integers(), found.value)
        return found.value

    def halved(first: Staged, sought: Staged) -> Staged:
        found, left = Cell(first), Cell(span)  # the answer is one of so many from `found` on
        for _ in repeat_while(lambda: left.value > 1):
            half = left.value // 2
            entries = ((table + (half - 1 + Int(at))).broadcast().lanes()[0] for at in found.value.lanes())
            passes = is_before(Lanes.from_lanes(entries), sought)
            found.value = where(passes, found.value + half.to_integers(), found.value)
            left.value -= half
        return found.value

    found = Cell(Integers.of(0))
    for block in loop(*share(task, tasks, (count + (LANES - 1)) // LANES)):
        lanes = at_most(count - block * LANES, LANES)
        sought = in_precision((values + block * LANES).load(lanes), dtype, dtype)
        # Rising values mostly lie just after the last.
        near = at_least(Int(found.value.lanes()[-1]), 1)
        far = at_most(near + _MOST_PIVOTS, length)
        starts, ends = (is_before((table + (at - 1)).broadcast(), sought) for at in (near, far))
        for is_astray in either((~starts | ends).in_any_lane()):
            if is_astray:
                first = at_most(counted(Int.of(0), length, span, sought), (length + 1 - span).to_integers())
                found.value = halved(first, sought)
            else:
                found.value = counted(near, far, Int.of(1), sought)
        (target + block * LANES).store(found.value, lanes)


def search(table: View, values: View, target: View, is_right: bool, threads: int) -> Launch:
    """As `np.searchsorted`. No view has gaps."""
    tasks = task_count(work := 128 * target.size, threads, -(-target.size // LANES))
    views = table.address, values.address, target.address
    return Launch(_search, tasks, work, *views, (table.size, target.size), table.dtype.char, is_right, tasks)
