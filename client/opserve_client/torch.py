"""A remote operator or graph as a differentiable PyTorch function."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from opserve.base.arrays import Array
from opserve.operators.resources import MAX_SEED, choose_seed
from opserve_client.calls import Call
from opserve_client.differentiable import Remote, Task, function_of, is_floating

__all__ = ["as_function"]


def as_function(remote: Remote, *, is_train: bool = False, seed: int | None = None) -> Callable[..., Any]:
    """A function of tensors: an operator's by position, a graph's by name.

    Derivatives have their forward's mode and seed. Without `seed`, each call draws one from PyTorch's
    generator.
    """
    function = function_of(remote, is_train, partial(_run, seed=seed))
    uncompiled = torch.compiler.disable(function, reason="opserve calls a server")
    # Given `uncompiled` itself, torch.compile would unwrap it.
    return lambda *inputs, **named: uncompiled(*inputs, **named)


def _run(call: Call, inputs: list[Any], seed: int | None) -> Any:
    tensors = [x if isinstance(x, torch.Tensor) else torch.tensor(x) for x in inputs]
    call.check_inputs([str(x.dtype).removeprefix("torch.") for x in tensors])
    if torch.is_grad_enabled():
        # Only a mapped or a second derivative needs these, so the caller may still change them in place.
        for place in call.unread_inputs():
            tensors[place] = tensors[place].clone()

    def seeded(seed: Any) -> Any:
        return _Remote.apply(Task(call), torch.as_tensor(seed, device="cpu")[None], *tensors)[1:]

    if seed is not None:
        return seeded(choose_seed(seed))
    # Checkpointing repeats a forward from the same state of the generator, and vmap gives a draw its
    # `randomness`. Only the reply tells whether the seed was needed.
    before, refusal = torch.get_rng_state(), None
    try:
        drawn = torch.randint(MAX_SEED, (), device="cpu")
    except RuntimeError as error:
        drawn, refusal = 0, error
    after, outputs = torch.get_rng_state(), seeded(drawn)
    if call.is_random and refusal is not None:
        raise refusal
    if not call.is_random and torch.equal(torch.get_rng_state(), after):
        torch.set_rng_state(before)  # a call that draws nothing leaves the caller's stream as it was
    return outputs


class _Remote(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(task: Task, *operands: Any) -> Any:
        device = operands[1].device if task.inputs else "cpu"
        results = task.compute([None if x is None else x.numpy(force=True) for x in operands])
        return tuple(None if x is None else torch.from_numpy(_aligned(x)).to(device) for x in results)

    @staticmethod
    def setup_context(ctx: Any, arguments: Any, results: Any) -> None:
        ctx.task, *operands = task, *_ = arguments
        ctx.count, kept = len(operands), []
        if task.finds is None:
            reads = {1 + place for receipt in task.call.receipts.values() for place in receipt.reads}
            kept = [x if at in {0, *reads} else None for at, x in enumerate(results)]
        ctx.save_for_backward(*operands, *kept)
        ctx.save_for_forward(*operands, *kept)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in results if x is not None and not is_floating(x)))

    @staticmethod
    def vmap(info: Any, in_dims: Any, task: Task, *operands: Any) -> Any:
        task, moved = task.vmap(operands, in_dims[1:], torch.movedim)
        results = _Remote.apply(task, *moved)
        return results, tuple(None if x is None else 0 for x in results)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *grads: Any) -> Any:
        task, saved, wanted = ctx.task, ctx.saved_tensors, [*ctx.needs_input_grad[1:]]
        if len(task.given) == 2:  # `_NoThird` refuses these, if they are really asked for
            wanted[: task.inputs.stop] = [False] * task.inputs.stop
        # Autograd sums the rows of a shared operand's gradient.
        return None, *task.vjp(_apply, saved[: ctx.count], saved[ctx.count :], grads, wanted)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        saved = ctx.saved_tensors
        terms = ctx.task.jvp(_apply, saved[: ctx.count], saved[ctx.count :], tangents)
        # PyTorch turns forward mode off in here, so an outer jvp would take these sums for constants.
        with torch.autograd.forward_ad._set_fwd_grad_enabled(True):  # noqa: SLF001
            return tuple(reduce(torch.add, x) if x else None for x in terms)


def _apply(task: Task, operands: Sequence[Any]) -> Any:
    seed, *rest = operands
    count, end = len(task.inputs), len(rest) - sum(len(side.places) for side in task.given)
    inputs = [_NoThird.apply(task, x) if len(task.given) == 2 else x for x in rest[:count]]
    # The derivatives by the inputs already cover the way through the outputs.
    outputs = [x if x is None else x.detach() for x in rest[count:end]]
    return _Remote.apply(task, seed, *inputs, *outputs, *rest[end:])


class _NoThird(torch.autograd.Function):  # type: ignore[misc]
    """Stands between an input and a second derivative. Autograd reaches it only if that gradient is used, so
    `functional.hvp`, which takes three backwards for a second derivative, gets by."""

    generate_vmap_rule = True

    @staticmethod
    def forward(task: Task, tensor: Any) -> Any:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Any, arguments: Any, result: Any) -> None:
        ctx.task = arguments[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise ctx.task.third_derivative()

    jvp = backward


def _aligned(array: Array) -> Array:
    """NumPy is content with complex128 at a multiple of 8 bytes, where PyTorch's kernels crash."""
    return array.copy() if array.ctypes.data % array.itemsize else array
