"""`Operator`, the one interface that built-ins, plugins and formulas all offer."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from opserve.base.arrays import Array, DType, Namespace
from opserve.base.errors import InvalidInput
from opserve.operators.kwargs import Kwarg
from opserve.operators.shapes import Shape

Shapes: TypeAlias = Sequence[Shape | None]
DTypes: TypeAlias = Sequence[DType | None]


@dataclass(slots=True)
class EnvArguments:
    """What a call brings besides its tensors."""

    scalar: float | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    resource: Sequence[Any] = ()  # in the order of `list_resources`
    is_train: bool = False
    wrt: Sequence[str] = ()  # in backward, the arguments whose gradients are wanted
    xp: Namespace = np  # the module to make new arrays with
    output_shapes: Shapes = ()  # in forward, what shape inference found


class Operator:
    """A function of tensors. Only `forward` is required; "inputs" are arguments, then auxiliary states."""

    name = ""
    version = "1"  # a plugin that states none gets a digest of its file
    device_arrays = False  # on a GPU, whether it takes CuPy arrays; otherwise it gets host copies
    batch_size = 1  # above 1, a server may join that many calls along the first axis of every input,
    batch_wait = 0.002  # and waits this many seconds for them
    # Seconds, in place of the server's --timeout. Not named `timeout`, which subclasses have for themselves.
    call_timeout: float | None = None
    finite_differences = False  # whether those stand in for a backward

    @property
    def doc(self) -> str:
        return inspect.cleandoc(self.__doc__ or "")

    def list_kwargs(self) -> Sequence[Kwarg] | None:
        """The schema of `env.kwargs`. Without one, kwargs arrive as they were sent."""
        return None

    def list_arguments(self, env: EnvArguments) -> Sequence[str]:
        return ["data"]

    def list_auxiliary_states(self, env: EnvArguments) -> Sequence[str]:
        """Inputs that have no gradient, and that `forward` may change in place."""
        return []

    def list_outputs(self, env: EnvArguments) -> Sequence[str]:
        return ["output"]

    def list_resources(self, env: EnvArguments) -> Sequence[type]:
        """`Random`, `TempSpace` and `Progress`, as wanted in `env.resource`."""
        return []

    def list_optional(self, env: EnvArguments) -> Sequence[str]:
        """Inputs that may be None."""
        return []

    def list_indices(self, env: EnvArguments) -> Sequence[str]:
        """Arguments that have no gradient, such as positions and lengths."""
        return []

    def list_labels(self, env: EnvArguments) -> Sequence[str]:
        """Arguments that only `backward` reads. They have no gradient, and inference leaves them out."""
        return []

    def infer_shape(self, env: EnvArguments, shapes: Shapes) -> tuple[Shapes, Shapes]:
        """The inputs' shapes, completed, and the outputs' shapes. None is unknown."""
        return shapes, [None] * len(self.list_outputs(env))

    def infer_type(self, env: EnvArguments, dtypes: DTypes) -> DTypes:
        """The outputs' dtypes. With a shape rule, that of the first floating input; without, unknown."""
        has_rule = type(self).infer_shape is not Operator.infer_shape
        return [first_floating(dtypes) if has_rule else None] * len(self.list_outputs(env))

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        raise NotImplementedError

    def declare_backward_dependency(
        self, env: EnvArguments, out_grads: list[str], inputs: list[str], outputs: list[str]
    ) -> Sequence[str] | None:
        """The names whose values `backward` reads; of the others it can count on shape and dtype only.

        None says that there is no backward.
        """
        return None if type(self).backward is Operator.backward else out_grads + inputs + outputs

    def backward(
        self,
        env: EnvArguments,
        out_grads: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        aux: Sequence[Array],
    ) -> Sequence[Array | None]:
        """One gradient per argument; None where there is none."""
        raise InvalidInput("has no backward")


def first_floating(dtypes: DTypes) -> DType | None:
    return next((dtype for dtype in dtypes if dtype is not None and dtype.kind in "fc"), None)
