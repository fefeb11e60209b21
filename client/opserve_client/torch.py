"""A remote operator or graph as a differentiable PyTorch function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opserve.base.arrays import Array
from opserve.base.errors import DigestMismatch, InvalidInput
from opserve.operators.resources import MAX_SEED, choose_seed
from opserve_client.differentiable import FIRST_ORDER_ONLY, Call, Receipt, Remote, function_of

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
    run = _Run(call, tensors[0].device if tensors else "cpu")
    # Gradients depend on this, and so on all the inputs, which need not be kept for that.
    anchor = sum((x[None][:0].sum().cpu() for x in tensors if x.requires_grad), torch.zeros((), device="cpu"))

    def seeded(seed: Any) -> Any:
        return _Forward.apply(run, torch.as_tensor(seed, device="cpu"), anchor, *tensors)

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
    if run.receipt.is_random and refusal is not None:
        raise refusal
    if not run.receipt.is_random and torch.equal(torch.get_rng_state(), after):
        torch.set_rng_state(before)  # a call that draws nothing leaves the caller's stream as it was
    return outputs


@dataclass
class _Run:
    """One use of a call, on plain tensors. Under vmap it serves every row."""

    call: Call
    device: Any
    receipt: Receipt | Any = None

    def forward(self, seed: Any, *inputs: Any) -> tuple[Any, ...]:
        outputs, receipt = self.call.forward(_arrays(inputs), int(seed))
        self.call.check_outputs(outputs)
        if self.receipt is not None and self.receipt.version != receipt.version:
            raise DigestMismatch(f"{self.call}: the rows of a vmap reached different versions; run it again")
        self.receipt = receipt
        return self._tensors(outputs)

    def pull(self, wanted: Sequence[bool], seed: Any, anchor: Any, *tensors: Any) -> tuple[Any, ...]:
        arrays, count = _arrays(tensors), len(self.receipt.needed)
        return self._tensors(self.call.pull(self.receipt, int(seed), arrays[:count], arrays[count:], wanted))

    def push(self, seed: Any, *tensors: Any) -> tuple[Any, ...]:
        arrays, count = _arrays(tensors), len(self.call.keys)
        return self._tensors(self.call.push(self.receipt, int(seed), arrays[:count], arrays[count:]))

    def _tensors(self, arrays: Sequence[Array]) -> tuple[Any, ...]:
        return tuple(None if x is None else torch.from_numpy(_aligned(x)).to(self.device) for x in arrays)


def _aligned(array: Array) -> Array:
    """NumPy is content with complex128 at a multiple of 8 bytes, where PyTorch's kernels crash."""
    return array.copy() if array.ctypes.data % array.itemsize else array


def _arrays(tensors: Sequence[Any]) -> list[Array]:
    return [None if tensor is None else tensor.numpy(force=True) for tensor in tensors]


class _RowByRow(torch.autograd.Function):  # type: ignore[misc]
    @classmethod
    def vmap(cls, info: Any, in_dims: Any, *operands: Any) -> Any:
        """A request for each row: an operator may mix rows, or take no more axes."""
        if not info.batch_size:
            raise InvalidInput("vmap needs at least one row to call a server with")
        pairs = list(zip(operands, in_dims, strict=True))
        rows = [
            cls.apply(*(x if dim is None else x.select(dim, row) for x, dim in pairs))
            for row in range(info.batch_size)
        ]
        results = tuple(map(_stacked, zip(*rows, strict=True)))
        return results, tuple(None if x is None else 0 for x in results)


def _stacked(rows: Sequence[Any]) -> Any:
    """A backward may give None for zeros."""
    like = next((x for x in rows if x is not None), None)
    return None if like is None else torch.stack([torch.zeros_like(like) if x is None else x for x in rows])


class _Forward(_RowByRow):
    @staticmethod
    def forward(run: _Run, seed: Any, anchor: Any, *inputs: Any) -> Any:
        return run.forward(seed, *inputs)

    @staticmethod
    def setup_context(ctx: Any, operands: Any, outputs: Any) -> None:
        ctx.run, ctx.seed, ctx.anchor, *inputs = operands
        pairs = zip([*inputs, *outputs], ctx.run.receipt.needed, strict=True)
        ctx.save_for_backward(*(x if is_needed else None for x, is_needed in pairs))
        ctx.save_for_forward(*inputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in outputs if not (x.is_floating_point() or x.is_complex())))

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *out_grads: Any) -> Any:
        pull = partial(ctx.run.pull, ctx.needs_input_grad[3:])
        return (
            None,
            None,
            None,
            *_Derivative.apply(pull, ctx.seed, ctx.anchor, *ctx.saved_tensors, *out_grads),
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _Derivative.apply(ctx.run.push, ctx.seed, *ctx.saved_tensors, *tangents[3:])


class _Derivative(_RowByRow):
    """Refuses to be differentiated. Left without a history, its results would give zeros."""

    @staticmethod
    def forward(compute: Callable[..., Any], *tensors: Any) -> Any:
        return compute(*tensors)

    @staticmethod
    def setup_context(ctx: Any, operands: Any, outputs: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(FIRST_ORDER_ONLY)

    jvp = backward
