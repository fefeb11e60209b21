"""What our own kinds of operator tell the engine, beyond the public `Operator`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from opserve.base.arrays import Array
from opserve.operators.base import DTypes, EnvArguments, Operator, Shapes
from opserve.operators.batch import Batch, folded_into_rows, pointwise
from opserve.operators.kwargs import parse_kwargs

Engine: TypeAlias = Any  # it has runners for graphs and for calls, on the device that is at work
# The inputs that layers learn, by the names that operators have for them.
WEIGHT_ROLES = frozenset({"weight", "bias", "gamma", "beta", "moving_mean", "moving_var", "parameters"})


@dataclass(slots=True)
class Env(EnvArguments):
    input_names: Sequence[str] = ()  # once they are known, so that no call has to list them again
    engine: Engine | None = None
    call: Any = None  # whose env it is


@dataclass(frozen=True)
class Traits:
    """What an operator is. Passes and planners ask this, and not for its name."""

    commutative: bool = False
    # "reshape" keeps the order of its first input's elements. "view" slices or transposes it, and never
    # reads it. "copy" is any other rearrangement.
    moves: Literal["reshape", "view", "copy"] | None = None
    shapes_only_from: int | None = None  # the position from which it reads only its inputs' shapes
    training_only: bool = False  # in inference, it gives its first input
    is_layer: bool = False  # slides a window over images, and is worth keeping in cache for
    arbitrary_phases: bool = False  # its complex vectors would be as right with any other phases


NO_TRAITS = Traits()


class OwnOperator(Operator):
    """The base of the classes that we define. Users' subclasses of `Operator` get these defaults."""

    trusted = False  # our own code: its exceptions blame the input, and it leaves its inputs alone
    backward_follows_forward = False  # whether backward must see the states as forward left them
    takes_text = False  # unless it says so, our own code is for numbers
    traits = NO_TRAITS
    # If what it does hangs on more than its kwargs and inputs: gives a value that changes whenever that does.
    generation: Callable[[], Hashable] | None = None

    def __call__(self, *inputs: Any, is_train: bool | None = None, **kwargs: Any) -> Any:
        from opserve.operators.call import call_operator  # `Call` is written in terms of this class

        return call_operator(self, *inputs, is_train=is_train, **kwargs)

    def parse(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        schema = self.list_kwargs()
        return dict(kwargs) if schema is None else parse_kwargs(schema, kwargs)

    def count_inputs(self, kwargs: Mapping[str, Any], count: int) -> Mapping[str, Any]:
        """The kwargs, with `num_args` filled in where it counts variadic inputs."""
        return kwargs

    def list_texts(self, env: EnvArguments) -> Sequence[str]:
        """The inputs that it gets as strings, also where a caller sends them as bytes."""
        return []

    def scratch(self, env: EnvArguments, shapes: Shapes) -> int:
        """Elements of temporary storage, where that may dwarf the inputs and outputs."""
        return 0

    def formula_text(self, env: EnvArguments) -> str | None:
        """The operator as a formula of its inputs and kwargs, if it is one. It can then fuse."""
        return None

    def is_identity(self, env: EnvArguments) -> bool:
        """Whether, under these kwargs, it passes on its one input and that input's gradient."""
        return False

    def keeps_gradient_whole(self, env: EnvArguments, specs: Sequence[Any]) -> bool:
        """Whether its backward is better left as one step than traced, as where it has a kernel."""
        return False

    def tangent_rule(self, env: EnvArguments) -> Callable[..., Sequence[Any]] | None:
        """Where its tangents aren't to follow from its backward: a function that records them, from stand-ins
        for the inputs, the outputs and the arguments' tangents. None there is zero."""
        return None

    def on_batch(self, env: EnvArguments, batch: Batch) -> Any:
        """Record the call for many rows at once. None leaves it to a loop."""
        if self.formula_text(env):
            return pointwise(batch)
        if self.traits.moves == "reshape":
            return batch.like_outputs(batch.whole()[0])
        if self.keeps_rows(
            env,
            [
                x if x is None else x.shape[1:] if m else x.shape
                for x, m in zip(batch.inputs, batch.is_mapped, strict=True)
            ],
        ):
            return folded_into_rows(batch, [name in WEIGHT_ROLES for name in batch.call.inputs], batch.apply)
        return None

    def inner_names(self, env: EnvArguments) -> Sequence[str] | None:
        """If all that it does is run a program of its own, that program's names for its inputs."""
        return None

    def run_inner(
        self, env: EnvArguments, inputs: Sequence[Array], chain: Any, added: Mapping[str, Array]
    ) -> Sequence[Array]:
        """Run that program, as a chain of transforms has changed it. `added` has their new inputs."""
        raise NotImplementedError

    def keeps_rows(self, env: EnvArguments, shapes: Shapes) -> bool:
        """Whether it takes each row of a batch on its own. Its weights aren't part of the batch."""
        return False

    def containers(self, env: EnvArguments, inputs: Sequence[str]) -> Sequence[str]:
        """The kinds of its outputs from those of its inputs: "" for a tensor, else such as "sequence"."""
        return ()

    def infer_together(
        self, env: EnvArguments, shapes: Shapes, dtypes: DTypes
    ) -> tuple[Shapes, DTypes] | None:
        """The outputs' shapes and dtypes, where the two can't be inferred apart."""
        return None


class _Defaults(OwnOperator):
    def __init__(self, operator: Operator) -> None:
        self.list_kwargs = operator.list_kwargs  # type: ignore[method-assign]


def own_side(operator: Operator) -> OwnOperator:
    return operator if isinstance(operator, OwnOperator) else _Defaults(operator)
