"""Two nodes that apply one function to the same values are one."""

from opserve.base.specs import is_fixed
from opserve.graph.graph import Graph
from opserve.graph.nodes import WAS_CONSTANT, Node, Value
from opserve.operators.shapes import product
from opserve.passes.custom import builtin_pass
from opserve.passes.fold_constants import is_pure
from opserve.passes.known import Known
from opserve.passes.pattern import replace_node

_SMALL = 64  # elements


@builtin_pass
def eliminate_common_subexpressions(graph: Graph) -> None:
    """Merge nodes that have the same operator, kwargs and inputs, or that compute the same sizes."""
    _merge_equal_contents(graph)
    firsts: dict[object, Node] = {}
    for node in graph.nodes:
        if node.is_variable:
            continue
        first = firsts.setdefault(
            (node.op, repr(sorted(node.kwargs.items())), tuple(_identity(graph, x) for x in node.inputs)),
            node,
        )
        if first is node:
            continue
        if not is_pure(node):
            graph.skipped.append(
                (node.name, f"it repeats {first.name}, but is random, has state or is a plugin")
            )
        elif node.traits.training_only and not node.traits.moves:
            graph.skipped.append((node.name, f"it repeats {first.name}, but adds a gradient of its own"))
        elif not node.inputs and not all(map(is_fixed, node.bind().infer([]).outputs)):
            graph.skipped.append(
                (node.name, f"it repeats {first.name}, but takes its shape from its consumer")
            )
        else:
            replace_node(graph, node, first.outputs)


def _identity(graph: Graph, value: Value) -> object:
    """Constants that nobody would train, such as axes and ONNX's Constants, count by their contents."""
    array = graph.constant(value)
    is_literal = array is not None and (array.dtype.kind != "f" or WAS_CONSTANT in value.node.attrs)
    return (
        (array.dtype, array.shape, array.tobytes())
        if array is not None and is_literal and array.size <= _SMALL
        else value
    )


def _merge_equal_contents(graph: Graph) -> None:
    """Exporters read one size off many tensors."""
    known, firsts = Known(graph), dict[object, Value]()
    for node in graph.nodes:
        value = node.outputs[0]
        if len(node.outputs) == 1 and known.is_constant(value) and known.expansion(node):
            shape = known.shape(value)
            contents = known.contents(value) if is_fixed(shape) and product(shape or ()) <= _SMALL else None
            if contents is not None and contents.dtype == object:
                first = firsts.setdefault((value.dtype, contents.shape, *contents.flat), value)
                if first is not value:
                    graph.replace(value, first)
