"""The loops and branches of compiled code."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from opserve.kernels.cpu.staging import I64, Cell, Condition, Int, Staged, building, where
from opserve.kernels.cpu.target import LANES

_FEW_VECTORS = range(8, 65)  # turns


def loop(start: Staged, stop: Staged, step: Staged = 1) -> Iterator[Staged]:
    """`range`, at run time."""
    index = Cell(Int.of(start))
    for _ in repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def repeat_while(condition: Callable[[], Condition]) -> Iterator[None]:
    builder = building.get()
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().ir, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


class _Distinct(ir.MDValue):  # type: ignore[misc]
    """A metadata node that equals no other, which llvmlite has no call for."""

    def __init__(self, module: ir.Module, *operands: ir.Value) -> None:
        super().__init__(module, operands, str(len(module.metadata)))

    def descr(self, text: list[str]) -> None:
        text.append("distinct ")
        super().descr(text)

    __hash__, __eq__ = object.__hash__, object.__eq__


def declare_parallel(back_edge: ir.Instruction, blocks: Sequence[ir.Block], turns: Staged) -> None:
    """Promise that no turn of a loop touches what another writes, so that LLVM needn't check."""
    module = back_edge.module
    group = _Distinct(module)
    for access in (x for block in blocks for x in block.instructions):
        if isinstance(access, ir.LoadInstr | ir.StoreInstr):
            access.set_metadata("llvm.access.group", group)
    name = _Distinct(module)
    name.operands = name, module.add_metadata(["llvm.loop.parallel_accesses", group])
    if isinstance(turns, int) and turns in _FEW_VECTORS:  # lest it be unrolled before it is vectorized
        name.operands += (module.add_metadata(["llvm.loop.unroll.disable"]),)
    back_edge.set_metadata("llvm.loop", name)


@contextmanager
def when(condition: Condition) -> Iterator[None]:
    with building.get().if_then(condition.ir):
        yield


def cases(value: Int, choices: Sequence[int]) -> Iterator[int]:
    """Compile the body for each choice, and run the one that equals `value`, or else the last."""
    builder = building.get()
    blocks, after = [builder.append_basic_block() for _ in choices], builder.append_basic_block()
    switch = builder.switch(value.ir, blocks[-1])
    for choice, block in zip(choices, blocks, strict=True):
        switch.add_case(I64(choice), block)
        builder.position_at_end(block)
        yield choice
        builder.branch(after)
    builder.position_at_end(after)


def either(condition: Condition) -> Iterator[bool]:
    """Compile the body for a condition that holds and for one that doesn't."""
    return map(bool, cases(where(condition, Int.of(1), 0), (1, 0)))


def vector_loop(length: Int, start: Staged = 0) -> Iterator[tuple[Staged, Staged]]:
    """Offsets of whole vectors, each with the count None; then that of the remainder, with its count."""
    whole = length // LANES * LANES
    for offset in loop(start, whole, LANES):
        yield offset, None
    with when(whole < length):
        yield whole, length - whole


def interleaved(bodies: Sequence[Callable[[], Staged]]) -> list[Staged]:
    """The results of bodies that don't depend on each other, whose instructions take turns.

    A processor looks too short a way ahead to overlap long formulas by itself.
    """
    builder = building.get()
    block, results = builder.block, []
    edges = [len(block.instructions)]
    for body in bodies:
        results.append(body())
        edges.append(len(block.instructions))
    if builder.block is block:  # or they have branched
        parts = [block.instructions[start:end] for start, end in itertools.pairwise(edges)]
        block.instructions[edges[0] :] = filter(None, itertools.chain(*itertools.zip_longest(*parts)))
    return results


def share(index: Staged, parts: Staged, total: Staged) -> tuple[Staged, Staged]:
    """The start and end of one of `parts` nearly equal pieces of `total`."""
    return index * total // parts, (index + 1) * total // parts
