"""A remote operator or graph as a differentiable JAX function.

`custom_vjp` would rule out forward mode, so there are two primitives: the call, and its derivative, which is
linear and whose transpose is backward.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput
from opserve.base.specs import Spec, is_fixed
from opserve.operators.resources import MAX_SEED, choose_seed
from opserve_client.differentiable import (
    FIRST_ORDER_ONLY,
    Call,
    Receipt,
    Remote,
    function_of,
    is_floating,
    specs_of,
)

__all__ = ["as_function"]


def as_function(remote: Remote, *, is_train: bool = False, seed: Any = None) -> Callable[..., Any]:
    """A function of arrays: an operator's by position, a graph's by name.

    Derivatives have their forward's mode and seed. `seed` is an integer or a JAX key, which may be traced.
    """
    return function_of(remote, is_train, partial(_run, seed=seed))


def _run(call: Call, inputs: list[Any], seed: Any) -> Any:
    arrays = [*map(jnp.asarray, inputs)]
    call.check_inputs([x.dtype.name for x in arrays])
    if not jax.config.jax_enable_x64 and any(x.dtype == "int32" for x in arrays):
        call.widen_integers()
    # A seed travels as two words, since JAX may have no 64-bit integers.
    if seed is None or isinstance(seed, int | np.integer):
        words = np.array(divmod(choose_seed(None if seed is None else int(seed)), 1 << 32), "uint32")
    else:
        words = jax.random.bits(seed, (2,), "uint32")
    return _forward.bind(words, *arrays, task=_Forward(call, specs_of(arrays), seed is not None))[1:]


def _seed(words: Array) -> int:
    return (int(words[0]) << 32 | int(words[1])) % MAX_SEED


@dataclass(eq=False)
class _Forward:
    """From a seed and the inputs to a ticket and the outputs.

    Compiled code may outlive a version, and run on several threads, so each run names its receipt by a
    ticket, which flows to its derivatives as data.
    """

    call: Call
    inputs: list[Spec]
    is_seeded: bool
    receipts: dict[int, Receipt] = field(default_factory=dict)

    def __repr__(self) -> str:
        return repr(self.call)

    @cached_property
    def results(self) -> list[Spec]:
        outputs = self.call.infer(self.inputs)
        for place, spec in enumerate(outputs):
            if not is_fixed(spec.shape) or spec.dtype is None:
                raise InvalidInput(
                    f"{self}: jit and vmap need the shape and dtype of output {place} in advance, and no "
                    "shape rule gives them for these inputs. Pass every input, declare a rule with "
                    "@op(shape=...) or trace=True, or call it outside jit and vmap"
                )
        return [Spec((), np.dtype("uint32")), *self._narrowed(outputs)]

    def _narrowed(self, outputs: Sequence[Any]) -> list[Spec]:
        """Without x64, JAX's integers have 32 bits. Floats aren't narrowed, which would lose digits."""
        self.call.check_outputs(outputs)
        specs = [Spec(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in outputs]
        for place, (x, spec) in enumerate(zip(outputs, specs, strict=True)):
            if x.dtype != spec.dtype and (
                is_floating(x) or (isinstance(x, np.ndarray) and (x.astype(spec.dtype) != x).any())
            ):
                raise InvalidInput(
                    f'{self}: output {place} needs {x.dtype}; call jax.config.update("jax_enable_x64", True)'
                )
        return specs

    def compute(self, words: Array, *inputs: Array, is_compiled: bool) -> list[Array]:
        outputs, receipt = self.call.forward(inputs, _seed(words))
        if receipt.is_random and is_compiled and not self.is_seeded:
            raise InvalidInput(
                f"{self}: draws random numbers, which compiled code would repeat on every run; "
                "pass a JAX key, as in as_function(remote, seed=key)"
            )
        ticket = zlib.crc32(receipt.version.encode()) or 1
        self.receipts[ticket] = receipt
        pairs = zip(outputs, self._narrowed(outputs), strict=True)
        return [np.uint32(ticket), *(x.astype(spec.dtype, copy=False) for x, spec in pairs)]


@dataclass(eq=False)
class _Linear:
    """From the tangents of the `moving` inputs to those of the floating outputs or, transposed, back.

    Before them come the operands and the results of forward.
    """

    forward: _Forward
    moving: list[bool]
    outputs: list[Spec]
    is_transposed: bool = False

    def __repr__(self) -> str:
        return f"{self.forward}.{'backward' if self.is_transposed else 'jvp'}"

    @property
    def point_size(self) -> int:
        return 2 + len(self.moving) + len(self.outputs)

    @property
    def results(self) -> list[Spec]:
        if self.is_transposed:
            return list(compress(self.forward.inputs, self.moving))
        return list(filter(is_floating, self.outputs))

    def compute(self, words: Array, ticket: Array, *arrays: Array, is_compiled: bool) -> list[Array]:
        if not ticket:  # under vmap, a branch of `cond` that this row didn't take
            return [np.zeros(*spec) for spec in self.results]
        call, receipt, seed = self.forward.call, self.forward.receipts[int(ticket)], _seed(words)
        kept, linear = arrays[: self.point_size - 2], arrays[self.point_size - 2 :]
        count, floating = len(self.moving), [*map(is_floating, self.outputs)]
        if not self.is_transposed:
            tangents = call.push(receipt, seed, kept[:count], _spread(linear, self.moving))
            return list(compress(tangents, floating))
        # Integers may have been narrowed, and a complex gradient of JAX's is the conjugate of ours.
        pairs = zip(kept[count:], receipt.outputs, strict=True)
        outputs = [x.astype(spec.dtype, copy=False) for x, spec in pairs]
        out_grads = _spread([x.conj() for x in linear], floating)
        grads = call.pull(receipt, seed, [*kept[:count], *outputs], out_grads, self.moving)
        pairs = zip(compress(grads, self.moving), self.results, strict=True)
        return [np.zeros(*spec) if grad is None else grad.conj() for grad, spec in pairs]


def _spread(values: Sequence[Any], places: Sequence[bool]) -> list[Any]:
    """The values at the true places, and None at the others."""
    rest = iter(values)
    return [next(rest) if is_taken else None for is_taken in places]


def _primitive(name: str) -> Any:
    """Runs its `task` at once, so that errors keep their class, or from compiled code by a callback."""
    primitive = Primitive(name)

    def on_host(*operands: Any, task: Any, is_compiled: bool) -> list[Array]:
        return list(task.compute(*map(np.asarray, operands), is_compiled=is_compiled))

    def at_once(*operands: Any, task: Any) -> Any:
        arrays = map(jnp.asarray, operands)  # `checkpoint` may pass a Python float, which NumPy would widen
        return [*map(jnp.asarray, on_host(*arrays, task=task, is_compiled=False))]

    def called_back(*operands: Any, task: Any) -> Any:
        results = [jax.ShapeDtypeStruct(*spec) for spec in task.results]
        return jax.pure_callback(partial(on_host, task=task, is_compiled=True), results, *operands)

    def row_by_row(operands: Any, axes: Any, *, task: Any) -> Any:
        """A request for each row: an operator may mix rows, or take no more axes."""

        def one(rows: Any) -> Any:
            pairs = zip(operands, rows, strict=True)
            return primitive.bind(*(x if row is None else row for x, row in pairs), task=task)

        pairs = zip(operands, axes, strict=True)
        results = jax.lax.map(one, [None if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs])
        return results, [0] * len(results)

    primitive.multiple_results = True
    primitive.def_impl(at_once)
    primitive.def_abstract_eval(lambda *_, task: [jax.core.ShapedArray(*spec) for spec in task.results])
    mlir.register_lowering(primitive, mlir.lower_fun(called_back, multiple_results=True))
    batching.primitive_batchers[primitive] = row_by_row
    return primitive


def _differentiate(operands: Any, tangents: Any, *, task: _Forward) -> Any:
    words, *inputs = operands
    ticket, *outputs = results = _forward.bind(*operands, task=task)
    moving = [type(t) is not ad.Zero and is_floating(x) for x, t in zip(inputs, tangents[1:], strict=True)]
    linear = _Linear(task, moving, specs_of(outputs))
    pushed = _linear.bind(words, ticket, *inputs, *outputs, *compress(tangents[1:], moving), task=linear)
    pairs = zip(results, _spread(pushed, [*map(is_floating, results)]), strict=True)
    return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) if t is None else t for x, t in pairs]


def _transpose(cotangents: Any, *operands: Any, task: _Linear) -> Any:
    point, transposed = operands[: task.point_size], replace(task, is_transposed=not task.is_transposed)
    found = _linear.bind(*point, *map(ad.instantiate_zeros, cotangents), task=transposed)
    pairs = zip(operands, [*[None] * len(point), *found], strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for x, cotangent in pairs]


def _refuse(*_: Any, task: _Linear) -> Any:
    raise RuntimeError(FIRST_ORDER_ONLY)


_forward, _linear = _primitive("opserve"), _primitive("opserve_derivative")
ad.primitive_jvps[_forward] = _differentiate
ad.primitive_jvps[_linear] = _refuse
ad.primitive_transposes[_linear] = _transpose
