"""A chain of elementwise operators is one formula, which runs as one loop."""

from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

from opserve.base.errors import TooLarge
from opserve.expr.nodes import FLOAT, PrimExpr, Var, depth, parts, size, spliced
from opserve.graph.graph import Graph
from opserve.graph.inference import annotate
from opserve.graph.interface import required_inputs
from opserve.graph.nodes import Node, Value
from opserve.operators.formula import as_formula
from opserve.passes.custom import builtin_pass
from opserve.passes.pattern import replace_node

MAX_PARTS = 100
MAX_DEPTH = 20
MAX_INPUTS = 12


@cache
def _argument(index: int) -> Var:
    return Var(f"arg{index}", FLOAT)


@lru_cache(maxsize=4096)
def _spliced(formula: PrimExpr, *parts: tuple[str, PrimExpr]) -> PrimExpr:
    """Each layer of a model has the same chains, and has them again for each size."""
    return spliced(formula, dict(parts))


def _fits_a_loop(formula: PrimExpr) -> bool:
    return (
        size(formula) <= 10 * MAX_PARTS
        and depth(formula) <= 2 * MAX_DEPTH
        and len(parts(formula)) <= MAX_PARTS
    )


class Chain(NamedTuple):
    """A formula of arg0, arg1 and so on, which stand for `inputs`."""

    formula: PrimExpr
    inputs: list[Any]  # the values of a graph, or the symbols of a program
    length: int = 1

    @classmethod
    def link(cls, formula: PrimExpr, operands: dict[str, Any]) -> "Chain":
        """A formula of named operands, some of which are chains themselves."""
        chains = [operand for operand in operands.values() if isinstance(operand, Chain)]
        leaves = (x.inputs if isinstance(x, Chain) else [x] for x in operands.values())
        inputs = list(dict.fromkeys(value for values in leaves for value in values))

        def spelled(operand: Any) -> PrimExpr:
            if not isinstance(operand, Chain):
                return _argument(inputs.index(operand))
            if inputs[: len(operand.inputs)] == operand.inputs:  # its names stay, as along a plain chain
                return operand.formula
            return _spliced(operand.formula, *((f"arg{i}", spelled(x)) for i, x in enumerate(operand.inputs)))

        linked = _spliced(formula, *((name, spelled(operand)) for name, operand in operands.items()))
        return cls(linked, inputs, 1 + sum(chain.length for chain in chains))

    @classmethod
    def extend(
        cls, formula: PrimExpr, operands: dict[str, Any], inner: dict[str, "Chain"], is_text: bool = False
    ) -> "Chain":
        """The formula with the inner chains in it or, if that would be too large, without them.

        A loop computes equal parts once, but text spells each of them out.
        """
        with suppress(TooLarge):
            chain = cls.link(formula, {**operands, **inner})
            is_short = size(chain.formula) <= MAX_PARTS and depth(chain.formula) <= MAX_DEPTH
            if len(chain.inputs) <= MAX_INPUTS and (
                is_short or (not is_text and _fits_a_loop(chain.formula))
            ):
                return chain
        return cls.link(formula, {**operands})


@builtin_pass
def fuse_elementwise(graph: Graph) -> None:
    """Fuse chains of elementwise operators into `_formula` nodes, which MXNet itself can't load."""
    nodes = graph.nodes
    annotate(nodes, {**required_inputs(graph), **graph.parameters()})
    chains: dict[Value, Chain] = {}
    for node in nodes:
        formula = _formula(node)
        if formula is None or len(node.inputs) > MAX_INPUTS:
            continue
        roles = dict(node.roles())
        inner = {role: chains[v] for role, v in roles.items() if v in chains and _may_absorb(graph, node, v)}
        chain = Chain.extend(formula, roles, inner, is_text=True)
        if inner and chain.length == 1:
            graph.skipped.append((node.name, "the formula would grow too long, so a new one starts here"))
            inner = {}
        for role in inner:
            chains.pop(roles[role], None)
        chains[node.outputs[0]] = chain
    fused: dict[Value, Value] = {}
    for value, chain in chains.items():
        if chain.length > 1:
            inputs = [fused.get(source, source) for source in chain.inputs]
            fused[value] = graph.add("_formula", *inputs, formula=str(chain.formula))
            replace_node(graph, value.node, [fused[value]])


def _formula(node: Node) -> PrimExpr | None:
    if node.is_variable or node.missing_op is not None or len(node.outputs) > 1:
        return None
    dtypes = {value.dtype for value in (*node.inputs, *node.outputs)}
    if len(dtypes) > 1 or any(dtype is None or dtype.kind != "f" for dtype in dtypes):
        return None
    call = node.bind(is_train=True)  # so that the fused graph trains as this one does
    return None if call.labels or call.is_random or call.aux else as_formula(call)


def _may_absorb(graph: Graph, node: Node, value: Value) -> bool:
    if len(value.uses) == 1 and value not in graph.output_places():
        return True
    graph.skipped.append((node.name, f"{value.name} is used elsewhere too"))
    return False
