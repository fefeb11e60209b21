"""Which steps the CPU computes in loops, with NumPy's dtypes, and which of them share a loop."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import FLOAT32, FLOAT64, DType
from opserve.expr.algebra import is_integer
from opserve.expr.nodes import FLOAT, Apply, FloatImm, PrimExpr, Var, spliced
from opserve.expr.sizes import is_given, usual
from opserve.kernels.cpu.conversion import WRAPPED
from opserve.kernels.cpu.functions import VECTOR_FUNCTIONS, cost_of
from opserve.operators.call import Call
from opserve.primitives.elementwise import Elementwise
from opserve.program.form import Program, Step, Symbol
from opserve.runtime.constants import Constants
from opserve.runtime.planner import BOOL, Formula, Planner, parse

REDUCTIONS = {
    "np::sum": "sum",
    "np::mean": "sum",
    **dict.fromkeys(("np::max", "np::any"), "max"),
    **dict.fromkeys(("np::min", "np::all"), "min"),
}
PRECISIONS = (FLOAT32, FLOAT64)

_ON_BOOLEANS = {
    **dict.fromkeys(("add", "bitwise_or"), "max(lhs, rhs)"),
    "bitwise_and": "lhs * rhs",
    "bitwise_xor": "lhs != rhs",
    "invert": "data == 0",
}
_ON_INTEGERS = ("add", "subtract", "multiply", "square", "negative", "maximum", "minimum", "where")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_INT64 = np.dtype("int64")
_EXACT_INTEGERS = 2**53  # a formula's numbers are floats
_UNCACHED = 1 << 17  # elements, from which a value goes through memory between two loops
_PASS = 16  # instructions that take as long as reading or writing a vector there
_X = Var("x", FLOAT)


def is_real(dtype: DType) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def is_size(operand: Any) -> bool:
    return isinstance(operand, PrimExpr) and is_integer(operand) and is_given(operand)


class _Operand(NamedTuple):
    dtype: DType
    constant: bytes | None  # its one element, if that is known; as bytes, since 0.0 isn't -0.0


def _number(operand: Any) -> Any:
    """A Python number, or a constant of one element."""
    if not isinstance(operand, _Operand):
        return None if isinstance(operand, PrimExpr) else operand
    return None if operand.constant is None else np.frombuffer(operand.constant, operand.dtype)[0]


@lru_cache(maxsize=4096)
def _ufunc_formula(
    call: Call, inputs: tuple[_Operand, ...], result: DType
) -> tuple[PrimExpr, dict[str, int], DType] | None:
    """The formula, the position among the inputs of each of its names but the sizes, and its precision."""
    operator: Any = call.operator
    name, row = operator.name.removeprefix("np::"), operator.row
    operands = dict(zip(row.operands, operator.operands(call.env, inputs), strict=True))
    precision = _precision_of(name, operands, result)
    if precision is None:
        return None
    text = _ON_BOOLEANS.get(name, row.formula) if result == BOOL else row.formula
    if name in VECTOR_FUNCTIONS:
        tree: PrimExpr = Apply(name, tuple(Var(x, FLOAT) for x in row.operands), FLOAT)
    elif text:
        tree = parse(text, row.operands)
    else:
        return None
    with np.errstate(over="ignore"):
        given = {role: _number(operand) for role, operand in operands.items()}
        numbers = {role: FloatImm(precision.type(x)) for role, x in given.items() if x is not None}
    tensors = (role for role, operand in operands.items() if isinstance(operand, _Operand))
    places = {role: place for place, role in enumerate(tensors) if role not in numbers}
    if name == "power" and numbers.get("rhs") == 0.5:  # as in NumPy, also for -0.0 and -inf
        tree = parse("sqrt(lhs)", row.operands)
    return (spliced(tree, numbers), places, precision) if places else None


def _precision_of(name: str, operands: dict[str, Any], result: DType) -> DType | None:
    """In which of float32, float64 and int64 a ufunc gives NumPy's answer, if in any."""
    numbers = [1 if isinstance(x, PrimExpr) else x for x in operands.values() if not isinstance(x, _Operand)]
    if any(isinstance(x, complex) for x in numbers) or (numbers and "logical" in name):
        return None
    if name == "where":
        condition = operands["condition"]
        if not isinstance(condition, _Operand) or condition.dtype == FLOAT64 != result:
            return None
    if result.kind == "f":
        return result if result in PRECISIONS else None
    dtypes = [x.dtype for x in operands.values() if isinstance(x, _Operand)]
    if all(np.can_cast(x, _INT64) for x in dtypes) and not any(isinstance(x, float) for x in numbers):
        if result == BOOL == np.result_type(*dtypes, *numbers):
            return FLOAT32
        if any(isinstance(x, PrimExpr) for x in operands.values()) and result not in (BOOL, _INT64):
            return None  # NumPy refuses a number that the dtype can't hold
        given = [x for x in map(_number, operands.values()) if x is not None]
        is_known = name in (_COMPARISONS if result == BOOL else _ON_INTEGERS)
        return _INT64 if is_known and all(abs(int(x)) <= _EXACT_INTEGERS for x in given) else None
    common = np.result_type(*dtypes, *numbers)
    has_floats = any(x.kind == "f" for x in dtypes) or any(isinstance(x, float) for x in numbers)
    return common if result == BOOL and has_floats and common in PRECISIONS else None


class LoopPlanner(Planner):
    def __init__(self, program: Program, constants: Constants, steps: list[Step]) -> None:
        super().__init__(program, constants, steps)
        self._plain = set(filter(self._is_plain, steps))
        # For a step that can be part of a loop, the last of that loop.
        self._ends: dict[Step, Step | None] = {}
        self._formulas: dict[Step, Formula | None] = {}
        self.sizes: dict[Symbol, PrimExpr] = {}

    def is_plain(self, step: Step) -> bool:
        """Whether it is our own operator, on numbers of any dtype, with known sizes of which none is 0."""
        return step in self._plain

    def _is_plain(self, step: Step) -> bool:
        return self.suits_kernels(step) or (
            step.call.trusted
            and all(
                value.is_given
                and self.dtype(value).kind in "biufc"
                and self.dtype(value).isnative
                and all(self.shape(value))
                for value in (*step.reads, *step.outputs)
            )
        )

    def formula(self, step: Step) -> Formula | None:
        if step not in self._formulas:
            self._formulas[step] = self._find_formula(step) if self.is_plain(step) else None
        return self._formulas[step]

    def _find_formula(self, step: Step) -> Formula | None:
        operator = step.call.operator
        if step.op != "np::cast" and not isinstance(operator, Elementwise):
            return super().formula(step) if self.suits_kernels(step) else None
        if not all(is_real(self.dtype(value)) for value in step.reads):
            return None
        return self._ufunc(step) if isinstance(operator, Elementwise) else self._cast(step)

    def _cast(self, step: Step) -> Formula | None:
        """Any but those to float16, and from floats to integers that a float32 can't hold."""
        old, new, operands = self.dtype(step.reads[0]), self.dtype(step.outputs[0]), {"x": step.reads[0]}
        precision = FLOAT64 if FLOAT64 in (old, new) else FLOAT32
        if new == BOOL:
            return Formula(parse("x != 0", ("x",)), operands, precision)
        if new.kind in "iu" and old.kind != "f":
            return Formula(_X, operands, _INT64)
        if old == FLOAT32 and new.name in WRAPPED:
            return Formula(Apply(f"as_{new.name}", (_X,), FLOAT), operands)
        return Formula(_X, operands, precision) if new in PRECISIONS else None

    def _ufunc(self, step: Step) -> Formula | None:
        operands = tuple(_Operand(self.dtype(x), self._number(x)) for x in step.reads)
        if any(isinstance(x, PrimExpr) and not is_size(x) for x in step.call.kwargs.values()):
            return None
        if not (found := _ufunc_formula(step.call, operands, self.dtype(step.outputs[0]))):
            return None
        tree, places, precision = found
        sizes = {name: self.value_of_size(x) for name, x in step.call.kwargs.items() if is_size(x)}
        return Formula(tree, {name: step.reads[place] for name, place in places.items()} | sizes, precision)

    def value_of_size(self, size: PrimExpr) -> Symbol:
        """A value of the planner's own, which is made when it is first read."""
        value = Symbol((), _INT64)
        self.sizes[value] = size
        return value

    def _number(self, value: Symbol) -> bytes | None:
        is_single = value in self.constants and self.constants[value].size == 1
        return self.constants[value].tobytes() if is_single else None

    def _may_wait(self, value: Symbol) -> bool:
        """With several consumers, if they all end in one loop, or if computing it beats storing it."""
        readers = set(self._consumers[value])
        if value in self._results or not all(self.is_plain(x) for x in readers):
            return False
        return len(readers) == 1 or self._is_inside_one_loop(value) or self._is_cheap(value)

    def _is_cheap(self, value: Symbol) -> bool:
        """Whether each reader had better compute it again. That is how backward does without most values."""
        (formula, inputs, _), readers = self.deferred[value], set(self._consumers[value])
        size = math.prod(usual(self.shape(value)))
        large = sum(math.prod(usual(self.shape(x))) == size for x in inputs)
        cost = cost_of(formula, self.precision(value) == FLOAT32)
        if size < _UNCACHED or not all(x.op in REDUCTIONS or self._takes_in(x, value) for x in readers):
            return cost == 1 and large <= 1
        # Stored, it is written once and read by each. Otherwise each reads its inputs.
        return (len(readers) - 1) * (cost + (large - 1) * _PASS) <= 2 * _PASS

    def _takes_in(self, step: Step, value: Symbol) -> bool:
        return self._keeps_shape(step, value) and self.formula(step) is not None

    def _is_inside_one_loop(self, value: Symbol) -> bool:
        pending = list(self._consumers[value])
        while pending:  # not recursion: chains may be very long
            step = pending[-1]
            if step in self._ends or not self.formula(step):
                self._ends.setdefault(pending.pop(), step if step.op in REDUCTIONS else None)
            elif unknown := [x for x in self._consumers[step.outputs[0]] if x not in self._ends]:
                pending += unknown
            else:
                self._ends[pending.pop()] = self._end_of(step.outputs[0]) or step
        return self._end_of(value) is not None

    def _end_of(self, value: Symbol) -> Step | None:
        readers = self.all_readers(value)
        ends = {self._ends[x] if x.op in REDUCTIONS or self._keeps_shape(x, value) else None for x in readers}
        return ends.pop() if len(ends) == 1 else None

    def _keeps_shape(self, step: Step, value: Symbol) -> bool:
        return [x.shape for x in step.outputs] == [value.shape]
