"""Gradients in one call, forward mode, Jacobians and second derivatives."""

from functools import partial
from typing import Any

from opserve.wire import messages as m
from opserve_service.handlers import graphs, operators
from opserve_service.handlers.context import Context
from opserve_service.handlers.jobs import Job
from opserve_service.handlers.routes import route

_SUMMARIES = {
    "grad": "Run {}, and compute the gradients of `wrt`.",
    "jvp": "Run {} in forward mode: its outputs, and their derivatives along the tangents.",
    "hvp": "Compute the derivative of {}'s gradients along the tangents.",
    "jacobian": "Run {}, and compute the derivative of every output element by every element of `wrt`.",
    "hessian": "Compute {}'s second derivatives by every pair of elements of `wrt`.",
}


def _arguments(context: Context, body: Any) -> dict[str, Any]:
    """The request's fields that say which derivative it wants. A point's methods have the same names."""
    found = {
        x: getattr(body, x) for x in ("wrt", "out_grads", "tangents", "second_tangents") if hasattr(body, x)
    }
    for name, field in found.items():
        if name != "wrt" and field is not None:
            found[name] = (context.named_arrays if isinstance(field, dict) else context.arrays)(field, name)
    return found


def _of_operator(action: str, context: Context, job: Job, body: Any) -> Any:
    point = operators.point_of(context, job, body, *operators.read_call(context, job, body))
    forward, derivative = getattr(point, action)(**_arguments(context, body))
    context.check_result(job, forward.outputs)  # the length of text is known only now
    _, reply, field = m.OP_DERIVATIVES[action]
    beside = {name: getattr(forward, name) for name in reply.__struct_fields__ if name != field}
    return reply(**beside, **{field: derivative})


def _of_graph(action: str, context: Context, job: Job, body: Any) -> m.GraphOutputs[Any]:
    return graphs.answer(
        context, job, body, lambda point: getattr(point, action)(**_arguments(context, body))
    )


@route("POST", "/v1/graphs/{name}/backward", body=m.GraphBackward, reply=m.GraphOutputs)
def backward_graph(context: Context, job: Job, body: m.GraphBackward[Any]) -> m.GraphOutputs[Any]:
    """Run a graph, and compute the gradients of the inputs and parameters in `wrt`."""
    return _of_graph("grad", context, job, body)


def _add_routes(action: str, summary: str) -> None:
    body, reply, _ = m.OP_DERIVATIVES[action]
    path, about = f"/v1/ops/{{op}}/{action}", summary.format("an operator")
    route("POST", path, f"{action}_op", about, body=body, reply=reply)(partial(_of_operator, action))
    body, reply = m.GRAPH_CALLS[action], m.GraphOutputs
    path, about = f"/v1/graphs/{{name}}/{action}", summary.format("a graph")
    route("POST", path, f"{action}_graph", about, body=body, reply=reply)(partial(_of_graph, action))


for _row in _SUMMARIES.items():
    _add_routes(*_row)
