"""The sums of a formula along the rows of images, whose vectors run along the channels. And running sums."""

from collections.abc import Mapping

from opserve.expr.nodes import PrimExpr, size
from opserve.kernels.cpu.control import either, loop, share, vector_loop
from opserve.kernels.cpu.elementwise import Operand, evaluate
from opserve.kernels.cpu.launch import Launch, Static, task_count
from opserve.kernels.cpu.staging import Cell, LongSum, Staged, at_least, where
from opserve.kernels.cpu.views import Image, View
from opserve.kernels.formulas import generalized


def _sum_rows(
    task: Staged,
    formula: PrimExpr,
    constants: tuple[Staged, ...],
    sources: tuple[Image, ...],
    target: Image,
    channels: Staged,
    rows: Staged,
    tasks: Staged,
) -> None:
    for row in loop(*share(task, tasks, rows)):
        image, y = row // target.height, row % target.height
        for channel, count in vector_loop(channels):
            total, places = LongSum(), [Cell(x.at(image, y, 0) + channel) for x in sources]
            for _ in loop(0, sources[0].width):
                total.add(evaluate(formula, [*(place.value.load(count) for place in places), *constants]))
                for place, source in zip(places, sources, strict=True):
                    place.value += source.pixel_stride
            (target.at(image, y, 0) + channel).store(total.value, count)


def sum_rows(formula: PrimExpr, operands: Mapping[str, View], target: View, threads: int) -> Launch:
    """The others broadcast to the first operand, whose shape the target has, but for a width of 1."""
    shape = next(iter(operands.values())).shape
    sources = tuple(view.broadcast(shape).image() for view in operands.values())
    general, constants = generalized(formula, tuple(operands))
    work, rows = target.size * shape[3] * (4 + size(formula)), shape[0] * shape[2]
    tasks = task_count(work, threads, rows)
    arguments = Static(general), constants, sources, target.image(), shape[1], rows, tasks
    return Launch(_sum_rows, tasks, work, *arguments)


def _running_sums(
    task: Staged, source: Operand, target: Operand, shape: tuple[Staged, ...], tasks: Staged
) -> None:
    """Term after term, as NumPy adds them."""
    outer, length, width = shape
    for block in loop(*share(task, tasks, outer)):
        terms, sums = (x.data + block * x.strides[0] for x in (source, target))
        for is_single in either(width.equals(1)):
            if is_single:
                total = Cell(terms.broadcast().of(-0.0))
                for at in loop(0, length):
                    total.value += (terms + at * source.strides[1]).broadcast()
                    (sums + at * target.strides[1]).store_first(total.value)
                continue
            for at in loop(0, length):
                for offset, count in vector_loop(width):
                    term = (terms + (at * source.strides[1] + offset)).load(count)
                    before = (sums + (at_least(at - 1, 0) * target.strides[1] + offset)).load(count)
                    (sums + (at * target.strides[1] + offset)).store(
                        where(at > 0, before + term, term), count
                    )


def running_sums(source: View, target: View, threads: int) -> Launch:
    """Along the middle one of three axes, of which the last has no gaps."""
    tasks = task_count(work := 8 * target.size, threads, target.shape[0])
    operands = (Operand.of(x, x.strides) for x in (source, target))
    return Launch(_running_sums, tasks, work, *operands, target.shape, tasks)
