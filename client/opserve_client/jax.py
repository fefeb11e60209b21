"""A remote operator or graph as a differentiable JAX function.

`custom_vjp` would rule out forward mode, so it is a primitive, whose rules are those of its `Task`.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput
from opserve.base.specs import Spec, is_fixed
from opserve.operators.resources import choose_seed
from opserve_client.calls import Call
from opserve_client.differentiable import Remote, Task, function_of, is_floating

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
    return _remote.bind(words, *arrays, task=Task(call), is_seeded=seed is not None)[1:]


def _results(*operands: Any, task: Task, is_seeded: bool = True) -> list[Any]:
    if task.finds is not None:
        specs = [Spec(x.shape[task.depth :], x.dtype) for x in task.likes(operands)]
    else:
        outputs = task.call.inferred(tuple(Spec(x.shape[task.depth :], x.dtype) for x in operands[1:]))
        for place, spec in enumerate(outputs):
            if not is_fixed(spec.shape) or spec.dtype is None:
                raise InvalidInput(
                    f"{task}: jit and scan need the shape and dtype of output {place} in advance, and no "
                    "shape rule gives them for these inputs. Pass every input, declare a rule with "
                    "@op(shape=...) or trace=True, or call it outside jit and scan"
                )
        task.call.check_outputs(outputs)
        specs = [Spec((), np.dtype("int32")), *_narrowed(task, outputs)]
    return [jax.core.ShapedArray((*task.levels(operands), *shape), dtype) for shape, dtype in specs]


def _narrowed(task: Task, outputs: Sequence[Any]) -> list[Spec]:
    """Without x64, JAX's integers have 32 bits. Floats aren't narrowed, which would lose digits."""
    specs = [Spec(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in outputs]
    for place, (x, spec) in enumerate(zip(outputs, specs, strict=True)):
        if x.dtype != spec.dtype and (
            is_floating(x) or (isinstance(x, np.ndarray) and (x.astype(spec.dtype) != x).any())
        ):
            raise InvalidInput(
                f'{task}: output {place} needs {x.dtype}; call jax.config.update("jax_enable_x64", True)'
            )
    return specs


def _on_host(*operands: Any, task: Task, may_draw: bool) -> list[Array]:
    results: list[Any] = task.compute([*map(np.asarray, operands)])
    if task.finds is not None:
        pairs = zip(results, _results(*operands, task=task), strict=True)
        return [np.zeros(like.shape, like.dtype) if x is None else x for x, like in pairs]
    if not may_draw and task.call.is_random:
        raise InvalidInput(
            f"{task}: draws random numbers, which compiled code would repeat on every run, and vmap in "
            "every row; pass a JAX key, as in as_function(remote, seed=key)"
        )
    ticket, *outputs = results
    narrowed = zip(outputs, _narrowed(task, outputs), strict=True)
    return [ticket, *(x.astype(spec.dtype, copy=False) for x, spec in narrowed)]


def _at_once(*operands: Any, task: Task, is_seeded: bool) -> Any:
    """Outside compiled code there is no callback, so errors keep their class."""
    arrays = map(jnp.asarray, operands)  # `checkpoint` may pass a Python float, which NumPy would widen
    return [*map(jnp.asarray, _on_host(*arrays, task=task, may_draw=is_seeded or not task.depth))]


def _called_back(*operands: Any, task: Task, is_seeded: bool) -> Any:
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in _results(*operands, task=task)]
    return jax.pure_callback(partial(_on_host, task=task, may_draw=is_seeded), results, *operands)


def _apply(task: Task, operands: Sequence[Any]) -> Any:
    return _remote.bind(*operands, task=task, is_seeded=True)  # a derivative has its forward's seed


def _vmap(operands: Any, axes: Any, *, task: Task, is_seeded: bool) -> Any:
    task, moved = task.vmap([*map(jnp.asarray, operands)], axes, jnp.moveaxis)
    results = _remote.bind(*moved, task=task, is_seeded=is_seeded)
    return results, [0] * len(results)


def _jvp(operands: Any, tangents: Any, *, task: Task, is_seeded: bool) -> Any:
    results = _remote.bind(*operands, task=task, is_seeded=is_seeded)
    terms = task.jvp(_apply, operands, results, _without_zeros(tangents))
    pairs = zip(results, terms, strict=True)
    return results, [reduce(jnp.add, x) if x else ad.Zero(jax.typeof(y).to_tangent_aval()) for y, x in pairs]


def _transpose(cotangents: Any, *operands: Any, task: Task, is_seeded: bool) -> Any:
    """A complex gradient of JAX's is the conjugate of ours."""
    weights = [x if x is None else jnp.conj(x) for x in _without_zeros(cotangents)]
    grads = task.vjp(_apply, operands, (), weights, [*map(ad.is_undefined_primal, operands)])

    def summed(grad: Any, like: Any) -> Any:
        shared = [axis for axis in range(task.depth) if like.shape[axis] == 1]
        return jnp.conj(grad).sum(shared, keepdims=True)

    return [grad if grad is None else summed(grad, x.aval) for grad, x in zip(grads, operands, strict=True)]


def _without_zeros(tangents: Sequence[Any]) -> list[Any]:
    return [None if type(x) is ad.Zero else x for x in tangents]


_remote = Primitive("opserve")
_remote.multiple_results = True
_remote.def_impl(_at_once)
_remote.def_abstract_eval(_results)
mlir.register_lowering(_remote, mlir.lower_fun(_called_back, multiple_results=True))
batching.primitive_batchers[_remote] = _vmap
ad.primitive_jvps[_remote] = _jvp
ad.primitive_transposes[_remote] = _transpose
