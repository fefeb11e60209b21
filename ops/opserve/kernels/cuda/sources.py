"""The kernels' source: the fixed ones, and one printed from a formula's checked tree."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from opserve.expr.nodes import COMPARISONS, PrimExpr, Var, fold

LAYERS = Path(__file__).with_name("layers.cu").read_text()

# Any other function is CUDA's own of that name, as `expf` is `exp`.
SPELLINGS = {
    **{symbol: f"{{0}} {symbol} {{1}}" for symbol in "+-*/"},
    **{symbol: f"{{0}} {symbol} {{1}} ? 1.0f : 0.0f" for symbol in COMPARISONS},
    "**": "powf({0}, {1})",
    "neg": "-{0}",
    "abs": "fabsf({0})",
    "where": "{0} != 0.0f ? {1} : {2}",
    "min": "{1} < {0} || {1} != {1} ? {1} : {0}",
    "max": "{1} > {0} || {1} != {1} ? {1} : {0}",
    "sigmoid": "1.0f / (1.0f + expf(-{0}))",
}

_FORMULA = """
extern "C" __global__ void formula(float* result, int count{parameters}) {{
    for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) {{
        {statements}
    }}
}}
"""


@lru_cache(maxsize=1024)
def formula_source(formula: PrimExpr, broadcasts: tuple[bool, ...], constants: int, rank: int) -> str:
    """For a generalized formula. Its arguments are the result, its size, its shape, each operand (with its
    strides, if it is broadcast), and the constants."""
    parameters = [f"int size{axis}" for axis in range(rank)]
    statements = ["int rest = index;"] * bool(rank)
    statements += [f"int at{axis} = rest % size{axis}; rest /= size{axis};" for axis in reversed(range(rank))]
    for slot, broadcast in enumerate(broadcasts):
        axes = range(rank if broadcast else 0)
        parameters += [f"const float* input{slot}", *(f"int stride{slot}_{axis}" for axis in axes)]
        offset = " + ".join(f"at{axis} * stride{slot}_{axis}" for axis in axes) or "index"
        statements.append(f"float v{slot} = input{slot}[{offset}];")
    parameters += [f"float v{len(broadcasts) + index}" for index in range(constants)]

    def leaf(part: PrimExpr) -> str:
        return part.name if isinstance(part, Var) else f"{part}f"

    def combine(function: str, *operands: str) -> str:
        name = f"t{len(statements)}"
        spelling = SPELLINGS.get(function, f"{function}f({', '.join(operands)})")
        statements.append(f"float {name} = {spelling.format(*operands)};")
        return name

    statements.append(f"result[index] = {fold(formula, leaf, combine)};")
    return _FORMULA.format(
        parameters="".join(f", {p}" for p in parameters), statements="\n        ".join(statements)
    )


def broadcast_layout(
    shape: Sequence[int], operands: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """The result's sizes, with neighbouring axes merged where they can be, and each operand's strides."""
    padded = [(1,) * (len(shape) - len(operand)) + tuple(operand) for operand in operands]
    groups: list[tuple[int, list[bool]]] = []
    for axis, size in enumerate(shape):
        present = [operand[axis] > 1 for operand in padded]
        if groups and groups[-1][1] == present:
            groups[-1] = (groups[-1][0] * size, present)
        elif size > 1:
            groups.append((size, present))
    own = [[size if present[slot] else 1 for size, present in groups] for slot in range(len(operands))]
    strides = [
        [math.prod(sizes[axis + 1 :]) * (size > 1) for axis, size in enumerate(sizes)] for sizes in own
    ]
    return [size for size, _ in groups], strides
