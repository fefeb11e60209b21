"""From a graph and one request to programs, with composites expanded.

Most requests are one program. Where a size depends on values, the request stops there, and a next stage is
made once they are known.
"""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput, unknown_name
from opserve.base.specs import Spec
from opserve.graph.diagnosis import infer_for_inputs, require_known
from opserve.graph.graph import Graph
from opserve.graph.inference import Inference, infer
from opserve.graph.interface import listed
from opserve.graph.nodes import Node, Value, upstream
from opserve.graph.program import Program, needed
from opserve.graph.steps import Forward
from opserve.operators.call import Call
from opserve.operators.solver import has_holes
from opserve.tracing.expansion import Expanding, Expansion
from opserve.tracing.trace import Symbol

_STREAMS_PER_CALL = 1 << 32  # more than a graph has nodes


class Stage:
    """The part of a request that can be planned with what is known so far."""

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        is_train: bool = False,
        wrt: Sequence[str] | None = None,
    ) -> None:
        """`inputs` are tensors or specs, and may override parameters. `wrt` is given if backward follows."""
        everything = graph.nodes
        self.heads = graph.outputs if outputs is None else graph.find(outputs)
        self._reads = _needed_reads(graph, everything, inputs, self.heads, with_labels=wrt is not None)
        # By position in the whole graph, so that a node draws the same numbers whatever is asked for.
        self._streams = {node: position for position, node in enumerate(everything, 1)}
        self.is_train = is_train
        unknown = {*inputs, *(wrt or ())}  # contents that a trace used as numbers would get no gradient
        self._fixed = {name: array for name, array in graph.parameters().items() if name not in unknown}
        variables = {node.name: node.outputs[0] for node in self._reads if node.is_variable}
        self._whole = Program(variables, {}, [])  # all stages so far
        self._values = {value: value for value in variables.values()}  # the graph's, as the program has them
        self._symbols: dict[Value, Symbol] = {}
        self._varying = {value for name, value in variables.items() if name in inputs}
        self.constraints: list[str] = []  # on any names among the sizes
        self.carried: dict[str, Value] = {}  # results of earlier stages
        self._add(
            list(self._reads), infer_for_inputs(graph, list(self._reads), inputs, self._fixed, is_train)
        )

    @property
    def is_last(self) -> bool:
        return not self._left

    @property
    def node_count(self) -> int:
        return len(self._reads)

    @property
    def step_count(self) -> int:
        return len(self._whole.steps)

    @property
    def arrays(self) -> list[Array]:
        """Those that tracing has made."""
        symbols = (*self._whole.constants.values(), *self._symbols.values())
        parameters = set(map(id, self._fixed.values()))
        return [x.contents for x in symbols if x.contents is not None and id(x.contents) not in parameters]

    @property
    def work(self) -> Counter[str]:
        """The operators that a run computes with. Constants, views and users' code aren't counted."""
        steps = (x for x in self.whole().steps if x.outputs[0] in self._varying and x.node.op != "Custom")
        moves = ("reshape", "view")
        return Counter(x.op for x in steps if x.call.traits.moves not in moves and x.op != "np::broadcast_to")

    @property
    def output_specs(self) -> list[Spec]:
        return [self._whole.specs[self._values[value]] for value in self.heads]

    @property
    def ends(self) -> Program:
        """The outputs and states of the whole, without its steps."""
        return Program({}, {}, [self._values[value] for value in self.heads], states=self._whole.states)

    def whole(self) -> Program:
        """For the last stage, the steps of all, with the sizes that were learned."""
        outputs = [self._values[value] for value in self.heads]
        return self._program(self._whole.variables, outputs, dict(self._whole.states), self._whole.steps)

    def program(self) -> Program:
        """This stage's own steps. Unless it is the last, its outputs are those of `handed_on`."""
        variables, given = self._whole.variables | self.carried, set(self.carried.values())
        steps = [step for step in self._whole.steps if given.isdisjoint(step.outputs)]
        if self.is_last:
            return self._program(
                variables, [self._values[x] for x in self.heads], dict(self._whole.states), steps
            )
        return self._program(variables, list(self.handed_on.values()), {}, steps)

    def with_whole(self, whole: Program) -> "Stage":
        """This stage, with another program in place of all the stages' so far."""
        stage = copy.copy(self)
        vars(stage).update(_whole=whole)
        return stage

    def wanted(self, results: Sequence[Array]) -> dict[int, Array]:
        """By position, the results of which the next stage needs the contents, and not only the specs."""
        return {at: results[at] for at, x in enumerate(self.handed_on.values()) if x in self._wanted}

    def after(self, results: Sequence[Any]) -> "Stage":
        """`results` are tensors or, unless they are `wanted`, specs."""
        stage, whole = copy.copy(self), self._whole
        stage.continue_from(
            replace(
                whole,
                specs=dict(whole.specs),
                steps=list(whole.steps),
                states=dict(whole.states),
                constants=dict(whole.constants),
            ),
            dict(zip(self.handed_on.values(), results, strict=True)),
        )
        return stage

    def continue_from(self, whole: Program, results: Mapping[Value, Array]) -> None:
        self._whole, self.carried = whole, self.carried | self.handed_on
        self._values, self._varying, self._symbols = (
            dict(self._values),
            set(self._varying),
            dict(self._symbols),
        )
        whole.specs.update((value, Spec(x.shape, x.dtype)) for value, x in results.items())
        earlier = {}
        for value in (x for node in self._left for x in self._reads[node] if x in self._values):
            symbol, own = self._symbols.get(value), self._values[value]
            if own in self._wanted:
                symbol = Symbol(*whole.specs[own], None, results[own].copy(), is_known=True)
            elif symbol is None or not symbol.is_static:
                contents = self._fixed.get(value.name) if value.node.is_variable else None
                symbol = Symbol(*whole.specs[own], None, contents, contents is not None)
            earlier[value] = symbol
        self._add(
            self._left, infer(self._left, {}, earlier=earlier, is_train=self.is_train, traces="on numbers")
        )

    def _program(
        self,
        variables: dict[str, Value],
        outputs: list[Value],
        states: dict[str, Value],
        steps: Sequence[Any],
    ) -> Program:
        """With steps of its own, since planning changes them."""
        specs = dict(self._whole.specs)
        steps_needed, read = needed(steps, [*outputs, *states.values()])
        steps = [x.twin(x.call, [specs[y] for y in x.results]) for x in cast(list[Forward], steps_needed)]
        constants = {value: symbol for value, symbol in self._whole.constants.items() if value in read}
        variables = {name: value for name, value in variables.items() if value in read}
        return Program(variables, specs, outputs, steps, states, constants)

    def _add(self, nodes: Sequence[Node], inferred: Inference) -> None:
        """Make steps of the nodes that are ready, and note what the others wait for."""
        self._left: list[Node] = []
        self._wanted: set[Value] = set()
        self._symbols |= inferred.symbols
        self.constraints = self.constraints + inferred.constraints
        for node in nodes:
            if node.is_variable:
                self._whole.specs[node.outputs[0]] = inferred.specs[node.outputs[0]]
            elif not self._add_node(node, inferred):
                self._left.append(node)
        later = (
            [*(value for node in self._left for value in self._reads[node]), *self.heads]
            if self._left
            else []
        )
        ends = [
            *(self._values[value] for value in later if value in self._values),
            *self._whole.states.values(),
        ]
        known = {*self._whole.variables.values(), *self.carried.values()}
        new = (x for x in dict.fromkeys(ends) if x in self._wanted or (x in self._varying and x not in known))
        self.handed_on = {f"\0{id(value)}": value for value in new}  # under names that no input has

    def _add_node(self, node: Node, inferred: Inference) -> bool:
        call, read, whole = node.bind(self.is_train), self._reads[node], self._whole
        if not all(value in self._values and whole.is_static(self._values[value]) for value in read):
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
            and expansion.is_static
            and isinstance(call.own, Expanding)
            and call.own.inlines(call.env)
            # A user's code may do with a name what it wouldn't with a number, so it is traced for each size.
            and (call.trusted or all(x is None or x.is_static for x in expansion.inputs))
        ):
            outputs = self._inline(node, expansion, inputs)
        else:
            outputs = node.outputs
            whole.specs.update((value, inferred.specs[value]) for value in outputs)
            self._add_step(
                node, call, inputs, outputs, self._streams[node], node.inputs[len(call.arguments) :]
            )
        self._values.update(zip(node.outputs, outputs, strict=True))
        return True

    def _inline(self, node: Node, expansion: Expansion, inputs: Sequence[Value | None]) -> list[Value]:
        values: dict[Any, Any] = dict(zip(expansion.inputs, inputs, strict=True)) | {None: None}

        def new_value(symbol: Symbol) -> Value:
            values[symbol] = value = Value(node, 0)
            sizes = None if symbol.shape is None else tuple(None if has_holes(x) else x for x in symbol.shape)
            self._whole.specs[value] = Spec(sizes, symbol.dtype)
            if symbol.source is None:
                self._whole.constants[value] = symbol
            return value

        def value_of(symbol: Any) -> Any:
            return values[symbol] if symbol in values else new_value(symbol)

        for number, equation in enumerate(expansion.equations):
            reads, outputs = [*map(value_of, equation.inputs)], [*map(new_value, equation.outputs)]
            stream = self._streams[node] + number * _STREAMS_PER_CALL
            self._add_step(node, equation.call, reads, outputs, stream, [None] * len(equation.call.aux))
        return [*map(value_of, expansion.outputs or ())]

    def _add_step(
        self,
        node: Node,
        call: Call,
        inputs: list[Value | None],
        outputs: list[Value],
        stream: int,
        states: Sequence[Value | None],
    ) -> None:
        whole, specs = self._whole, [self._whole.specs[value] for value in outputs]
        step = Forward(
            node, call, inputs, list(outputs), stream, specs, not all(map(whole.is_static, outputs))
        )
        for slot, state in enumerate(
            states if call.is_train or not call.trusted else (), len(call.arguments)
        ):
            step.outputs.append(whole.new_value(inputs[slot] or outputs[0]))
            if state is not None and state.node.is_variable:  # nodes that share a state change it in turn
                inputs[slot] = whole.states.get(state.name, state)
                whole.states[state.name] = step.outputs[-1]
                step.take(inputs)
        is_constant = call.trusted and not (call.is_random or step.changes_state or step.is_sized_by_data)
        if not (is_constant and self._varying.isdisjoint(step.reads)):
            self._varying.update(step.outputs)
        whole.steps.append(step)


def _needed_reads(
    graph: Graph, nodes: list[Node], inputs: Mapping[str, Any], heads: Sequence[Value], with_labels: bool
) -> dict[Node, Sequence[Value]]:
    """The nodes that the heads need, in order, each with the inputs that it reads."""
    names = {*(node.name for node in nodes if node.is_variable), *graph.declared_inputs}
    for name in inputs:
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
