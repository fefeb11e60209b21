"""A remote operator or graph as a differentiable PyTorch function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from opserve.arrays import Array
from opserve.errors import InvalidInput
from opserve.graph.calling import one_or_tuple
from opserve_client.graphs import RemoteGraph
from opserve_client.modes import Blocking
from opserve_client.operators import RemoteOp

__all__ = ["as_function"]


def as_function(
    remote: RemoteOp[Blocking] | RemoteGraph[Blocking], *, is_train: bool = False, seed: int | None = None
) -> Callable[..., Any]:
    """A function of tensors: an operator's by position, a graph's by name.

    Backward has its forward's mode and seed. Without `seed`, each forward draws anew.
    """
    if not isinstance(remote._mode, Blocking):
        raise InvalidInput("as_function needs an operator or a graph of a Client, not of an AsyncClient")
    if isinstance(remote, RemoteOp):
        return lambda *inputs: one_or_tuple(_Operator.apply(remote, is_train, seed, *inputs))
    return lambda **inputs: one_or_tuple(_Graph.apply(remote, is_train, seed, list(inputs), *inputs.values()))


def _arrays(tensors: Sequence[Any]) -> list[Array]:
    return [None if tensor is None else tensor.numpy(force=True) for tensor in tensors]


def _tensors(ctx: Any, arrays: Sequence[Array]) -> tuple[Any, ...]:
    return tuple(None if array is None else torch.from_numpy(array).to(ctx.device) for array in arrays)


def _results(ctx: Any, inputs: Sequence[Any], outputs: Sequence[Array]) -> tuple[Any, ...]:
    ctx.device = next((tensor.device for tensor in inputs if tensor is not None), "cpu")
    results = _tensors(ctx, outputs)
    ctx.mark_non_differentiable(*(x for x in results if not (x.is_floating_point() or x.is_complex())))
    return results


class _Operator(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, remote: RemoteOp[Blocking], is_train: bool, seed: int | None, *inputs: Any) -> Any:
        outputs, saved = Blocking.finish(remote._forward_saving(_arrays(inputs), is_train, seed))
        results = _results(ctx, inputs, outputs)
        # PyTorch keeps what was declared, so that it notices if one is changed in place.
        pairs = zip([*saved.inputs, *saved.outputs], [*inputs, *results], strict=True)
        ctx.save_for_backward(*(tensor if isinstance(kept, np.ndarray) else None for kept, tensor in pairs))
        ctx.specs = [None if isinstance(kept, np.ndarray) else kept for kept in saved.inputs]
        saved.inputs, saved.outputs = [], []
        ctx.remote, ctx.saved = remote, saved
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *out_grads: Any) -> Any:
        count, kept = len(ctx.specs), _arrays(ctx.saved_tensors)
        inputs = [spec if array is None else array for spec, array in zip(ctx.specs, kept, strict=False)]
        saved = replace(ctx.saved, inputs=inputs, outputs=kept[count:])
        needed = zip(saved.description.arguments, ctx.needs_input_grad[3:], strict=False)
        grads = Blocking.finish(
            ctx.remote._backward(saved, _arrays(out_grads), [name for name, on in needed if on])
        )
        return None, None, None, *_tensors(ctx, [*grads, *[None] * count][:count])


class _Graph(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any,
        remote: RemoteGraph[Blocking],
        is_train: bool,
        seed: int | None,
        names: list[str],
        *inputs: Any,
    ) -> Any:
        named = dict(zip(names, _arrays(inputs), strict=True))
        outcome = Blocking.finish(remote._execute(named, is_train=is_train, seed=seed))
        ctx.save_for_backward(*inputs)  # the server runs forward again from these
        ctx.remote, ctx.names = remote, names
        ctx.same = {"is_train": is_train, "seed": outcome.seed, "digest": outcome.digest}
        return _results(ctx, inputs, outcome.outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *out_grads: Any) -> Any:
        named = dict(zip(ctx.names, _arrays(ctx.saved_tensors), strict=True))
        wrt = [name for name, needed in zip(ctx.names, ctx.needs_input_grad[4:], strict=True) if needed]
        outcome = Blocking.finish(
            ctx.remote._execute(named, out_grads=_arrays(out_grads), wrt=wrt, **ctx.same)
        )
        return None, None, None, None, *_tensors(ctx, [outcome.grads.get(name) for name in ctx.names])
