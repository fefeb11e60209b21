"""The steps of a program: pure functions from values to values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from opserve.base.arrays import Array
from opserve.base.specs import Spec
from opserve.graph.nodes import Node, Value
from opserve.operators.binding import Dependency
from opserve.operators.call import Call, Context
from opserve.operators.registry import registry


@dataclass(eq=False)
class Step:
    node: Node
    call: Call
    inputs: list[Value | None]
    outputs: list[Value]
    op: str = field(init=False)  # the built-in's name. A plugin that shadows one is still "Custom".
    reads: list[Value] = field(init=False)

    def __post_init__(self) -> None:
        name = self.call.operator.name
        self.op = name if registry.builtins.get(name) is self.call.operator else "Custom"
        self.take(self.inputs)

    def take(self, inputs: list[Value | None]) -> None:
        """The way to change its inputs. Their list may be shared with its twins."""
        self.inputs = inputs
        self.reads = [x for x in inputs if x is not None] if None in inputs else cast(list[Value], inputs)

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        raise NotImplementedError


@dataclass(eq=False)
class Forward(Step):
    """One call. If it may change its auxiliary states, their new values follow its outputs."""

    stream: int
    specs: list[Spec]
    is_sized_by_data: bool = False  # if so, `specs` are partly unknown, or were learned from a run

    def twin(self, call: Call, specs: list[Spec]) -> "Forward":
        """A step that planning may change without changing this one."""
        return Forward(self.node, call, self.inputs, self.outputs, self.stream, specs, self.is_sized_by_data)

    @property
    def results(self) -> list[Value]:
        """The outputs less any states."""
        return self.outputs[: len(self.call.outputs)]

    @property
    def changes_state(self) -> bool:
        return len(self.outputs) > len(self.call.outputs)

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        count = len(self.call.arguments)
        states = [state.copy() for state in inputs[count:]] if self.changes_state else []
        inputs = [*inputs[:count], *states] if states else inputs
        return self.call.run(inputs, self.specs, _with_stream(context, self)) + states


@dataclass(eq=False)
class Backward(Step):
    """Reads the gradients of a call's outputs, its inputs and its outputs; None where not declared.

    If it may change the auxiliary states, their new values follow the gradients.
    """

    forward: Forward
    wrt: list[str]
    dependency: Dependency
    input_specs: list[Spec | None]

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        call, xp = self.call, context.xp
        count = len(call.outputs)
        out_grads, saved, outputs = inputs[:count], inputs[count:-count], inputs[-count:]
        tensors = _or_specs(saved, self.input_specs)
        likes = _or_specs(outputs, self.forward.specs)
        out_grads = [
            xp.zeros(like.shape, like.dtype) if grad is None and name in self.dependency.out_grads else grad
            for name, grad, like in zip(call.outputs, out_grads, likes, strict=True)
        ]
        grads, states = call.run_backward(
            out_grads, tensors, outputs, self.wrt, _with_stream(context, self.forward)
        )
        wanted = [
            xp.zeros(x.shape, x.dtype) if grad is None else grad
            for name, grad, x in zip(call.arguments, grads, tensors, strict=False)
            if name in self.wrt
        ]
        return wanted + states if states and len(self.outputs) > len(wanted) else wanted


@dataclass(eq=False)
class Pause(Step):
    """Between forward and backward. The caller takes what it reads, and later brings its outputs."""


def _with_stream(context: Context, step: Forward) -> Context:
    return context._replace(stream=step.stream) if step.call.is_random else context


def _or_specs(tensors: Sequence[Array], specs: Sequence[Spec | None]) -> list[Array]:
    """Each tensor or, where it wasn't kept, its spec."""
    return [spec if tensor is None else tensor for tensor, spec in zip(tensors, specs, strict=True)]
