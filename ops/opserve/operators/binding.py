"""An operator bound to its kwargs and mode: its names, shapes and dtypes, before any tensor has data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from opserve.base.arrays import FLOAT32, STRING, DType, Namespace, as_dtype, is_text
from opserve.base.errors import (
    InvalidInput,
    OpserveError,
    PluginFailed,
    ShapeMismatch,
    TooLarge,
    unknown_name,
)
from opserve.base.limits import limits
from opserve.base.specs import Spec, byte_count
from opserve.base.tables import Table
from opserve.base.text import refusal_of_text
from opserve.expr.nodes import Undecidable, current_sizes
from opserve.expr.sizes import is_given
from opserve.operators import resources
from opserve.operators.base import DTypes, Operator, Shapes
from opserve.operators.kwargs import Kwarg
from opserve.operators.own import Engine, Env, own_side
from opserve.operators.purposes import meant_to
from opserve.operators.registry import registry
from opserve.operators.shapes import Shape, merge, show
from opserve.operators.solver import PartialShape, Solver, current

T = TypeVar("T")

_SCALAR = Kwarg.of("scalar", float, None)
_REMEMBERED_SIGNATURES = 64


class Dependency(NamedTuple):
    """What backward reads, by name. `out_grads` names outputs."""

    out_grads: list[str]
    inputs: list[str]
    outputs: list[str]


@dataclass
class Inferred:
    inputs: list[PartialShape | None]
    outputs: list[PartialShape | None]
    output_dtypes: list[DType | None]
    constraints: list[str]


class Binding:
    has_effect = False  # if so, it runs even where nothing reads its results

    def __init__(
        self,
        operator: Operator,
        kwargs: Mapping[str, Any],
        *,
        is_train: bool = False,
        input_count: int | None = None,
    ) -> None:
        self.operator, kwargs = registry.unwrap(operator, kwargs)
        self.is_train, self.own = is_train, own_side(self.operator)
        self.trusted, self.traits = self.own.trusted, self.own.traits
        self.is_all_ours = self.trusted  # whether running it runs none of a user's code
        self.is_approximate = self.operator.finite_differences
        self._signatures: dict[Any, list[Spec]] = {}
        self.largest_result = 0  # bytes, of all that `expect` has foreseen
        self.guard(self._bind, kwargs, input_count)

    def _bind(self, kwargs: Mapping[str, Any], input_count: int | None) -> None:
        operator = self.operator
        if input_count is not None:
            kwargs = self.own.count_inputs(kwargs, input_count)
        self.kwargs = self.own.parse(kwargs)
        self._scalar = _SCALAR.parse(self.kwargs.get("scalar"))
        for key in "num_args", "num_outputs":
            if isinstance(count := self.kwargs.get(key), int):
                limits.check_count(count, f"tensors in {key}")
        self.inputs: list[str] = []
        self.env = env = self.make_env()
        self.arguments = list(operator.list_arguments(env))
        self.aux = list(operator.list_auxiliary_states(env))
        self.inputs = env.input_names = self.arguments + self.aux
        self.outputs = list(operator.list_outputs(env))
        self.resources = list(operator.list_resources(env))
        self.labels = set(operator.list_labels(env))
        self.optional = self.labels | set(operator.list_optional(env))
        self.without_gradient = self.labels | set(operator.list_indices(env))
        texts = set(self.own.list_texts(env))
        self.texts = {place for place, name in enumerate(self.inputs) if name in texts}
        self.is_random = resources.Random in self.resources
        self.may_change_states = bool(self.aux) and (self.is_train or not self.trusted)
        if not self.outputs or not all(isinstance(name, str) for name in self.inputs + self.outputs):
            raise TypeError("it must list its inputs, and at least one output, by name")

    def with_numbers(self, kwargs: Iterable[tuple[str, Any]]) -> Self:
        """The same call, with numbers in these kwargs, which have named sizes here."""
        call = object.__new__(type(self))
        vars(call).update(vars(self), kwargs=self.kwargs | dict(kwargs), _signatures={})
        vars(call).pop("key", None)
        call.env = call.make_env()
        return call

    @cached_property
    def op(self) -> str:
        """The built-in's name. A plugin that shadows one is still "Custom"."""
        return self.operator.name if registry.builtins.get(self.operator.name) is self.operator else "Custom"

    @cached_property
    def key(self) -> tuple[Any, ...]:
        """Equal for calls that are alike."""
        return self.operator, repr(self.kwargs), self.is_train, len(self.inputs)

    @property
    def own_bytes(self) -> int:
        """About what it holds. A kwarg may be a long list."""
        tables = (x.array.nbytes for x in self.kwargs.values() if isinstance(x, Table))
        return 2048 + 16 * len(self.key[1]) + sum(tables)

    @cached_property
    def is_loss_head(self) -> bool:
        """Its backward is that of a loss which it never computes, and so tells nothing of its outputs."""
        if self.trusted:
            return bool(self.labels) or (self.traits.training_only and not self.traits.moves)
        needed = self.dependency()
        return bool(self.labels) or (needed is not None and not needed.out_grads)

    def make_env(
        self, shapes: Shapes = (), wrt: Sequence[str] = (), xp: Namespace = np, engine: Engine | None = None
    ) -> Env:
        """A fresh one, which the operator may change. `shapes` are those of the outputs."""
        return Env(
            self._scalar, dict(self.kwargs), (), self.is_train, wrt, xp, shapes, self.inputs, engine, self
        )

    def guard(self, action: Callable[..., T], *arguments: Any) -> T:
        """Run code of the operator's, and turn any failure into an error that names it."""
        try:
            return action(*arguments)
        except OpserveError as error:
            raise error.at(self.operator.name) from error.__cause__
        except Exception as error:
            name = self.operator.name
            if not self.trusted:
                raise PluginFailed(f"{name}: {type(error).__name__}: {error}") from error
            if isinstance(error, MemoryError):
                raise TooLarge(f"{name}: out of memory: {error}") from error
            if isinstance(error, ValueError | IndexError | ArithmeticError | TypeError):
                raise InvalidInput(f"{name}: can't be applied to these inputs: {error}") from error
            raise

    def padded(self, given: Sequence[T], names: Sequence[str], what: str = "input") -> list[T | None]:
        if len(given) > len(names):
            raise InvalidInput(f"takes {len(names)} {what}(s) ({', '.join(names[:20])}), got {len(given)}")
        return [*given, *[None] * (len(names) - len(given))]

    def infer(self, shapes: Sequence[Any], dtypes: DTypes = ()) -> Inferred:
        """Shape inference for a caller: dimensions may be text or None, and dtypes default to float32."""
        given = self.guard(self.padded, dtypes, self.inputs)
        usual = next((dtype for dtype in given if dtype is not None and dtype.kind == "f"), FLOAT32)
        with Solver() as solver:
            taken = self.guard(lambda: [solver.take(s) for s in self.padded(shapes, self.inputs)])
            inputs, outputs, output_dtypes = self.infer_all(taken, [usual if x is None else x for x in given])
        return Inferred(
            [*map(solver.give, inputs)], [*map(solver.give, outputs)], output_dtypes, solver.constraints
        )

    def infer_all(
        self, shapes: Shapes, dtypes: DTypes
    ) -> tuple[list[Shape | None], list[Shape | None], list[DType | None]]:
        """The inputs' shapes, and the outputs' shapes and dtypes, under the current solver."""
        if self.texts:
            dtypes = [STRING if at in self.texts and x is not None else x for at, x in enumerate(dtypes)]
        has_text = any(map(is_text, dtypes))
        if has_text and self.trusted and not self.own.takes_text:
            raise refusal_of_text(self.inputs, dtypes).at(self.operator.name)
        inputs, outputs = self.infer_shapes(shapes)
        derived = self.guard(self.own.infer_together, self.env, inputs, dtypes)
        if derived is None:
            # With a backward and nothing else to differentiate, it takes that input for numbers.
            if has_text and all(map(is_text, dtypes)) and self.dependency() is not None:
                raise refusal_of_text(self.inputs, dtypes).at(self.operator.name)
            return inputs, outputs, self.infer_dtypes(dtypes)
        pairs = zip(outputs, derived[0], strict=True)
        return inputs, [found if ruled is None else ruled for ruled, found in pairs], list(derived[1])

    def infer_shapes(self, shapes: Shapes) -> tuple[list[Shape | None], list[Shape | None]]:
        """Apply the shape rule under the current solver."""
        return self.guard(self._infer_shapes, shapes)

    def _infer_shapes(self, shapes: Shapes) -> tuple[list[Shape | None], list[Shape | None]]:
        solver = current.get()
        try:
            wanted, outputs = self.operator.infer_shape(self.env, list(shapes))
        except Undecidable:
            if current_sizes.get() and all(is_given(n) for x in shapes for n in ([None] if x is None else x)):
                raise  # it is asked again, with numbers
            return list(shapes), [None] * len(self.outputs)
        if len(wanted) != len(self.inputs) or len(outputs) != len(self.outputs):
            raise TypeError(
                f"its shape rule must give shapes for the inputs {self.inputs} and {self.outputs}"
            )
        completed = []
        for name, given, needed in zip(self.inputs, shapes, map(solver.take, wanted), strict=True):
            if given is not None and needed is not None and merge(given, needed) is None:
                raise ShapeMismatch(f"{name} must have shape {show(needed)}, got {show(given)}")
            completed.append(needed if given is None else given)
        return completed, [solver.take(shape, fillable=False) for shape in outputs]

    def infer_dtypes(self, dtypes: DTypes) -> list[DType | None]:
        def infer() -> list[DType | None]:
            found = zip(self.outputs, self.operator.infer_type(self.env, dtypes), strict=True)
            return [None if dtype is None else as_dtype(dtype) for _, dtype in found]

        return self.guard(infer)

    def expect(self, inputs: Sequence[Any], is_alone: bool = True) -> list[Spec]:
        """The outputs that these inputs (tensors or specs) will give. Raises if they don't fit.

        A step of a program isn't held to the memory limit here, since its tensors may never be stored.
        """
        key: Any = (is_alone, *[None if x is None else (x.shape, x.dtype) for x in inputs])
        if self.own.generation:
            key += (self.own.generation(),)
        if sizes := current_sizes.get():  # another would lack the guards
            key += (sizes.serial,)
        if (specs := self._signatures.get(key)) is None:
            inputs = self.guard(self.complete, inputs)
            shapes = [None if x is None else x.shape for x in inputs]
            with Solver() as solver, meant_to("run"):
                _, outputs, dtypes = self.infer_all(shapes, [None if x is None else x.dtype for x in inputs])
            specs = list(map(Spec, map(solver.give, outputs), dtypes))
            if is_alone:
                self.guard(
                    lambda: limits.check_memory(byte_count([*inputs, *specs]) + self.scratch(inputs, specs))
                )
            if len(self._signatures) >= _REMEMBERED_SIGNATURES:
                self._signatures.clear()
            self._signatures[key] = specs
            self.largest_result = max(self.largest_result, byte_count(specs))
        return specs

    def scratch(self, inputs: Sequence[Any], outputs: Sequence[Spec]) -> int:
        """Bytes of temporary storage that the operator says it needs."""
        if current_sizes.get():  # each run asks again, with its numbers
            return 0
        env = self.make_env(shapes=[spec.shape for spec in outputs])
        itemsize = max([4, *(x.dtype.itemsize for x in inputs if x is not None)])
        return int(itemsize * self.own.scratch(env, [None if x is None else x.shape for x in inputs]))

    def complete(self, inputs: Sequence[Any]) -> list[Any]:
        padded = self.padded(inputs, self.inputs)
        for name, tensor in zip(self.inputs, padded, strict=True):
            if tensor is None and name not in self.optional:
                raise InvalidInput(f"input {name!r} is missing (it takes {', '.join(self.inputs[:20])})")
        return padded

    def dependency(self, wrt: Sequence[str] | None = None) -> Dependency | None:
        """What backward reads for the gradients of `wrt`; None if there is no backward."""

        def declare() -> Dependency | None:
            if self.is_approximate:
                return Dependency(self.outputs[:], self.inputs[:], [])
            grads = [f"{name}_grad" for name in self.outputs]
            env = self.make_env(wrt=self.arguments if wrt is None else wrt)
            names = self.operator.declare_backward_dependency(env, grads[:], self.inputs[:], self.outputs[:])
            if names is None:
                return None
            declared = set(names)
            if unknown := declared - {*grads, *self.inputs, *self.outputs}:
                raise PluginFailed(f"declare_backward_dependency names {unknown}, which it wasn't offered")
            return Dependency(
                [name for name in self.outputs if f"{name}_grad" in declared],
                [name for name in self.inputs if name in declared],
                [name for name in self.outputs if name in declared],
            )

        return self.guard(declare)

    def differentiable(self, inputs: Sequence[Any], wrt: Sequence[str] | None = None) -> list[str]:
        """The names in `wrt` that have a gradient: no indices, labels, integers or absent inputs."""
        known = set(self.arguments)
        for name in wrt or ():
            if name not in known:
                raise InvalidInput(f"{self.operator.name}: wrt: {unknown_name('argument', name, known)}")
        wanted = (known if wrt is None else set(wrt)) - self.without_gradient
        return [
            name
            for name, x in zip(self.arguments, inputs, strict=False)
            if name in wanted and x is not None and (x.dtype is None or x.dtype.kind in "fc")
        ]
