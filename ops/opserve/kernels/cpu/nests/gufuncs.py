"""Fourier transforms and decompositions inside a loop, as calls of the C loops of NumPy's own gufuncs."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from opserve.base.arrays import FLOAT64, DType
from opserve.kernels.cpu.nests.algebra import as_dtype
from opserve.kernels.cpu.nests.arrays import (
    Array,
    Shape,
    Stored,
    dense_strides,
    on_stack,
    size_of,
    swapped,
    times,
)
from opserve.kernels.cpu.nests.elements import scalar
from opserve.kernels.cpu.nests.numbers import INT64, Number, constant, function_of, where
from opserve.kernels.cpu.nests.reductions import added_up
from opserve.kernels.cpu.nests.routines import GUFUNC_PREFIX, gufunc_loop, numpys_gufunc
from opserve.kernels.cpu.nests.scope import Scope
from opserve.kernels.cpu.staging import VOID, Condition, Int, Staged, at_most, building
from opserve.kernels.cpu.staging import where as choose
from opserve.program.form import Step

_BYTES = ir.IntType(8).as_pointer()
_COMPLEX = np.dtype("complex128")


def _words(values: Sequence[Staged]) -> ir.Value:
    room = on_stack((len(values),), INT64, 1)
    for at, value in enumerate(values):
        room.put([at], Number(Int.of(value).ir, INT64))
    return room.address


def _call(scope: Scope, name: str, inputs: Sequence[Stored], *results: Any, loop: Any = None) -> list[Stored]:
    """Each result is given as its shape and dtype. An input without the first one's leading axes repeats."""
    arrays = [*inputs, *(scope.room(*result) for result in results)]
    gufunc, chars = numpys_gufunc(name), "".join(x.dtype.char for x in arrays)
    assert f"{chars[: len(inputs)]}->{chars[len(inputs) :]}" in gufunc.types, (
        "or it would write out of bounds"
    )
    cores = [re.findall(r"\w+", x) for x in re.findall(r"\(.*?\)", gufunc.signature)]
    rank = len(inputs[0].shape) - len(cores[0])
    sizes, outer, inner = dict[str, Staged](), list[Staged](), list[Staged]()
    for array, core in zip(arrays, cores, strict=True):
        shape = array.shape[len(array.shape) - len(core) :]
        sizes.update(zip(core, shape, strict=True))
        outer.append(times(size_of(shape), array.dtype.itemsize) if len(shape) < len(array.shape) else 0)
        inner += [times(x, array.dtype.itemsize) for x in dense_strides(shape)]
    builder, (address, data) = building.get(), loop or _loop(scope, name, inputs[0].dtype)
    arguments = [
        _words([Int(builder.ptrtoint(x.address, ir.IntType(64))) for x in arrays]),
        _words([size_of(inputs[0].shape[:rank]), *sizes.values()]),
        _words([*outer, *inner]),
        builder.inttoptr(data.ir, _BYTES),
    ]
    builder.call(builder.inttoptr(address.ir, ir.FunctionType(VOID, [_BYTES] * 4).as_pointer()), arguments)
    scope.frame.spend(times(size_of(inputs[0].shape), inputs[0].shape[-1] if len(cores[0]) > 1 else 8))
    return arrays[len(inputs) :]


def _loop(scope: Scope, name: str, dtype: DType) -> list[Int]:
    return [scope.frame.routine(f"{GUFUNC_PREFIX}{name}.{dtype.char}.{x}") for x in ("function", "data")]


def transform(scope: Scope, step: Step, data: Array) -> Array:
    name, kwargs, dtype = step.op.removeprefix("np::"), step.call.kwargs, step.specs[0].dtype
    count, axis, loop = scope.size(kwargs["n"]), kwargs["axis"] % len(data.shape), None
    scope.frame.check(count >= 1, "a transform needs at least 1 point")
    factor = constant(1, FLOAT64) / Number(Int.of(count).ir, INT64).to(FLOAT64)
    if kwargs["norm"] == "ortho":
        factor = function_of("sqrt", FLOAT64)(factor)  # type: ignore[misc]
    elif (kwargs["norm"] == "backward") != name.startswith("i"):
        factor = constant(1, FLOAT64)
    if name == "rfft":
        even, odd = (_loop(scope, x, data.dtype) for x in _GUFUNCS[step.op])
        loop = [choose(Int.of(count % 2).equals(0), *pair) for pair in zip(even, odd, strict=True)]
        count = count // 2 + 1
    rows = swapped(data, axis)
    inputs = [scope.dense(rows), scope.dense(scalar(factor.to(np.finfo(dtype).dtype)))]
    (result,) = _call(scope, _GUFUNCS[step.op][0], inputs, ((*rows.shape[:-1], count), dtype), loop=loop)
    return swapped(result, axis)


def _widened(data: Array) -> Array:
    """NumPy decomposes in double precision."""
    return as_dtype(data, np.result_type(data.dtype, FLOAT64))


def _sides(data: Array) -> tuple[Shape, Staged, Staged, Staged]:
    """The leading axes, the rows, the columns, and the fewer of those."""
    *batch, rows, columns = data.shape
    are_known = isinstance(rows, int) and isinstance(columns, int)
    return tuple(batch), rows, columns, min(rows, columns) if are_known else at_most(Int.of(rows), columns)


def _unread(shape: Shape, dtype: DType) -> Array:
    return Array(shape, dtype, lambda _: constant(0, dtype))


def _eigen(scope: Scope, step: Step, data: Array) -> list[Array]:
    scope.require_shape(data.shape[-1:], data.shape[-2:-1])
    if step.op == "np::eig":
        names, values, vectors = _GUFUNCS[step.op], (data.shape[:-1], _COMPLEX), (data.shape, _COMPLEX)
    else:
        names = _GUFUNCS[step.op][step.call.kwargs["upper"] :: 2]
        values, vectors = (data.shape[:-1], FLOAT64), (data.shape, data.dtype)
    if scope.uses[step.outputs[1]]:
        return [*_call(scope, names[0], [scope.dense(data)], values, vectors)]
    return [*_call(scope, names[1], [scope.dense(data)], values), _unread(*vectors)]


def _singular(scope: Scope, step: Step, data: Array) -> list[Array]:
    (batch, rows, columns, count), is_full = _sides(data), step.call.kwargs["full_matrices"]
    left = (*batch, rows, rows if is_full else count), data.dtype
    right = (*batch, columns if is_full else count, columns), data.dtype
    values, inputs = ((*batch, count), FLOAT64), [scope.dense(data)]
    if scope.uses[step.outputs[0]] or scope.uses[step.outputs[2]]:
        return [*_call(scope, "svd_f" if is_full else "svd_s", inputs, left, values, right)]
    return [_unread(*left), *_call(scope, "svd", inputs, values), _unread(*right)]


def _orthogonal(scope: Scope, step: Step, data: Array) -> list[Array]:
    """The first call leaves its reflectors, and the triangle, in place of the matrix."""
    (batch, rows, columns, count), packed = _sides(data), scope.copied(data)
    (factors,) = _call(scope, "qr_r_raw", [packed], ((*batch, count), data.dtype))
    (basis,) = _call(scope, "qr_reduced", [packed, factors], ((*batch, rows, count), data.dtype))

    def upper(index: Any) -> Any:
        row, column = (Number(Int.of(x).ir, INT64) for x in index[-2:])
        return where(row <= column, packed.at(index), 0)

    return [basis, Array((*batch, count, columns), data.dtype, upper, dict.fromkeys(packed.reads))]


def _least_squares(scope: Scope, step: Step, data: Array, right: Array, rcond: Array) -> list[Array]:
    (_, rows, columns, count), sides = _sides(data), right.shape[1]
    scope.require_shape([rows], right.shape[:1])
    results = ((columns, sides), data.dtype), ((sides,), FLOAT64), ((), np.dtype("intc")), ((count,), FLOAT64)
    return [_call(scope, "lstsq", [*map(scope.dense, (data, right, rcond))], *results)[0]]


_DECOMPOSITIONS: dict[str, Callable[..., list[Array]]] = {
    "np::eig": _eigen,
    "np::eigh": _eigen,
    "np::svd": _singular,
    "np::qr": _orthogonal,
    "np::lstsq": _least_squares,
}
_GUFUNCS = {
    **{f"np::{name}": [name] for name in ("fft", "ifft", "irfft", "lstsq")},
    "np::rfft": ["rfft_n_even", "rfft_n_odd"],
    "np::eig": ["eig", "eigvals"],
    "np::eigh": ["eigh_lo", "eigh_up", "eigvalsh_lo", "eigvalsh_up"],
    "np::svd": ["svd", "svd_s", "svd_f"],
    "np::qr": ["qr_r_raw", "qr_reduced"],
}


def _is_finite(scope: Scope, array: Array) -> Condition:
    total = added_up(scope, array)
    return (total - total).equals(constant(0, array.dtype)).as_condition()  # type: ignore[no-any-return]


def is_ordinary(scope: Scope, step: Step, *inputs: Array) -> Condition:
    """NumPy's Python has the answers for matrices that are empty or not finite."""
    holds = Int.of(size_of(inputs[0].shape)) > 0
    if step.op == "np::lstsq":
        rcond = inputs[2].at(())
        holds &= (Int.of(inputs[1].shape[1]) > 0) & ((rcond > 0) & (rcond < 1)).as_condition()
    for array in inputs:
        holds &= _is_finite(scope, array)
    return holds  # type: ignore[no-any-return]


def decomposition(scope: Scope, step: Step, *inputs: Array) -> list[Array]:
    results = _DECOMPOSITIONS[step.op](scope, step, *map(_widened, inputs))
    values = results[step.op == "np::svd"]
    first = values.at([0] * len(values.shape))  # a failure fills the results with NaN
    scope.frame.check(first.equals(first).as_condition(), "a decomposition did not converge")
    return [as_dtype(x, spec.dtype) for x, spec in zip(results, step.specs, strict=True)]


def gufunc_rule(step: Step) -> Callable[..., Any] | None:
    """None too where this release of NumPy has no such loop."""
    if step.op not in _GUFUNCS or step.call.kwargs.get("complete"):
        return None
    rule, char = decomposition if step.op in _DECOMPOSITIONS else transform, step.reads[0].spec.dtype.char
    char = {"f": "d", "F": "D"}.get(char, char) if rule is decomposition else char
    return rule if all(gufunc_loop(name, char) for name in _GUFUNCS[step.op]) else None
