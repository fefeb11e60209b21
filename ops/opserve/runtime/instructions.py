"""What a CPU plan consists of, besides launches of kernels."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from opserve.kernels.cpu.launch import Launch
from opserve.kernels.cpu.views import Buffer, View
from opserve.program.form import Step, Symbol
from opserve.runtime.slicing import Sliced


class Import(NamedTuple):
    """Copy an array into the arena or, if its buffer is outside, lend it to the kernels."""

    value: Symbol
    view: View


class Reference(NamedTuple):
    """Run a step's reference implementation. Those of its inputs that are in the arena have views."""

    step: Step
    views: dict[Symbol, View]


class InSlices(NamedTuple):
    """Run plans of a `Sliced` step's own. Its outputs, and those inputs that are in the arena, have views."""

    step: Sliced
    views: dict[Symbol, View]
    scratch: Buffer  # for their arenas, whose size is known once they are planned


Views: TypeAlias = Mapping[Symbol, View]
Instruction: TypeAlias = Launch | Import | Reference | InSlices
