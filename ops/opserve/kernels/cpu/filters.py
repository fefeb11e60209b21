"""Linear filters of signals: a convolution with few taps, and a recursive filter of low order."""

from opserve.expr.sizes import larger
from opserve.kernels.cpu.control import loop, share
from opserve.kernels.cpu.launch import Launch, task_count
from opserve.kernels.cpu.staging import Cell, Staged, at_least, at_most, fma
from opserve.kernels.cpu.target import LANES
from opserve.kernels.cpu.views import View

_BLOCK = 4 * LANES  # results whose sums are in registers at once


def _convolve(
    task: Staged, signal: Staged, taps: Staged, target: Staged, sizes: tuple[Staged, ...], tasks: Staged
) -> None:
    """`target` starts with result `first` of the full convolution."""
    length, count, first, blocks = sizes
    for block in loop(*share(task, tasks, blocks)):
        start = count - 1 + block * _BLOCK
        sums = {at: Cell(taps.broadcast().of(0)) for at in range(0, _BLOCK, LANES)}
        for tap in loop(0, count):
            for at, total in sums.items():
                total.value = fma((signal + (start + at - tap)).load(), (taps + tap).broadcast(), total.value)
        for at, total in sums.items():
            (target + (start + at - first)).store(total.value)
    # Before and after the blocks, one at a time. Zeros for padding would make NaN of an infinite tap.
    ends = (first, count - 1), (count - 1 + blocks * _BLOCK, length + count - 1 - first)
    for start, stop in ends:
        for at in loop(*(start + x for x in share(task, tasks, stop - start))):
            total = Cell(taps.broadcast().of(0))
            for tap in loop(at_least(at - length + 1, 0), at_most(at + 1, count)):
                total.value = fma((signal + (at - tap)).broadcast(), (taps + tap).broadcast(), total.value)
            (target + (at - first)).store_first(total.value)


def convolve(signal: View, taps: View, target: View, is_full: bool, threads: int) -> Launch:
    """Of vectors without gaps. There are no more taps than samples."""
    length, count = signal.size, taps.size
    blocks = (length - count + 1) // _BLOCK
    tasks = task_count(work := target.size * (8 + count), threads, larger(blocks, 1))
    sizes = length, count, 0 if is_full else count - 1, blocks
    return Launch(_convolve, tasks, work, signal.address, taps.address, target.address, sizes, tasks)


def _recur(
    task: Staged,
    signals: Staged,
    states: Staged,
    taps: tuple[Staged, ...],
    feedback: tuple[Staged, ...],
    target: Staged,
    shape: tuple[Staged, Staged],
    tasks: Staged,
) -> None:
    """In the transposed direct form, with SciPy's roundings, to which a sharp filter is sensitive."""
    rows, length = shape
    b, a = ([x.broadcast() for x in addresses] for addresses in (taps, feedback))
    for row in loop(*share(task, tasks, rows)):
        delays = [Cell((states + (row * len(a) + lag)).broadcast()) for lag in range(len(a))]
        for at in loop(row * length, (row + 1) * length):
            x = (signals + at).broadcast()
            (target + at).store_first(y := delays[0].value + b[0] * x)
            for lag, delay in enumerate(delays, 1):
                fed = x * b[lag] if lag < len(b) else x.of(0)
                delay.value = (delays[lag].value + fed if lag < len(a) else fed) - y * a[lag - 1]


def recursive_filter(
    signals: View, states: View, taps: View, feedback: View, target: View, threads: int
) -> Launch:
    """Along the rows of matrices. No view has gaps."""
    tasks = task_count(work := 32 * target.size, threads, signals.shape[0])
    b, a = (tuple(x.address + at for at in range(x.size)) for x in (taps, feedback))
    return Launch(
        _recur, tasks, work, signals.address, states.address, b, a, target.address, signals.shape, tasks
    )
