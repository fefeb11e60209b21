"""Forward mode and Jacobians."""

from functools import partial
from typing import Any

from opserve.base.bare import settle_like
from opserve.base.progress import reporting
from opserve.composites.derivatives import Linearized, graph_jvp
from opserve.composites.jacobians import jacobian, jacobian_specs
from opserve.wire import messages as m
from opserve_service.handlers import graphs
from opserve_service.handlers.context import Context
from opserve_service.handlers.jobs import Job
from opserve_service.handlers.operators import read_call, run
from opserve_service.handlers.routes import route


@route("POST", "/v1/ops/{op}/jvp", body=m.OpJvp, reply=m.OpTangents)
def jvp_op(context: Context, job: Job, body: m.OpJvp[Any]) -> m.OpTangents[Any]:
    """Run an operator in forward mode: its outputs, and their derivatives along the inputs' tangents."""
    call, inputs = read_call(context, job, body)
    tangents = settle_like(context.arrays(body.tangents, "tangents"), inputs)
    forward = run(context, job, call, inputs, body.seed)
    context.check_result(job, 2 * forward.outputs)
    point = Linearized(call, inputs, forward)
    return m.OpTangents(
        outputs=point.outputs,
        tangents=point.jvp(tangents),
        seed=forward.seed,
        version=str(call.operator.version),
    )


@route("POST", "/v1/ops/{op}/jacobian", body=m.OpJacobianRequest, reply=m.OpJacobian)
def jacobian_op(context: Context, job: Job, body: m.OpJacobianRequest[Any]) -> m.OpJacobian[Any]:
    """Run an operator, and compute the derivative of every output element by every input element."""
    call, inputs = read_call(context, job, body)

    def check_size(outputs: list[Any]) -> None:
        context.check_result(job, [*outputs, *jacobian_specs(call, inputs, outputs, body.wrt).values()])

    check_size(call.expect(inputs))
    with reporting(None):  # what is reported is the rows or columns
        forward = run(context, job, call, inputs, body.seed)
    check_size(forward.outputs)
    point = Linearized(call, inputs, forward)
    return m.OpJacobian(
        outputs=point.outputs,
        jacobian=jacobian(point, body.wrt, partial(context.device.backward, call)),
        seed=forward.seed,
        version=str(call.operator.version),
    )


@route("POST", "/v1/graphs/{name}/jvp", body=m.GraphJvp, reply=m.GraphOutputs)
def jvp_graph(context: Context, job: Job, body: m.GraphJvp[Any]) -> m.GraphOutputs[Any]:
    """Run a graph in forward mode, along the tangents of some inputs and parameters."""
    loaded, is_train = context.graph(job.name), bool(body.is_train)
    loaded.require(job.name, body.digest, body.versions)
    inputs = dict(loaded.runner.settled(context.named_arrays(body.inputs, "inputs")))
    tensors, given = {**loaded.graph.parameters(), **inputs}, context.named_arrays(body.tangents, "tangents")
    tangents = dict(zip(given, settle_like([*given.values()], map(tensors.get, given)), strict=True))
    options = {
        "outputs": body.outputs,
        "is_train": is_train,
        "seed": body.seed,
        "profile": bool(body.profile),
    }
    outcome = graphs.run(context, job, loaded, inputs, **options)
    context.check_result(job, 2 * outcome.outputs)
    outcome.tangents = graph_jvp(loaded.runner, inputs, tangents, is_train, body.outputs, outcome)
    return graphs.outputs_reply(outcome, loaded.record.digest)
