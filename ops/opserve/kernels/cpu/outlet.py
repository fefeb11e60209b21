"""Any formula of a layer's sums, computed while they are still in the first cache.

The formula is a function of its own, which the layer's kernel calls for a few rows of sums at a time. So a
new formula compiles quickly, and all share the layer's code.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from opserve.base.arrays import FLOAT32, DType
from opserve.expr.nodes import PrimExpr
from opserve.kernels.cpu.control import interleaved, loop, vector_loop
from opserve.kernels.cpu.conversion import as_stored, element_type
from opserve.kernels.cpu.elementwise import Body, Operand
from opserve.kernels.cpu.launch import Launch, Static, words_at
from opserve.kernels.cpu.requantizing import shortened_rounding
from opserve.kernels.cpu.staging import Pointer, Staged, building
from opserve.kernels.cpu.views import View

_AT_ONCE = 4  # rows


class Sums(NamedTuple):
    """Where some sums lie, and which part of the layer's result they are. A row is a pixel."""

    data: Staged
    stride: Staged
    row: Staged
    rows: Staged
    column: Staged
    columns: Staged


def _apply(address: Staged, dtype: str, body: Body, sources: tuple[Operand, ...], target: Operand) -> None:
    given = Sums(*words_at(address, len(Sums._fields)))
    sums = Pointer(building.get().inttoptr(given.data.ir, element_type(dtype).as_pointer()))
    operands = [Operand(sums, (given.stride, 1), dtype), *sources]

    for offset, count in vector_loop(given.columns):

        def place(x: Operand, row: Staged, offset: Staged = offset) -> Staged:
            return x.data + ((given.row + row) * x.strides[0] + (given.column + offset) * x.strides[1])

        def load(x: Operand, row: Staged, count: Staged = count) -> Staged:
            return place(x, row).load(count) if x.strides[1] else place(x, row).broadcast()

        steady = [load(x, 0) if isinstance(x.strides[0], int) else None for x in sources]

        def result(row: Staged, offset: Staged = offset, steady: list[Staged] = steady) -> Staged:
            others = (load(x, row) if same is None else same for x, same in zip(sources, steady, strict=True))
            own = (sums + (row * given.stride + offset)).load()
            return as_stored(body.compute(operands, [own, *others]), target.dtype)

        together = given.rows // _AT_ONCE * _AT_ONCE if count is None else 0
        for first in loop(0, together, _AT_ONCE) if count is None else ():
            for at, vector in enumerate(interleaved([partial(result, first + x) for x in range(_AT_ONCE)])):
                place(target, first + at).store(vector)
        for row in loop(together, given.rows):
            place(target, row).store(result(row), count)


def outlet(formula: PrimExpr, name: str, dtype: DType, others: Mapping[str, View], target: View) -> Launch:
    """`name` stands for the sums. The views are matrices, whose columns are adjacent or all the same."""

    def operand(view: View) -> Operand:
        down, across = view.strides
        strides: Any = Static(0) if down == 0 else down, Static(0 if across == 0 else 1)
        return Operand.of(view, strides)

    body = Body.of(
        shortened_rounding(formula), [name, *others], None if target.dtype == dtype != FLOAT32 else FLOAT32
    )
    return Launch(_apply, 0, 0, dtype.char, body, tuple(map(operand, others.values())), operand(target))
