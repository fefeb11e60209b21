"""`@onnx_op`: one function for all versions of an ONNX operator."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NoReturn, TypedDict, TypeVar, Unpack

import numpy as np

from opserve.base.arrays import Array, DType
from opserve.base.errors import InvalidGraph, InvalidInput, MissingOp, OpserveError
from opserve.base.limits import limits
from opserve.base.tables import Table
from opserve.composites.base import Composite
from opserve.composites.subgraphs import draws, numbered_outputs
from opserve.dialects.onnx.operators.text import on_positions
from opserve.graph.graph import Graph
from opserve.operators.base import EnvArguments
from opserve.operators.function import as_list
from opserve.operators.kwargs import Count, Kwarg, Positive
from opserve.operators.own import NO_TRAITS, Traits
from opserve.operators.registry import registry
from opserve.operators.resources import Random
from opserve.operators.schema import annotations
from opserve.tracing.draws import Draws
from opserve.tracing.stand_in import as_stand_in
from opserve.tracing.trace import Untraceable

F = TypeVar("F", bound=Callable[..., Any])

PREFIX = "onnx::"
OLDEST_OPSET, NEWEST_OPSET = 7, 29
# ONNX's numbers for the dtypes that we have.
ELEMENT_TYPES: dict[int, DType] = {
    number: np.dtype(name)
    for number, name in {
        1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool",
        10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128",
    }.items()
}  # fmt: skip
STRING_TYPE = 8
ELEMENT_NUMBERS = {dtype: number for number, dtype in ELEMENT_TYPES.items()}

# What a node says of itself besides its attributes.
STRUCTURE = [
    Kwarg.of("opset", Positive, 21),
    Kwarg.of("input_count", Count, None),
    Kwarg.of("output_count", Positive, 1),
    Kwarg.of("absent", tuple[Count, ...], ()),  # the positions of optional inputs that are left out
    Kwarg.of("captures", tuple[str, ...], ()),  # what its subgraphs call its last inputs, of the outer scope
]
RESERVED = frozenset(kwarg.name for kwarg in STRUCTURE)  # an attribute of such a name is the kwarg NAME_
_OFFERED = ("opset", "output_count", "scope", "rng")
_ARRAYS = (Array, Array | None)


class Options(TypedDict, total=False):
    # Inputs that were attributes in earlier versions, with their types then. The function gets either.
    was_attribute: Mapping[str, Any]
    own_dtype: bool  # otherwise the first output is cast to the first input's dtype
    random_when: Callable[[Mapping[str, Any]], bool]  # of the kwargs; by default, if it takes `rng`
    traits: Traits
    takes_text: bool  # whether an input may be strings
    moves_text: bool  # the same, where it only rearranges them, and so can work on their positions
    check: Callable[..., object]  # takes all attributes as the node is made, and raises if they don't fit
    # From the kwargs and the inputs' kinds, where an output may be a sequence or an optional.
    containers: Callable[[Mapping[str, Any], Sequence[str]], Sequence[str]]


def _attributes_of(function_or_group: Any) -> list[Kwarg]:
    hints = annotations(function_or_group)
    return [
        Kwarg.of(name, Table if hints[name] in _ARRAYS else hints[name], x.default)
        for name, x in inspect.signature(function_or_group).parameters.items()
        if x.kind == x.KEYWORD_ONLY and name not in _OFFERED and not is_dataclass(hints[name])
    ]


class OnnxOperator(Composite):
    """Positional parameters are its inputs, and keyword-only ones its attributes, with ONNX's defaults.

    Attributes that several operators share come as one parameter, whose annotation is a dataclass of them.
    It may also ask for `opset`, if its meaning has changed between versions; `output_count`; `scope`, the
    values that its subgraphs capture, by name; and `rng`. It may return more outputs than the node has.
    An attribute that is annotated `Array` is a tensor or a list of any size, and comes as a NumPy array;
    or, annotated `Table`, with its digest.
    """

    trusted = True

    def __init__(self, function: Callable[..., Any], name: str, options: Options) -> None:
        self.domain, _, self.op_type = name.rpartition("::")
        self.name = name if self.domain else PREFIX + name
        self.__doc__ = f"{self.domain or 'ONNX'}'s {self.op_type}."
        self.takes_text = options.get("takes_text", False) or options.get("moves_text", False)
        self._function, self._options, self.traits = function, options, options.get("traits", NO_TRAITS)
        parameters = inspect.signature(function).parameters.values()
        self._inputs = [x.name for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD]
        self._required = sum(x.kind == x.POSITIONAL_OR_KEYWORD and x.default is x.empty for x in parameters)
        self._is_variadic = any(x.kind == x.VAR_POSITIONAL for x in parameters)
        keywords, hints = [x for x in parameters if x.kind == x.KEYWORD_ONLY], annotations(function)
        self.asks_for = {x.name for x in keywords if x.name in _OFFERED}
        self._groups = {x.name: hints[x.name] for x in keywords if is_dataclass(hints.get(x.name))}
        self._singles = [x.name for x in keywords if x.name not in self._groups]
        self._attributes = [x for part in (function, *self._groups.values()) for x in _attributes_of(part)]
        self._arrays = {
            name
            for part in (function, *self._groups.values())
            for name, x in annotations(part).items()
            if x in _ARRAYS
        }
        self._former = [Kwarg.of(name, kind, None) for name, kind in options.get("was_attribute", {}).items()]

    def list_kwargs(self) -> Sequence[Kwarg]:
        return [*self._attributes, *self._former, *STRUCTURE]

    def parse(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        parsed = super().parse(kwargs)
        try:
            if check := self._options.get("check"):
                check(**{x.name: parsed[x.name] for x in self._attributes})
        except InvalidInput as error:
            raise InvalidGraph(str(error)) from None
        return parsed

    def count_inputs(self, kwargs: Mapping[str, Any], count: int) -> Mapping[str, Any]:
        return ({"opset": 1} if self.domain else {}) | {**kwargs, "input_count": count}

    def _places(self, env: EnvArguments) -> list[int]:
        """Where each input that the node has stands among ONNX's."""
        absent, count = set(env.kwargs["absent"]), env.kwargs["input_count"]
        count = (self._required if count is None else count) - len(env.kwargs["captures"])
        limits.check_count(count, "inputs")
        return [place for place in range(count + len(absent)) if place not in absent]

    def list_arguments(self, env: EnvArguments) -> Sequence[str]:
        places, named = self._places(env), self._inputs
        lacking = [
            name
            for place, name in enumerate(named[: self._required])
            if place not in places and env.kwargs.get(name) is None
        ]
        if lacking or (max(places, default=-1) >= len(named) and not self._is_variadic):
            raise InvalidInput(f"it takes the inputs ({', '.join(named)}), and has {len(places)}")
        names = [named[place] if place < len(named) else f"arg{place - len(named)}" for place in places]
        return [*names, *(f"captured{place}" for place in range(len(env.kwargs["captures"])))]

    def list_outputs(self, env: EnvArguments) -> Sequence[str]:
        limits.check_count(env.kwargs["output_count"], "outputs")
        return numbered_outputs(env.kwargs["output_count"])

    def list_resources(self, env: EnvArguments) -> Sequence[type]:
        is_random = "rng" in self.asks_for and self._options.get("random_when", bool)(env.kwargs)
        graphs = [value for value in env.kwargs.values() if isinstance(value, Graph)]
        return [Random] if is_random or draws(*graphs, is_train=env.is_train) else []

    def containers(self, env: EnvArguments, inputs: Sequence[str]) -> Sequence[str]:
        return self._options["containers"](env.kwargs, inputs) if "containers" in self._options else ()

    def body(self, env: EnvArguments, inputs: Sequence[Any]) -> Sequence[Any]:
        kwargs, places = env.kwargs, self._places(env)
        given = dict(zip(places, inputs, strict=False))
        count = max(len(self._inputs), max(places, default=-1) + 1)
        former = {self._inputs.index(x.name): kwargs[x.name] for x in self._former}
        tensors = [given[place] if place in given else former.get(place) for place in range(count)]
        scope = dict(zip(kwargs["captures"], inputs[len(places) :], strict=True))
        offered = {
            name: x.array if isinstance(x, Table) and name in self._arrays else x
            for name, x in kwargs.items()
        }
        offered |= {"scope": scope, "rng": Draws()}
        keywords = {name: offered[name] for name in self._singles}
        for name, group in self._groups.items():
            keywords[name] = group(**{x.name: offered[x.name] for x in fields(group)})
        function = on_positions(self._function) if self._options.get("moves_text") else self._function
        try:
            results = as_list(function(*tensors, **keywords))[: kwargs["output_count"]]
        except Untraceable as error:
            raise MissingOp(f"this form of it isn't supported: {error}") from error
        except (OpserveError, MemoryError):
            raise
        except Exception as error:  # the file has asked for something that ONNX doesn't allow
            raise InvalidGraph(
                f"its inputs and attributes don't fit: {type(error).__name__}: {error}"
            ) from error
        if len(results) < kwargs["output_count"]:
            raise InvalidGraph(f"it has {len(results)} output(s), and the node {kwargs['output_count']}")
        if inputs and not self._options.get("own_dtype"):
            results[0] = as_stand_in(results[0]).astype(inputs[0].dtype, copy=False)
        return results


def onnx_op(*op_types: str, **options: Unpack[Options]) -> Callable[[F], F]:
    """Register a function as one or more of ONNX's operators. It stays a function, for others to call.

    Outside the standard domain, a type is spelled DOMAIN::TYPE, and `opset` is that domain's version.
    """

    def decorate(function: F) -> F:
        for op_type in op_types:
            registry.add_builtin(OnnxOperator(function, op_type, options))
        return function

    return decorate


def unsupported(what: str) -> NoReturn:
    raise MissingOp(f"{what} isn't supported")


def element_type(number: int) -> DType:
    if number not in ELEMENT_TYPES:
        unsupported(f"ONNX's element type {number}")
    return ELEMENT_TYPES[number]
