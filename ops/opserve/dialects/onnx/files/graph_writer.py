"""A graph's nodes as ONNX's. Those that are ONNX's stay, and the others are written by their rules."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import onnx

from opserve.base.errors import InvalidGraph, OpserveError, ShapeMismatch, excerpt
from opserve.base.specs import Spec
from opserve.dialects.onnx.files import rules  # noqa: F401
from opserve.dialects.onnx.files.declarations import (
    Aliases,
    as_declared,
    container_type,
    infer_for_file,
    output_types,
    rank_only,
)
from opserve.dialects.onnx.files.lowering import LOWEST_OPSET, Target, is_complex, lowered, target
from opserve.dialects.onnx.files.messages import (
    attribute_message,
    attributes_of,
    draft_of,
    is_declared,
    packed_message,
    tensor_message,
    value_info,
)
from opserve.dialects.onnx.files.originals import (
    is_original,
    is_plugin,
    operators_in,
    original_of,
    rewired,
    tensor_of,
)
from opserve.dialects.onnx.files.reading import FOREIGN_INPUT, PLUGIN_DOMAIN
from opserve.dialects.onnx.files.scopes import all_nodes, reads
from opserve.dialects.onnx.files.tensors import from_text
from opserve.dialects.onnx.files.versions import Draft, NoLaterForm, is_same_between, raised, schema_of
from opserve.dialects.onnx.operators.operator import NEWEST_OPSET, OnnxOperator
from opserve.dialects.onnx.operators.packing import PACKED_CONSTANT
from opserve.graph.graph import Graph
from opserve.graph.inference import Inference, declared_spec
from opserve.graph.interface import listed
from opserve.graph.nodes import ONNX_INPUT, WAS_CONSTANT, Node, Value, name_key, upstream
from opserve.operators.call import Call
from opserve.program.form import Step, Symbol
from opserve.tracing.trace import Trace

_UNKNOWN = Spec(None, None)
_ZIP_MAP = "ai.onnx.ml::ZipMap"


class File:
    """What a model's graph and its subgraphs share."""

    def __init__(self, imports: Mapping[str, int], versions: Mapping[str, int], is_small: bool) -> None:
        self.imports, self.versions = imports, dict(versions)  # of each domain: as read, and as written
        self.opset = versions[""]
        self.is_small = is_small  # if not, Constant nodes become initializers, which can be external data
        self.initializers: dict[str, Any] = {}  # arrays, or tensors of a type that we lack
        self.constants: dict[bytes | None, str] = {}
        self.aliases = Aliases()
        self.refusals: dict[str, str] = {}
        self._taken: dict[str, set[str]] = {"value": set(), "node": set()}
        self._serials: Counter[str] = Counter()

    def unique(self, stem: str, kind: str = "value") -> str:
        name = stem
        while not name or name in self._taken[kind]:
            self._serials[stem] += 1
            name = f"{stem}_{self._serials[stem]}"
        self._taken[kind].add(name)
        return name


class GraphWriter:
    """Writes one graph. `outer` has the names of the variables that it captures."""

    def __init__(
        self,
        file: File,
        graph: Graph,
        given: Mapping[str, Any],
        outer: Mapping[str, str],
        parent: "GraphWriter | None" = None,
    ) -> None:
        self.file, self.graph, self.given, self.outer, self.parent = file, graph, given, outer, parent
        self.nodes = upstream(graph.outputs, Node.forward_inputs)
        self.names: dict[Value, str] = {}
        self.symbols: ChainMap[Symbol, str] = parent.symbols.new_child() if parent else ChainMap()
        self.sizes: ChainMap[Any, tuple[Symbol, int]] = parent.sizes.new_child() if parent else ChainMap()
        self.written: list[Any] = []
        self.types: list[Any] = []  # of the values that no tool can infer
        self.originals: dict[str, str] = {}  # of the copies that rules made, which only outputs need
        self.earlier: dict[Any, list[str]] = {}  # the outputs of each call of a rule's, on inputs by name
        self.declared = {
            side: {name: from_text(onnx.ValueInfoProto, text) for name, text in graph.metadata.get(side, ())}
            for side in ("inputs", "outputs")
        }

    @cached_property
    def inferred(self) -> Inference:
        parameters = dict(self.graph.parameters())
        given = {**parameters, **{name: _spec(x) for name, x in self.given.items()}}
        if self.parent:
            given |= {
                x: rank_only(info) for x, info in self.declared["inputs"].items() if given[x] == _UNKNOWN
            }
        known = {
            name: x.contents
            for name, x in self.given.items()
            if isinstance(x, Symbol) and x.contents is not None
        }
        return infer_for_file(self.nodes, given, parameters | known, self.declared["outputs"])

    @cached_property
    def known(self) -> Mapping[Value, Spec]:
        with suppress(ShapeMismatch):  # ONNX's own nodes are written back even if they don't fit
            return self.inferred.specs
        return {}

    def write(self) -> Any:
        graph, result = self.graph, onnx.GraphProto(name=self.file.unique("body", "node"))
        inputs = {
            name: self.file.unique(name)
            for name in {**self.declared["inputs"], **self.given}
            if name not in self.outer
        }
        self._name_values({**self.outer, **inputs})
        drafts = {node: self._node_draft(node) for node in self.nodes}
        needs_rules = any(
            x.call and not is_plugin(x.call) and not drafts[x] and x.op != PACKED_CONSTANT for x in self.nodes
        )
        for node in self.nodes:
            self._write_node(node, drafts[node], needs_rules)
        specs = self.inferred.specs if needs_rules else {} if self.parent else self.known
        result.input.extend(self._input_infos(inputs, specs))
        unknown = [x.name for x in result.input if not is_declared(x)]
        if unknown and needs_rules and self.parent is None:
            raise InvalidGraph(f"the graph doesn't say the shape of {listed(unknown)}; give `shapes`")
        seen: set[str] = set()
        for value in graph.outputs:
            name = self.names[value]
            if name in seen or self._is_passed_on(value):  # ONNX asks for a node of its own
                name = self._add("Identity", [name], [self.file.unique(name)]).output[0]
            seen.add(name)
            declared = self.declared["outputs"].get(value.name) or container_type(value)
            result.output.append(
                value_info(name, self.file.aliases.as_named(specs.get(value, _UNKNOWN)), declared)
            )
        for message in all_nodes(self.written):
            message.input[:] = [self.originals.get(name, name) for name in message.input]
        result.node.extend(_without_unused(self.written, seen))
        result.value_info.extend(self.types)
        if self.parent is None:
            read = seen.union(*map(reads, result.node), (x.name for x in result.input))
            self.file.initializers = {name: x for name, x in self.file.initializers.items() if name in read}
        return result

    def _input_infos(self, inputs: Mapping[str, str], specs: Mapping[Value, Spec]) -> list[Any]:
        variables = {node.name: specs.get(node.outputs[0]) for node in self.nodes if node.is_variable}
        infos = []
        for name, written in inputs.items():
            spec = self.file.aliases.as_named(variables.get(name) or _spec(self.given.get(name, _UNKNOWN)))
            infos.append(value_info(written, spec, self.declared["inputs"].get(name)))
        for node in self.nodes if self.parent is None else ():
            if ONNX_INPUT in node.attrs and (value := node.outputs[0]).name not in inputs:
                array = self.graph.constant(value)
                declared = from_text(onnx.ValueInfoProto, node.attrs[ONNX_INPUT])
                spec = _UNKNOWN if array is None else as_declared(node, array)
                infos.append(value_info(self.names[value], spec, declared))
        return infos

    def _is_passed_on(self, value: Value) -> bool:
        """Whether a subgraph gives a tensor that it gets. Identity took no other type at first."""
        info = self.declared["inputs"].get(value.name)
        is_tensor = info is None or info.type.WhichOneof("value") in (None, "tensor_type")
        return self.parent is not None and value.node.is_variable and is_tensor

    def _name_values(self, variables: Mapping[str, str]) -> None:
        """Outputs first, so that they keep their names whatever else has the same."""
        for value in (*self.graph.outputs, *(value for node in self.nodes for value in node.outputs)):
            if value not in self.names:
                is_input = value.node.is_variable or value.node.op.startswith(FOREIGN_INPUT)
                is_given = is_input and value.name in variables
                self.names[value] = variables[value.name] if is_given else self.file.unique(value.name)

    def _node_draft(self, node: Node) -> Draft | None:
        def known(place: int) -> Any:
            value = node.inputs[place]
            array = None if ONNX_INPUT in value.node.attrs else self.graph.constant(value)
            return self.known.get(value, _UNKNOWN) if array is None else array

        inputs = [self.names.get(x, "") for x in node.inputs]
        return self._draft(node.call, node.stated, inputs, known) if node.call else None

    def _draft(
        self, call: Call, stated: Sequence[str], inputs: Sequence[str], known: Callable[[int], Any]
    ) -> Draft | None:
        """An ONNX node as the file's operator set spells it. None for any other, which needs a rule."""
        if not isinstance(call.own, OnnxOperator):
            return None
        draft = draft_of(call, stated, inputs)
        draft.known = known
        if draft.domain:
            old, new = call.kwargs["opset"], self.file.versions.setdefault(draft.domain, call.kwargs["opset"])
            return draft if is_same_between(draft.op_type, old, new, draft.domain) else None
        if self.file.opset < LOWEST_OPSET:  # which is chosen only where every node stands as it is
            return draft
        try:
            return raised(draft, call.kwargs["opset"], self.file.opset)
        except NoLaterForm:
            return None

    def _was_left_out(self, value: Value) -> bool:
        """Whether it is an optional output to which the file gave no name."""
        is_unnamed = bool(value.node.attrs) and name_key(value.index) not in value.node.attrs
        return is_unnamed and not self.graph.is_used(value)

    def _write_node(self, node: Node, draft: Draft | None, needs_rules: bool) -> None:
        inputs, outputs = [self.names.get(x, "") for x in node.inputs], [self.names[x] for x in node.outputs]
        try:
            if node.is_variable:
                self._write_parameter(node, outputs[0], self.graph.constant(node.outputs[0]))
            elif node.call is None or is_original(node):
                self._write_original(node, inputs, outputs)
            elif node.op == PACKED_CONSTANT:
                self._write_parameter(
                    node, outputs[0], packed_message(node.call, self.graph.constant(node.inputs[0]))
                )
            elif draft:
                if len(outputs) > 1:
                    outputs = ["" if self._was_left_out(x) else self.names[x] for x in node.outputs]
                symbols = [*map(self.inferred.symbol, node.inputs)] if node.subgraphs and self.known else []
                self._write_subgraphs(draft, node.call, inputs, symbols)
                self._write_draft(node.name, draft, outputs)
                self.types += [x for x in output_types(node, outputs) if x.name and draft.domain]
                if node.op == _ZIP_MAP and all(x.op != "onnx::Identity" for x in node.outputs[0].consumers):
                    self.originals[outputs[0]] = inputs[0]  # to other nodes, it is the matrix
            elif is_plugin(node.call):
                self._write_plugin(node.name, node.call, node.stated, inputs, outputs)
            else:
                self._lower(node, self._step(node), outputs)
        except OpserveError as error:
            self.file.refusals[f"{node.place}, {node.shown_op}"] = str(error)
        for value, name in zip(node.outputs, outputs, strict=True) if needs_rules else ():
            self._note(self.inferred.symbol(value), name)

    def _step(self, node: Node) -> Step:
        call, read, symbol = node.bind(), node.forward_inputs(), self.inferred.symbol
        inputs = [symbol(x) if x in read and role not in call.labels else None for role, x in node.roles()]
        if unknown := [x.name for x in read if symbol(x).shape is None]:
            remedy = "declare the types of its subgraph's inputs" if self.parent else "give `shapes`"
            raise InvalidGraph(f"the shape of {listed(unknown)} isn't known; {remedy}")
        if any(is_complex(symbol(x)) for x in (*read, *node.outputs)):
            raise InvalidGraph("complex numbers can be written only inside one traced operator")
        for value in read:
            self._note(symbol(value), self.names[value])
        step = Step(call, [*inputs, *[None] * (len(call.inputs) - len(inputs))], [*map(symbol, node.outputs)])
        if step.is_pure and call.traits.moves and all(x.is_known for x in step.reads):
            for output in step.outputs:  # so that a rule may read parameters that are only rearranged
                output.source, output.is_known = step, True
        return step

    def _note(self, symbol: Symbol, name: str) -> None:
        self.symbols.setdefault(symbol, name)
        for axis, size in enumerate(symbol.shape or ()):
            if not isinstance(size, int) and name:
                self.sizes.setdefault(size, (symbol, axis))

    def _lower(self, node: Node, step: Step, outputs: list[str]) -> None:
        """Write a call whose inputs are written, with these names for its outputs."""
        call = step.call
        if is_plugin(call) or isinstance(call.own, OnnxOperator):
            inputs = ["" if x is None else self._name_of(x) for x in step.inputs]
            if is_plugin(call):
                self._write_plugin(node.name, call, (), inputs, outputs)
                return
            if draft := self._draft(call, (), inputs, lambda place: _spec(step.reads[place])):
                self._write_subgraphs(draft, call, inputs, step.reads)
                self._write_draft(node.name, draft, outputs)
                return
        token = target.set(Target(self.file.opset, self.sizes))
        try:
            expansion = lowered(step)
        finally:
            target.reset(token)
        for given, seen in zip(step.inputs, expansion.inputs, strict=True):
            if given and seen and seen is not given and seen.digest is None:
                self.symbols[seen] = self._name_of(given)
        wanted: dict[Symbol, str] = {}
        for symbol, name in zip(expansion.outputs or (), outputs, strict=False):
            wanted.setdefault(symbol, name)
        for inner in expansion.steps:
            key = (inner.call, *(x and (self._name_of(x), x.dtype) for x in inner.inputs))
            names = self.earlier.get(key) if inner.is_pure else None
            if names is None:
                names = [wanted.get(x) or self.file.unique(f"{node.name}/value") for x in inner.results]
                self._lower(node, inner, names)
                self.earlier[key] = names
            for symbol, name in zip(inner.results, names, strict=True):
                self._note(symbol, name)
        for symbol, name in zip(expansion.outputs or (), outputs, strict=False):
            if self._name_of(symbol) != name:
                self._add("Identity", [self._name_of(symbol)], [name], node.name)
                self.originals[name] = self.originals.get(self._name_of(symbol), self._name_of(symbol))

    def _name_of(self, symbol: Symbol) -> str:
        if symbol.digest is None or symbol in self.symbols:
            return self.symbols[symbol]
        if symbol.digest not in self.file.constants:
            self.file.constants[symbol.digest] = name = self.file.unique("constant")
            self.file.initializers[name] = symbol.contents
        return self.file.constants[symbol.digest]

    def _add(
        self, op_type: str, inputs: Iterable[str], outputs: Iterable[str], name: str = "", domain: str = ""
    ) -> Any:
        name = self.file.unique(name or op_type, "node")
        self.written.append(
            onnx.helper.make_node(op_type, list(inputs), list(outputs), name, domain=domain or None)
        )
        return self.written[-1]

    def _write_parameter(self, node: Node, name: str, content: Any) -> None:
        if content is not None and WAS_CONSTANT in node.attrs and self.file.is_small:
            constant = self._add("Constant", [], [name], node.attrs[WAS_CONSTANT])
            constant.attribute.append(attribute_message("value", tensor_message(name, content)))
        elif content is not None:
            self.file.initializers[name] = content

    def _write_original(self, node: Node, inputs: list[str], outputs: list[str]) -> None:
        original = original_of(node)
        for domain, op_type, version in operators_in(node, self.file.imports):
            if not is_same_between(op_type, version, wanted := self.file.versions[domain], domain):
                raise InvalidGraph(
                    f"its {excerpt(op_type)} is of operator set {version}, and the file needs {wanted}"
                )
        tensor = None if self.parent else tensor_of(original, [*map(self.graph.constant, node.inputs)])
        if tensor is not None:
            self._write_parameter(node, outputs[0], tensor)
        elif original.op_type:  # else it stands for an input of a type that we lack
            self.written.append(written := rewired(original, inputs, outputs, self.file.unique))
            if written.name:
                written.name = self.file.unique(written.name, "node")
            self.types += output_types(node, outputs)

    def _write_plugin(
        self, name: str, call: Call, stated: Sequence[str], inputs: list[str], outputs: list[str]
    ) -> None:
        domain, _, op_type = call.operator.name.rpartition("::")
        domain = {"": PLUGIN_DOMAIN, "ai.onnx": "", "onnx": ""}.get(domain, domain)
        written = self._add(op_type, inputs, outputs, name, domain)
        written.attribute.extend(attribute_message(*pair) for pair in attributes_of(call, stated).items())

    def _write_subgraphs(
        self, draft: Draft, call: Call, inputs: list[str], symbols: Sequence[Symbol]
    ) -> None:
        captures = call.kwargs["captures"]
        outer = dict(zip(captures, inputs[len(inputs) - len(captures) :], strict=True))
        for key, value in draft.attributes.items():
            if isinstance(value, Graph):
                given = {
                    x.name: declared_spec(x) for x in value.nodes if x.is_variable and x.name not in captures
                }
                given = {key: given.get(key, _UNKNOWN) for key in value.declared_inputs}
                given |= dict(zip(captures[::-1], symbols[::-1], strict=False))
                draft.attributes[key] = GraphWriter(self.file, value, given, outer, self).write()

    def _write_draft(self, name: str, draft: Draft, outputs: list[str]) -> None:
        inputs = []
        for source in draft.inputs:
            if isinstance(source, Draft):
                inputs.append(self.file.unique(f"{name}/value"))
                self._write_draft(f"{name}/{source.op_type}", source, inputs[-1:])
            else:
                inputs.append(source if isinstance(source, str) else self._name_of(Trace().constant(source)))
        # Some runtimes have an operator in earlier sets than the standard does.
        schemas = (
            schema_of(draft.op_type, x, draft.domain)
            for x in (self.file.versions[draft.domain], NEWEST_OPSET)
        )
        schema = next(filter(None, schemas), None)
        kinds = {key: x.type for key, x in schema.attributes.items()} if schema else {}
        self._add(draft.op_type, inputs, outputs, name, draft.domain).attribute.extend(
            attribute_message(key, value, kinds.get(key)) for key, value in draft.attributes.items()
        )


def _spec(thing: Any) -> Spec:
    return Spec(thing.shape, thing.dtype)


def _without_unused(nodes: list[Any], outputs: set[str]) -> list[Any]:
    read, kept = set(outputs), []
    for node in reversed(nodes):
        if not read.isdisjoint(node.output):
            kept.append(node)
            read.update(reads(node))
    return kept[::-1]
