"""Gradients in one call, forward mode, Jacobians and second derivatives."""

from collections.abc import Sequence
from typing import Any

from opserve.base.arrays import Array
from opserve.operators.call import Forward
from opserve.wire import messages as m
from opserve_service.handlers import graphs
from opserve_service.handlers.context import Context
from opserve_service.handlers.jobs import Job
from opserve_service.handlers.operators import read_point
from opserve_service.handlers.routes import route


def _out_grads(context: Context, body: Any) -> Sequence[Array] | None:
    return None if body.out_grads is None else context.arrays(body.out_grads, "out_grads")


def _pinned(forward: Forward) -> dict[str, Any]:
    return {"seed": forward.seed, "version": forward.version}


@route("POST", "/v1/ops/{op}/grad", body=m.OpGrad, reply=m.OpOutputsAndGrads)
def grad_op(context: Context, job: Job, body: m.OpGrad[Any]) -> m.OpOutputsAndGrads[Any]:
    """Run an operator, and compute the gradients of its arguments."""
    forward, grads = read_point(context, job, body).grad(body.wrt, _out_grads(context, body))
    return m.OpOutputsAndGrads(outputs=forward.outputs, in_grads=grads, aux=forward.aux, **_pinned(forward))


@route("POST", "/v1/ops/{op}/jvp", body=m.OpJvp, reply=m.OpTangents)
def jvp_op(context: Context, job: Job, body: m.OpJvp[Any]) -> m.OpTangents[Any]:
    """Run an operator in forward mode: its outputs, and their derivatives along the inputs' tangents."""
    forward, tangents = read_point(context, job, body).jvp(context.arrays(body.tangents, "tangents"))
    return m.OpTangents(outputs=forward.outputs, tangents=tangents, **_pinned(forward))


@route("POST", "/v1/ops/{op}/hvp", body=m.OpHvp, reply=m.OpHessianProduct)
def hvp_op(context: Context, job: Job, body: m.OpHvp[Any]) -> m.OpHessianProduct[Any]:
    """Compute the derivative of an operator's gradients along its inputs' tangents."""
    tangents = context.arrays(body.tangents, "tangents")
    forward, products = read_point(context, job, body).hvp(tangents, body.wrt, _out_grads(context, body))
    return m.OpHessianProduct(hvp=products, **_pinned(forward))


@route("POST", "/v1/ops/{op}/jacobian", body=m.OpJacobianRequest, reply=m.OpJacobian)
def jacobian_op(context: Context, job: Job, body: m.OpJacobianRequest[Any]) -> m.OpJacobian[Any]:
    """Run an operator, and compute the derivative of every output element by every input element."""
    forward, blocks = read_point(context, job, body).jacobian(body.wrt)
    return m.OpJacobian(outputs=forward.outputs, jacobian=blocks, **_pinned(forward))


@route("POST", "/v1/ops/{op}/hessian", body=m.OpHessianRequest, reply=m.OpHessian)
def hessian_op(context: Context, job: Job, body: m.OpHessianRequest[Any]) -> m.OpHessian[Any]:
    """Compute an operator's second derivatives by every pair of input elements."""
    forward, blocks = read_point(context, job, body).hessian(body.wrt, _out_grads(context, body))
    return m.OpHessian(hessian=blocks, **_pinned(forward))


@route("POST", "/v1/graphs/{name}/backward", body=m.GraphBackward, reply=m.GraphOutputs)
def backward_graph(context: Context, job: Job, body: m.GraphBackward[Any]) -> m.GraphOutputs[Any]:
    """Run a graph, and compute the gradients of the inputs and parameters in `wrt`."""
    return graphs.answer(context, job, body, lambda point: point.grad(body.wrt, _out_grads(context, body)))


@route("POST", "/v1/graphs/{name}/grad", body=m.GraphGrad, reply=m.GraphOutputs)
def grad_graph(context: Context, job: Job, body: m.GraphGrad[Any]) -> m.GraphOutputs[Any]:
    """As backward, with defaults for `wrt` and `out_grads`."""
    return graphs.answer(context, job, body, lambda point: point.grad(body.wrt, _out_grads(context, body)))


@route("POST", "/v1/graphs/{name}/jvp", body=m.GraphJvp, reply=m.GraphOutputs)
def jvp_graph(context: Context, job: Job, body: m.GraphJvp[Any]) -> m.GraphOutputs[Any]:
    """Run a graph in forward mode, along the tangents of some inputs and parameters."""
    tangents = context.named_arrays(body.tangents, "tangents")
    return graphs.answer(context, job, body, lambda point: point.jvp(tangents))


@route("POST", "/v1/graphs/{name}/hvp", body=m.GraphHvp, reply=m.GraphOutputs)
def hvp_graph(context: Context, job: Job, body: m.GraphHvp[Any]) -> m.GraphOutputs[Any]:
    """Compute the derivative of a graph's gradients along the tangents of some inputs and parameters."""
    request = context.named_arrays(body.tangents, "tangents"), body.wrt, _out_grads(context, body)
    return graphs.answer(context, job, body, lambda point: point.hvp(*request))


@route("POST", "/v1/graphs/{name}/jacobian", body=m.GraphJacobian, reply=m.GraphOutputs)
def jacobian_graph(context: Context, job: Job, body: m.GraphJacobian[Any]) -> m.GraphOutputs[Any]:
    """Run a graph, and compute the derivative of every output element by every element of `wrt`."""
    return graphs.answer(context, job, body, lambda point: point.jacobian(body.wrt))


@route("POST", "/v1/graphs/{name}/hessian", body=m.GraphHessian, reply=m.GraphOutputs)
def hessian_graph(context: Context, job: Job, body: m.GraphHessian[Any]) -> m.GraphOutputs[Any]:
    """Compute a graph's second derivatives by every pair of elements of `wrt`."""
    return graphs.answer(context, job, body, lambda point: point.hessian(body.wrt, _out_grads(context, body)))
