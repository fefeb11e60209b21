"""`Graph`: nodes, outputs and parameters, and the ways to edit them."""

import itertools
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from opserve.base.arrays import MXNET_DTYPES, Array, as_dtype, shown
from opserve.base.bare import as_host_array
from opserve.base.errors import InvalidGraph, InvalidInput, NotFound, excerpt, unknown_name
from opserve.base.facade import Facade
from opserve.expr.nodes import PrimExpr
from opserve.graph.inference import infer_node
from opserve.graph.nodes import DIMS, DTYPE, VARIABLE, Node, Value, upstream, with_inner
from opserve.operators.kwargs import GraphValued, to_text
from opserve.operators.registry import registry
from opserve.operators.solver import Solver

_numbers = itertools.count()


class Graph(Facade, GraphValued):
    """A graph in MXNet's terms. `args` and `aux` hold the parameters, by the names of their variables."""

    __all__ = (
        "add", "add_graph", "alloc_arg", "alloc_aux", "args", "aux", "constant", "copy", "find", "input",
        "missing_ops", "nodes", "output_names", "outputs", "replace", "report", "trace",
    )  # fmt: skip

    def __init__(self) -> None:
        self.outputs: list[Value] = []
        self.args: dict[str, Array] = {}
        self.aux: dict[str, Array] = {}
        self.report: dict[str, Any] | None = None  # of the pass that made it
        # What its file said of it as a whole, as JSON. "inputs" has each declared input, used or not.
        self.metadata: dict[str, Any] = {}
        self.has_numpy_shapes = False  # whether MXNet must read its files under NumPy's rules for shapes
        self._number = next(_numbers)
        self._names: set[str] = set()
        self._serials: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self.unplaced: set[Node] = set()  # added, but not yet put in anything's place
        self.replaced: dict[Value, Value] = {}  # former outputs, and what took their places
        self._indexed_outputs: list[Value] = []
        self._output_index: dict[Value, list[int]] = {}
        self.traced_constants: dict[bytes | None, Value] = {}  # by their digests, so that each is stored once
        self.skipped: list[tuple[str, str]] = []  # for a pass's report: nodes, and why they were left

    @property
    def nodes(self) -> list[Node]:
        """What the outputs depend on, variables included, in topological order."""
        return upstream(self.outputs)

    @property
    def output_names(self) -> list[str]:
        return [value.name for value in self.outputs]

    @property
    def missing_ops(self) -> list[str]:
        return sorted({node.missing_op for node in with_inner(self.nodes) if node.missing_op is not None})

    def input(self, name: str, shape: Sequence[Any] | None = None, dtype: DTypeLike | None = None) -> Value:
        """Add a variable that callers supply. A dimension that is None or a name may vary."""
        if name in self._names:
            raise InvalidGraph(f"the name {name!r} is taken")
        value = self.append_node(name, VARIABLE, {}, ()).outputs[0]
        if shape is not None:
            solver = Solver()
            value.shape = solver.give(solver.take(shape))
            sizes = tuple(dim if isinstance(dim, int) else 0 for dim in value.shape or ())
            value.node.attrs["__shape__"] = str(sizes)
            if not sizes or any(dim == 0 or isinstance(dim, PrimExpr) for dim in value.shape or ()):
                dims = [str(dim) if isinstance(dim, PrimExpr) else dim for dim in value.shape or ()]
                value.node.attrs[DIMS] = to_text(dims)
        if dtype is not None:
            value.dtype = as_dtype(dtype)
            if value.dtype in MXNET_DTYPES:
                value.node.attrs["__dtype__"] = str(MXNET_DTYPES.index(value.dtype))
            else:
                value.node.attrs[DTYPE] = shown(value.dtype)
        return value

    def alloc_arg(self, name: str, array: Any) -> Value:
        """Add a parameter, under `name` or, if that is taken, a name like it."""
        return self._alloc(self.args, name, as_host_array(array))

    def alloc_aux(self, name: str, array: Any) -> Value:
        """Add an auxiliary state, under `name` or, if that is taken, a name like it."""
        return self._alloc(self.aux, name, as_host_array(array))

    def _alloc(self, parameters: dict[str, Array], name: str, array: Array) -> Value:
        name = self.unique_name(name)
        parameters[name] = array
        return self.input(name, array.shape, array.dtype)

    def constant(self, value: Value) -> Array | None:
        """The array of a value that is a parameter, else None."""
        name = value.node.name
        return self.args.get(name, self.aux.get(name)) if value.node.is_variable else None

    def add(self, op: str, /, *inputs: Value, name: str | None = None, **kwargs: Any) -> Any:
        """Add a node, and return its value or a tuple of several.

        As in MXNet, inputs that are left out become new variables, called NAME_weight and the like.
        """
        if op not in registry.builtins and not registry.custom(op):
            raise NotFound(unknown_name("operator", op, [*registry.builtins, *registry.plugins]))
        name = name or self.unique_name(op.split("::")[-1].strip("_").lower(), numbered=True)
        if registry.is_taken_over(op):
            op, kwargs = "Custom", {"op_type": op, **kwargs}
        node = self.add_node(name, op, kwargs, inputs)
        return node.outputs[0] if len(node.outputs) == 1 else tuple(node.outputs)

    def add_node(self, name: str, op: str, kwargs: Mapping[str, Any], inputs: Sequence[Value]) -> Node:
        node = self.append_node(name, op, kwargs, inputs)
        with node.unhooked_on_error():
            absent = [self.input(self.unique_name(f"{name}_{role}")) for role in self.absent_inputs(node)]
            node.inputs = [*inputs, *absent]
            infer_node(node, ChainMap(self.args, self.aux))
        self.unplaced.add(node)
        return node

    def trace(self, function: Callable[..., Any], /, *values: Value, **kwargs: Any) -> Any:
        """Add the nodes that a NumPy function of the values comes to, and give its value or a tuple."""
        from opserve.graph.splicing import add_trace  # it is written in terms of this class

        return add_trace(self, function, values, kwargs)

    def add_graph(self, other: "Graph", inputs: Mapping[str, Value] | None = None) -> dict[str, Value]:
        """Add another graph with its parameters, and give its outputs by name.

        `inputs` has values for its inputs. Any others become inputs of this graph.
        """
        from opserve.graph.splicing import add_graph

        return add_graph(self, other, inputs or {})

    def replace(self, old: Value, new: Value) -> None:
        """Redirect every use of `old` to `new`, except those that `new` itself was built from."""
        if old is new:
            return
        own = set(upstream([new], lambda node: node.inputs if node in self.unplaced else ()))
        self.unplaced -= own
        for node in old.consumers:
            if node not in own:
                node.rewire(old, new)
        if places := self.output_places().pop(old, None):
            self.outputs = list(self.outputs)  # a pass may be looping over the old list
            for place in places:
                self.outputs[place] = self._indexed_outputs[place] = new
            self._output_index.setdefault(new, []).extend(places)
            self.replaced[old] = new

    def find(self, names: Sequence[str]) -> list[Value]:
        """The values with these output names."""
        heads = {value.name: value for value in reversed(self.outputs)}
        if all(name in heads for name in names):
            return [heads[name] for name in names]
        values = [(value.name, value) for node in self.nodes for value in node.outputs]
        known, counts = dict(values) | heads, Counter(name for name, _ in values)
        for name in names:
            if name not in known:
                raise InvalidInput(unknown_name("output", name, known))
            if counts[name] > 1 and name not in heads:
                raise InvalidInput(f"{counts[name]} nodes have an output named {excerpt(name)}")
        return [known[name] for name in names]

    def copy(self) -> "Graph":
        """A graph with nodes of its own. Arrays are shared."""
        twin = Graph()
        twins: dict[Value, Value] = {}
        for original in self.nodes:
            node = original.twin([twins[value] for value in original.inputs])
            twins.update(zip(original.outputs, node.outputs, strict=True))
            twin._names.add(node.name)
        twin.outputs = [twins[value] for value in self.outputs]
        twin.args, twin.aux, twin.metadata = dict(self.args), dict(self.aux), self.metadata
        twin.has_numpy_shapes = self.has_numpy_shapes
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Its nodes are a flat table, since chains may be very long."""
        places, rows = dict[Value, int](), []
        for node in self.nodes:
            rows.append((node.state(), [*map(places.__getitem__, node.inputs)]))
            for value in node.outputs:
                places[value] = len(places)
        kept = {name: getattr(self, name) for name in ("args", "aux", "metadata", "has_numpy_shapes")}
        return kept | {
            "nodes": rows,
            "outputs": [*map(places.__getitem__, self.outputs)],
            "names": sorted(self._names),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Graph.__init__(self)
        values: list[Value] = []
        for node, inputs in state.pop("nodes"):
            values += Node.restored(node, [*map(values.__getitem__, inputs)]).outputs
        self.outputs, self._names = [*map(values.__getitem__, state.pop("outputs"))], set(state.pop("names"))
        vars(self).update(state)

    def output_places(self) -> dict[Value, list[int]]:
        """Where each output is in `outputs`. Anyone may edit that list, but comparing beats searching it."""
        if self._indexed_outputs != self.outputs:
            self._indexed_outputs, self._output_index = list(self.outputs), {}
            for place, value in enumerate(self.outputs):
                self._output_index.setdefault(value, []).append(place)
        return self._output_index

    def is_used(self, value: Value) -> bool:
        return bool(value.uses) or value in self.output_places()

    def all_readers(self, value: Value) -> list[Node]:
        """None at all for an output, which must be kept regardless."""
        return [] if value in self.output_places() else value.consumers

    @property
    def declared_inputs(self) -> list[str]:
        return [name for name, _ in self.metadata.get("inputs", ())]

    def parameters(self) -> Mapping[str, Array]:
        return self.aux | self.args

    def append_node(self, name: str, op: str, kwargs: Mapping[str, Any], inputs: Sequence[Value]) -> Node:
        self._names.add(name)
        return Node(name, op, kwargs, inputs)

    def absent_inputs(self, node: Node) -> list[str]:
        """The operator's names for the inputs that a node still needs."""
        if node.is_variable or node.missing_op is not None:
            return []
        call = node.bind()
        if len(node.inputs) > len(call.inputs):
            takes = f"{node.op} takes {len(call.inputs)} input(s) ({', '.join(call.inputs[:20])})"
            raise InvalidGraph(f"{node.place}: {takes}, got {len(node.inputs)}")
        absent = call.inputs[len(node.inputs) :]
        return [] if set(absent) <= call.optional - call.labels else absent

    def is_taken(self, name: str) -> bool:
        return name in self._names or name in self.args or name in self.aux

    def reserve(self, name: str) -> None:
        self._names.add(name)

    def unique_name(self, stem: str, numbered: bool = False) -> str:
        name = None if numbered else stem
        while name is None or self.is_taken(name):
            name = f"{stem}{next(self._serials[stem])}"
        return name

    def __repr__(self) -> str:
        # The text of a node's kwargs is a key in caches, which outlive graphs. An address would come again.
        return f"<Graph {self._number} of {len(self.nodes)} nodes: {', '.join(self.output_names)}>"
