"""The parts of a graph: nodes, and the values that flow between them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from opserve.base.arrays import DType
from opserve.base.errors import InvalidGraph, NotFound, OpserveError, excerpt
from opserve.base.facade import Facade
from opserve.operators.call import Call
from opserve.operators.kwargs import GraphValued
from opserve.operators.own import NO_TRAITS, Traits
from opserve.operators.registry import registry
from opserve.operators.solver import PartialShape

VARIABLE = "null"
# A variable's shape and dtype, where MXNet's own attributes can't hold them. With DTYPE, both bind.
DIMS, DTYPE = "__dims__", "__exact_dtype__"
WAS_CONSTANT = "__onnx_constant__"  # marks a parameter that was a Constant node, and holds that node's name
ONNX_INPUT = "__onnx_input__"  # the declaration of a file's input that has a default, or a type that we lack


def name_key(index: int) -> str:
    """The hidden attribute that holds an output's name, where its node's own name can't spell it."""
    return f"__output_name{index or ''}__"


class Value(Facade):
    """One output of a node. `shape` and `dtype` are None where unknown."""

    __all__ = ("consumers", "dtype", "index", "name", "node", "shape")
    __slots__ = ("dtype", "index", "node", "shape", "uses")

    def __init__(self, node: Node, index: int) -> None:
        self.node, self.index = node, index
        self.shape: PartialShape | None = None
        self.dtype: DType | None = None
        self.uses: dict[Node, list[int]] = {}  # each consumer, with the places among its inputs

    @property
    def consumers(self) -> list[Node]:
        return list(self.uses)

    @property
    def name(self) -> str:
        node = self.node
        if node.is_variable:
            return node.name
        return node.attrs.get(name_key(self.index)) or f"{node.name}_{self.role}"

    @property
    def role(self) -> str:
        if self.node.missing_op is None:
            return self.node.bind().outputs[self.index]
        return "output" if len(self.node.outputs) == 1 else f"output{self.index}"

    def __repr__(self) -> str:
        return f"<Value {self.name}>"


class Node(Facade):
    """An operator applied to values or, where `op` is "null", a variable.

    Assign to `inputs` to rewire it. A plugin's node has the op "Custom" and the kwarg `op_type`.
    """

    __all__ = ("attrs", "inputs", "is_variable", "kwargs", "missing_op", "name", "op", "outputs")

    def __init__(self, name: str, op: str, kwargs: Mapping[str, Any], inputs: Sequence[Value]) -> None:
        self.name, self.op, self.kwargs = name, op, dict(kwargs)
        self.attrs: dict[str, str] = {}  # hidden attributes, which change no result
        self.missing_op: str | None = None  # the operator's name, if it isn't registered
        self._inputs: tuple[Value, ...] = ()
        self.inputs = inputs
        self.stated = tuple(kwargs)  # written out even where they have their defaults
        self._bound: tuple[Any, dict[bool, Call]] = (None, {})
        with self.unhooked_on_error():
            self.outputs = [Value(self, index) for index in range(self._resolve())]

    @contextmanager
    def unhooked_on_error(self) -> Iterator[None]:
        """A node that is refused must not stay among its inputs' consumers."""
        try:
            yield
        except Exception:
            self.inputs = ()
            raise

    def _resolve(self) -> int:
        """Make `op` canonical and `kwargs` parsed, and give the number of outputs."""
        if self.is_variable:
            return 1
        if self.op not in registry.builtins and registry.custom(self.op):
            self.op, self.kwargs = "Custom", {"op_type": self.op, **self.kwargs}
        if self.op not in registry.builtins:
            self.missing_op = self.op
            return 1
        self.op = registry.builtins[self.op].name
        try:
            call = self.bind()
        except NotFound:
            self.missing_op = self.kwargs["op_type"]
            return 1
        self.kwargs = ({"op_type": call.operator.name} if self.op == "Custom" else {}) | call.kwargs
        self._bound = ((self.op, dict(self.kwargs)), {False: call})
        return len(call.outputs)

    @property
    def is_variable(self) -> bool:
        return self.op == VARIABLE

    @property
    def inputs(self) -> Sequence[Value]:
        return self._inputs

    @inputs.setter
    def inputs(self, values: Sequence[Value]) -> None:
        values = tuple(values)
        for value in values:
            if not isinstance(value, Value):
                raise TypeError(f"{self.place}: inputs must be values of the graph, got {excerpt(value)}")
        for value in self._inputs:
            value.uses.pop(self, None)
        self._inputs = values
        for place, value in enumerate(values):
            value.uses.setdefault(self, []).append(place)

    def rewire(self, old: Value, new: Value) -> None:
        """Read `new` for `old`, without visiting the other inputs: a Concat may have thousands."""
        inputs, places = list(self._inputs), old.uses.pop(self)
        for place in places:
            inputs[place] = new
        new.uses.setdefault(self, []).extend(places)
        self._inputs = tuple(inputs)

    @property
    def shown_op(self) -> str:
        """The operator's name for people: a plugin's own, and not "Custom"."""
        return str(self.kwargs.get("op_type", self.op))

    @property
    def place(self) -> str:
        return f"node {excerpt(self.name, 200)}"

    def bind(self, is_train: bool = False) -> Call:
        """The node's operator, bound to its kwargs as they are now."""
        if self._bound[0] != (self.op, self.kwargs):
            self._bound = ((self.op, dict(self.kwargs)), {})
        calls = self._bound[1]
        if is_train not in calls:
            if self.op not in registry.builtins:
                raise InvalidGraph(f"{self.place}: {excerpt(self.op)} is not a built-in operator")
            try:
                operator = registry.builtins[self.op]
                calls[is_train] = Call(operator, self.kwargs, is_train=is_train, input_count=len(self.inputs))
            except OpserveError as error:
                raise error.at(self.place) from error.__cause__
        return calls[is_train]

    @property
    def call(self) -> Call | None:
        """What `bind` gives in inference, for a node that has an operator."""
        return None if self.is_variable or self.missing_op is not None else self.bind()

    @property
    def traits(self) -> Traits:
        return self.call.traits if self.call else NO_TRAITS

    @property
    def subgraphs(self) -> dict[str, Any]:
        return {name: value for name, value in self.kwargs.items() if isinstance(value, GraphValued)}

    def roles(self) -> list[tuple[str, Value]]:
        """Each input with the name that the operator has for it."""
        names = self.call.inputs if self.call else [f"arg{index}" for index in range(len(self.inputs))]
        return list(zip(names, self.inputs, strict=False))

    def forward_inputs(self) -> Sequence[Value]:
        """The inputs less any loss labels."""
        labels = self.bind().labels if self.inputs and self.missing_op is None else ()
        return [value for role, value in self.roles() if role not in labels] if labels else self.inputs

    def twin(self, inputs: Sequence[Value]) -> Node:
        """The same node on other inputs."""
        twin = copy.copy(self)
        vars(twin).update(kwargs=dict(self.kwargs), attrs=dict(self.attrs), _inputs=())
        twin.inputs = inputs
        twin.outputs = [Value(twin, value.index) for value in self.outputs]
        for value, source in zip(twin.outputs, self.outputs, strict=True):
            value.shape, value.dtype = source.shape, source.dtype
        return twin

    def state(self) -> tuple[Any, ...]:
        specs = [(x.shape, x.dtype) for x in self.outputs]
        return self.name, self.op, self.kwargs, self.attrs, self.missing_op, self.stated, specs

    @classmethod
    def restored(cls, state: tuple[Any, ...], inputs: Sequence[Value]) -> Node:
        """It is bound to its operator only when that is needed."""
        node = object.__new__(cls)
        node.name, node.op, node.kwargs, node.attrs, node.missing_op, node.stated, specs = state
        node._inputs, node._bound = (), (None, {})
        node.inputs, node.outputs = inputs, [Value(node, index) for index in range(len(specs))]
        for value, spec in zip(node.outputs, specs, strict=True):
            value.shape, value.dtype = spec
        return node

    def timing(self, kind: str, seconds: float) -> dict[str, Any]:
        """One row of a profile."""
        return {"node": self.name, "op": self.shown_op, "kind": kind, "seconds": seconds}

    def __repr__(self) -> str:
        return f"<Node {self.name}: {self.op}>"


def upstream(
    values: Iterable[Value], inputs_of: Callable[[Node], Sequence[Value]] = lambda node: node.inputs
) -> list[Node]:
    """The nodes that the values depend on, in topological order."""
    order: list[Node] = []
    finished: dict[Node, bool] = {}
    stack: list[tuple[Node | None, Any]] = [(None, iter(values))]  # not recursion: chains may be very long
    while stack:
        node, rest = stack[-1]
        value = next(rest, None)
        if value is None:
            stack.pop()
            if node is not None:
                finished[node] = True
                order.append(node)
        elif value.node not in finished:
            finished[value.node] = False
            stack.append((value.node, iter(inputs_of(value.node))))
        elif not finished[value.node]:
            raise InvalidGraph(f"{value.node.place} depends on its own output")
    return order


def with_inner(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those of the graphs that they have as kwargs."""
    for node in nodes:
        yield node
        for graph in node.subgraphs.values():
            yield from with_inner(graph.nodes)
