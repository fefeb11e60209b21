"""Making up a valid call from an operator's schema, for `opserve check`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opserve.base.arrays import BYTES, STRING, Array
from opserve.base.errors import InvalidInput, OpserveError
from opserve.base.specs import is_fixed
from opserve.help.samples import sample_inputs, usual_kwargs
from opserve.operators.base import Operator
from opserve.operators.call import Call
from opserve.testing.checks import check_op, could_be_traced
from opserve.testing.tiers import GUESSED_SHAPES, Tier


def check_with_guesses(
    operator: Operator, shapes: Sequence[Sequence[Any]], kwargs: Mapping[str, Any]
) -> tuple[str, Tier | None]:
    """Run `check_op`, in both modes, on the first made-up call that the operator accepts. Describes it."""
    schema = operator.list_kwargs()
    given = {
        key: value for key, value in kwargs.items() if schema is None or any(k.name == key for k in schema)
    }
    kwargs = usual_kwargs(operator) | given
    call, refusals = Call(operator, kwargs), []
    for make_inputs in _guesses(call, shapes):
        try:
            call.forward(inputs := make_inputs())
        except OpserveError as error:
            refusals.append(error)
            continue
        needed = call.dependency()
        # A backward that reads no incoming gradient is a loss head's, and not the derivative of forward.
        differences = needed is not None and bool(needed.out_grads)
        tier, training = (
            check_op(operator, *inputs, is_train=is_train, finite_differences=differences, **kwargs)
            for is_train in (False, True)
        )
        checked = "no backward" if needed is None else "gradients agree" if differences else "a loss head"
        if tier:
            checked += f"; {tier}" + (f"; in training, {training}" if training != tier else "")
        if could_be_traced(operator, *inputs, **kwargs):
            checked += "; could be traced, with @op(trace=True)"
        return f"{checked}; shapes {[x.shape for x in inputs]}, kwargs {kwargs}", tier
    raise InvalidInput(f"{refusals[0]} (--shape and --kwarg give it another call)")


def _guesses(call: Call, shapes: Sequence[Sequence[Any]]) -> Iterator[Callable[[], list[Any]]]:
    """Numbers first; then the sample that the page offers, and text."""

    def shaped(first: Sequence[Any], text: Array | None = None) -> list[Any]:
        inferred = call.infer(first[: len(call.inputs)]).inputs
        sizes: list[Any] = [shape if is_fixed(shape) else first[0] for shape in inferred]
        return [
            _tensor(call, name, shape, seed) if text is None else np.resize(text, shape)
            for seed, (name, shape) in enumerate(zip(call.inputs, sizes, strict=True))
        ]

    firsts = [shapes] if shapes else [[shape] for shape in GUESSED_SHAPES]
    yield from (partial(shaped, first) for first in firsts)
    yield partial(sample_inputs, call, shapes)
    for text in np.array(["one two"], STRING), np.array([b"one two"], BYTES):
        yield from (partial(shaped, first, text) for first in firsts)


def _tensor(call: Call, name: str, shape: Any, seed: int) -> Any:
    # Positive, so that roots and logarithms are defined; and 0 is an index into anything.
    is_index = name in call.without_gradient or "label" in name or "indices" in name
    return np.random.default_rng(seed).uniform(0.2, 0.9, shape).astype("float32") * (not is_index)
