"""From a graph and one request to programs, with composites expanded."""

from collections.abc import Mapping, Sequence
from typing import Any

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput, unknown_name
from opserve.base.specs import Spec
from opserve.execution.runner import Request
from opserve.execution.stages import Stage, streams
from opserve.graph.diagnosis import infer_for_inputs, require_known
from opserve.graph.graph import Graph
from opserve.graph.inference import Inference, infer
from opserve.graph.interface import listed
from opserve.graph.nodes import Node, Value, upstream
from opserve.operators.solver import has_holes
from opserve.program.form import Symbol, new_step
from opserve.tracing.expansion import Expanding, Expansion

_STREAMS_PER_CALL = 1 << 32  # more than a graph has nodes


class GraphStage(Stage):
    def __init__(
        self, graph: Graph, inputs: Mapping[str, Any], request: Request, is_inner: bool = False
    ) -> None:
        """`inputs` are tensors or specs, and may override parameters. An inner graph may be given more."""
        everything, parameters, self._is_train = graph.nodes, graph.parameters(), request.is_train
        self.heads = graph.outputs if request.outputs is None else graph.find(request.outputs)
        self._reads = _needed_reads(graph, everything, inputs, self.heads, request.has_backward, is_inner)
        # By position in the whole graph, so that a node draws the same numbers whatever is asked for.
        self._streams = {node: position for position, node in enumerate(everything, 1)}
        unknown = {
            *inputs,
            *(request.wrt or ()),
        }  # contents that a trace used as numbers would get no gradient
        self._fixed = {name: array for name, array in parameters.items() if name not in unknown}
        self._seen: dict[Value, Symbol] = {}  # values as inference and the composites' traces saw them
        inferred = infer_for_inputs(graph, list(self._reads), inputs, self._fixed, self._is_train)
        variables = {node.name: node.outputs[0] for node in self._reads if node.is_variable}
        symbols = {name: Symbol(*inferred.specs[value]) for name, value in variables.items()}
        given = {**parameters, **inputs}
        symbols |= {
            name: Symbol(x.shape, x.dtype)
            for name, x in given.items()
            if name in unknown and name not in symbols
        }
        super().__init__(symbols, inputs, [value.name for value in self.heads], request.wrt is not None)
        self._values = {value: symbols[name] for name, value in variables.items()}
        self._add([node for node in self._reads if not node.is_variable], inferred)

    @property
    def arrays(self) -> list[Array]:
        parameters = set(map(id, self._fixed.values()))
        seen = (x.contents for x in self._seen.values() if x.contents is not None)
        return [*super().arrays, *(array for array in seen if id(array) not in parameters)]

    def _go_on(self, contents: Mapping[Symbol, Array]) -> None:
        earlier = {}
        for value in (x for node in self._left for x in self._reads[node] if x in self._values):
            symbol, own = self._seen.get(value), self._values[value]
            if own in contents:
                symbol = Symbol(own.shape, own.dtype, None, contents[own], is_known=True)
            elif symbol is None or not symbol.is_given:
                fixed = self._fixed.get(value.name) if value.node.is_variable else None
                symbol = Symbol(own.shape, own.dtype, None, fixed, fixed is not None)
            earlier[value] = symbol
        self._add(
            self._left, infer(self._left, {}, earlier=earlier, is_train=self._is_train, traces="on numbers")
        )

    def _add(self, nodes: Sequence[Node], inferred: Inference) -> None:
        """Make steps of the nodes that are ready, and note what the others wait for."""
        self._seen = self._seen | inferred.symbols
        self._left: list[Node] = [node for node in nodes if not self._add_node(node, inferred)]
        self._finish(
            self.heads, [x for node in self._left for x in self._reads[node]] if self._left else None
        )

    def _add_node(self, node: Node, inferred: Inference) -> bool:
        call, read, states = node.bind(self._is_train), self._reads[node], self._whole.states
        if not all(value in self._values and self._values[value].is_sized for value in read):
            return False
        roles = [
            None if role in call.labels and x not in read else self._values[x] for role, x in node.roles()
        ]
        inputs = [*roles, *[None] * (len(call.inputs) - len(roles))]
        expansion = inferred.expansions.get(node)
        if expansion is not None and expansion.wanted:
            self._wanted.update(self._values[node.inputs[place]] for place in expansion.wanted)
            return False
        if (
            expansion
            and expansion.is_sized
            and isinstance(call.own, Expanding)
            and call.own.inlines(call.env)
        ):
            outputs = self._inline(node, expansion, inputs)
        else:
            slots = range(len(call.arguments), len(node.inputs)) if call.may_change_states else ()
            shared = {slot: node.inputs[slot].name for slot in slots if node.inputs[slot].node.is_variable}
            for slot, name in shared.items():  # nodes that share a state change it in turn
                inputs[slot] = states.get(name, inputs[slot])
            step = new_step(
                call, inputs, map(inferred.specs.__getitem__, node.outputs), node, self._streams[node]
            )
            self._add_step(step)
            states.update((name, step.outputs[slot - len(inputs)]) for slot, name in shared.items())
            outputs = step.results
        self._values.update(zip(node.outputs, outputs, strict=True))
        return True

    def _inline(self, node: Node, expansion: Expansion, inputs: Sequence[Symbol | None]) -> list[Symbol]:
        twins: dict[Any, Any] = dict(zip(expansion.inputs, inputs, strict=True))
        for number, step in zip(streams(expansion.steps), expansion.steps, strict=False):
            specs = (
                Spec(x.shape and tuple(None if has_holes(n) else n for n in x.shape), x.dtype)
                for x in step.results
            )
            stream = self._streams[node] + number * _STREAMS_PER_CALL
            self._add_step(
                twin := new_step(step.call, [twins.get(x, x) for x in step.inputs], specs, node, stream)
            )
            twins.update(zip(step.outputs, twin.outputs, strict=True))
        return [twins.get(x, x) for x in expansion.outputs or ()]


def _needed_reads(
    graph: Graph,
    nodes: list[Node],
    inputs: Mapping[str, Any],
    heads: Sequence[Value],
    with_labels: bool,
    is_inner: bool,
) -> dict[Node, Sequence[Value]]:
    """The nodes that the heads need, in order, each with the inputs that it reads."""
    names = {*(node.name for node in nodes if node.is_variable), *graph.declared_inputs}
    for name in () if is_inner else inputs:
        if name not in names and name not in graph.args and name not in graph.aux:
            raise InvalidInput(unknown_name("input", name, names))
    given = {*graph.args, *graph.aux, *inputs}
    supplied: set[Node] = set()
    for node in nodes:
        if all(value.node in supplied for value in node.inputs) and (
            node.name in given or not node.is_variable
        ):
            supplied.add(node)

    def read_by(node: Node) -> Sequence[Value]:
        # Our own loss heads don't read a label in forward. A plugin's may, so it gets one that is there.
        reads_labels = with_labels or (node.op == "Custom" and node in supplied)
        return node.inputs if reads_labels else node.forward_inputs()

    wanted = upstream(heads, read_by)
    require_known(wanted)
    if absent := [node.name for node in wanted if node.is_variable and node.name not in given]:
        raise InvalidInput(f"missing input(s): {listed(absent)}")
    return {node: read_by(node) for node in wanted}
