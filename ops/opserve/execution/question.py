"""What is asked of a last stage: a chain of transforms, and the tensors that it adds."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from opserve.base.arrays import Array, shown
from opserve.base.bare import settle
from opserve.base.errors import InvalidInput, ShapeMismatch, excerpt
from opserve.execution.runner import Profile, Reached, Runner
from opserve.operators.differences import any_weights, is_floating
from opserve.program.form import Symbol
from opserve.transforms.chain import Chain, Jvp, Map, Pick, Vjp
from opserve.wire.calling import Outcome


class Question:
    """It starts as forward. Each method adds a link, and checks the tensors that come with it."""

    def __init__(self, runner: Runner, reached: Reached, profile: Profile = None) -> None:
        self._runner, self.reached, self._profile = runner, reached, profile
        self.stage = reached.planned.stage
        self.sized = reached.planned.sized
        self.results = [
            *map(self.sized, self.stage.whole.outputs)
        ]  # symbols that have the specs of the answer
        self.chain: Chain = ()
        self._added: dict[str, Array] = {}
        self.rows: dict[str, Array] = {}  # added tensors that have a leading axis of rows

    def input(self, name: str) -> Symbol:
        return self.sized(self.stage.whole.inputs[name])

    def anew(self) -> "Question":
        return Question(self._runner, self.reached, self._profile)

    def backward(self, wrt: tuple[str, ...], out_grads: Sequence[Any] | None, has_rows: bool = False) -> Self:
        """The gradients follow the outputs. Without `out_grads`, one output is floating, and has no axes."""
        outputs, names = self.results, self.stage.names
        if out_grads is None:
            if [y.shape for y in outputs if is_floating(y)] != [()]:
                found = [f"{x} {shown(y.dtype)} {y.shape}" for x, y in zip(names[:20], outputs, strict=False)]
                raise InvalidInput(
                    "it needs out_grads, a weight for each output, unless it has one floating output with no "
                    f"axes; it has {', '.join(found)}"
                )
            out_grads = [np.array(1, y.dtype) if is_floating(y) else None for y in outputs]
        if len(out_grads) != len(outputs):
            raise InvalidInput(f"out_grads needs one entry per output, {len(outputs)}; got {len(out_grads)}")
        seeds = []
        for at, (name, y, grad) in enumerate(zip(names, outputs, out_grads, strict=True)):
            if grad is None and self.stage.needs_gradients[at]:
                raise InvalidInput(
                    f"out_grads lacks the gradient of {excerpt(name)}; only a loss head needs none"
                )
            is_used = grad is not None and is_floating(y)
            seeds.append(self._add(grad, y, has_rows, "gradient", repr(name)) if is_used else None)
        self.chain += (Vjp(wrt, tuple(seeds)),)
        self.results = [*outputs, *map(self.input, wrt)]
        return self

    def along(self, tangents: Mapping[str, Any], has_rows: bool = False) -> Self:
        """A tangent for each result follows them."""
        inputs = {name: self.input(name) for name in tangents}
        moving = tuple(name for name in tangents if is_floating(inputs[name]))
        if moving and not self.chain and self.stage.whole.has_arbitrary_phases:
            self.anew().backward(moving, any_weights(self.results)).answer()
        added = tuple(self._add(tangents[name], inputs[name], has_rows, "tangent", name) for name in moving)
        self.chain += (Jvp(moving, added),)
        self.results = self.results * 2
        return self

    def last(self, count: int, first: int = 0, with_states: bool = False) -> Self:
        """Only so many of the last results, after so many of the first."""
        places = (*range(first), *range(len(self.results) - count, len(self.results)))
        self.chain += (Pick(places, with_states),)
        self.results = [self.results[at] for at in places]
        return self

    def _add(self, tensor: Any, like: Any, may_have_rows: bool, kind: str, owner: str) -> str:
        """The name that the tensor has as an input."""
        tensor = settle(tensor, like.dtype)
        if tensor.dtype != like.dtype:
            problem = f"must be {shown(like.dtype)}, got {shown(tensor.dtype)}"
            raise InvalidInput(f"the {kind} of {owner} {problem}")
        has_rows = may_have_rows and tensor.ndim > len(like.shape)
        if tensor.shape[has_rows:] != like.shape:
            problem = f"must have shape {like.shape}{' in each row' * has_rows}, got {tensor.shape}"
            raise ShapeMismatch(f"the {kind} of {owner} {problem}")
        name = f"\0{kind} {len(self._added) + len(self.rows)}"  # as no input is named
        (self.rows if has_rows else self._added)[name] = tensor
        return name

    def answer(self, row: int = 0) -> Outcome:
        added = self._added | {name: x[row, ...] for name, x in self.rows.items()}
        return self._runner.derive(self.reached, self.chain, added, None, self._profile)

    def answers(self, span: range, inputs: Mapping[str, Array], seed: int | None = None) -> Outcome:
        """For some rows at once, of its own tensors and these. They draw alike unless an input has rows."""
        rows = {name: x[span.start : span.stop] for name, x in {**inputs, **self.rows}.items()}
        chain = (*self.chain, Map(tuple(rows), len(span), draws_alike=not inputs))
        return self._runner.derive(self.reached, chain, self._added | rows, seed, self._profile)
