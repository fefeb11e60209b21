"""Why a graph can't run, in its caller's terms."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from opserve.base.arrays import FLOAT32, shown
from opserve.base.errors import InvalidInput, MissingOp, OpserveError, ShapeMismatch, excerpt
from opserve.base.specs import Spec, fits
from opserve.expr.nodes import current_sizes
from opserve.graph.graph import Graph
from opserve.graph.inference import Inference, declared_spec, infer
from opserve.graph.interface import input_dtypes, listed
from opserve.graph.nodes import DTYPE, Node, with_inner
from opserve.operators.shapes import show

_MOST_INPUTS_TRIED = 8


def require_known(nodes: Sequence[Node]) -> None:
    users: dict[str, list[str]] = defaultdict(list)
    for node in with_inner(nodes):
        if node.missing_op is not None:
            users[node.missing_op].append(node.name)
    if users:
        missing = (f"{excerpt(op)} (node {listed(names, 3)})" for op, names in sorted(users.items())[:100])
        raise MissingOp(f"the outputs need operators that aren't registered: {', '.join(missing)}")


def infer_for_inputs(
    graph: Graph, nodes: Sequence[Node], inputs: Mapping[str, Any], fixed: Mapping[str, Any], is_train: bool
) -> Inference:
    """A mismatch shows at a weight, but the weights were checked as they loaded. So the inputs are named."""
    parameters = graph.parameters()
    for node in nodes:
        if DTYPE in node.attrs and node.name in inputs:
            _require_as_declared(node, inputs[node.name])
    try:
        return infer(nodes, {**parameters, **inputs}, fixed=fixed, is_train=is_train, traces="on numbers")
    except InvalidInput as error:
        if current_sizes.get():  # it is tried again, on numbers
            raise
        for problem, mended in _usual_mistakes(graph, inputs):
            if _fits(nodes, {**parameters, **inputs, **mended}, fixed):
                place = str(error).partition(": ")[0]
                raise type(error)(f"{problem} (it fails at {place})") from None
        given = [f"{excerpt(name)} {shown(x.dtype)} {show(x.shape)}" for name, x in inputs.items()]
        taken = ", ".join(given[:_MOST_INPUTS_TRIED]) or "these inputs"
        raise error.at(f"the model can't take {taken}") from error.__cause__


def _require_as_declared(variable: Node, tensor: Any) -> None:
    """Passes rely on these, as an ONNX model's exporter did."""
    shape, dtype = declared_spec(variable)
    what = f"input {excerpt(variable.name)}"
    if tensor.dtype != dtype:
        raise InvalidInput(f"{what} is {shown(tensor.dtype)}, but the model takes {shown(dtype)}")
    if shape is not None and not fits(tensor.shape, tuple(x if isinstance(x, int) else None for x in shape)):
        raise ShapeMismatch(f"{what} has shape {show(tensor.shape)}, but the model takes {show(shape)}")


def _fits(nodes: Sequence[Node], given: Mapping[str, Any], fixed: Mapping[str, Any]) -> bool:
    with suppress(OpserveError):
        infer(nodes, given, fixed=fixed, traces="on numbers")
        return True
    return False


def _usual_mistakes(graph: Graph, inputs: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Spec]]]:
    """Each with the inputs as they would be without it."""
    dtypes = {name: FLOAT32 if dtype is None else dtype for name, dtype in input_dtypes(graph).items()}
    cast = {
        name: Spec(x.shape, dtypes[name])
        for name, x in inputs.items()
        if dtypes.get(name, x.dtype) != x.dtype
    }
    wrong_types = [
        f"input {excerpt(n)} is {shown(inputs[n].dtype)}, but the model takes {shown(x.dtype)}"
        for n, x in cast.items()
    ]
    if cast:
        yield "; ".join(wrong_types[:_MOST_INPUTS_TRIED]), cast
    for name, tensor in list(inputs.items())[:_MOST_INPUTS_TRIED]:
        if 0 in tensor.shape:  # then its being empty is the likelier cause
            continue
        shape, guesses = tensor.shape, {"lacks its batch axis": (1, *tensor.shape)}
        if len(shape) > 2:
            guesses["seems to have its channels last"] = (shape[0], shape[-1], *shape[1:-1])
            guesses["seems to have its channels last, and no batch axis"] = (1, shape[-1], *shape[:-1])
        for mistake, mended in guesses.items():
            problem = f"input {excerpt(name)} of shape {show(shape)} {mistake}; {show(mended)} would fit"
            spec = Spec(mended, dtypes.get(name))
            yield "; ".join([problem, *wrong_types[:_MOST_INPUTS_TRIED]]), cast | {name: spec}
