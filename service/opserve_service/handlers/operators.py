"""/v1/ops"""

import math
from contextlib import suppress
from functools import partial
from typing import Any

from opserve.base.arrays import TENSOR_DTYPES, Array
from opserve.base.bare import settle_beside, settle_like
from opserve.base.errors import Conflict, InvalidInput, NotFound, StoreFailed, unknown_name
from opserve.composites.traced import TracedOperator
from opserve.execution.operators import CallPoint
from opserve.operators.builtin import refuse_withheld
from opserve.operators.call import Call, Forward
from opserve.operators.registry import registry
from opserve.operators.resources import RESOURCE_NAMES
from opserve.testing.tiers import tier_at
from opserve.wire import messages as m
from opserve.wire.calling import all_but
from opserve.wire.tensors import dtype_name
from opserve_service.handlers.catalog import op_info, summary
from opserve_service.handlers.context import Context
from opserve_service.handlers.jobs import Answer, Job, answer_with
from opserve_service.handlers.routes import route
from opserve_service.store.formulas import Definition


@route("GET", "/v1/ops", reply=m.OpList, in_gateway=True)
def list_ops(context: Context, job: Job, body: None) -> m.OpList:
    """List the operators: built-ins with their aliases, plugins and formulas. `onnx=true` adds ONNX's."""
    shown = ("onnx::",) if job.extras.get("?onnx") == "true" else ()
    docs = {
        name: (info.doc, info.origin)
        for name, info in context.catalog.ops.items()
        if "::" not in name or info.origin or name.startswith(shown)
    }
    for name in context.store.formulas:
        try:
            docs.setdefault(name, (context.store.formulas[name].doc, "formula"))
        except StoreFailed as error:
            docs.setdefault(name, (str(error), "formula"))
        except KeyError:
            continue  # deleted meanwhile
    return m.OpList(
        ops=[
            m.OpSummary(name=name, summary=summary(doc), origin=origin)
            for name, (doc, origin) in sorted(docs.items())
        ]
    )


@route("GET", "/v1/ops/{op}", reply=m.OpInfo, in_gateway=True)
def get_op(context: Context, job: Job, body: None) -> m.OpInfo:
    """Read an operator's documentation and kwargs."""
    if job.name in context.catalog.ops:
        return context.catalog.ops[job.name]
    with suppress(KeyError):
        return op_info(context.store.formulas[job.name])
    raise NotFound(unknown_name("operator", job.name, [*context.catalog.ops, *context.store.formulas]))


@route("PUT", "/v1/ops/{op}", body=m.OpDefinition, reply=m.OpInfo, writes=True)
def define_op(context: Context, job: Job, body: m.OpDefinition) -> m.OpInfo:
    """Define an operator by a formula."""
    _require_formula_name(context, job.name)
    kwargs = body.kwargs or {}
    if not all(value is None or math.isfinite(value) for value in kwargs.values()):
        raise InvalidInput("a kwarg's default must be finite")
    definition = Definition(tuple(body.arguments), body.formula, tuple(kwargs.items()))
    return op_info(context.store.formulas.put(job.name, definition))


@route("DELETE", "/v1/ops/{op}", reply=m.OpInfo, writes=True)
def delete_op(context: Context, job: Job, body: None) -> m.OpInfo:
    """Delete a formula operator."""
    _require_formula_name(context, job.name)
    info = m.OpInfo(name=job.name, doc="", version="", kwargs=[])
    with suppress(KeyError, StoreFailed):
        info = op_info(context.store.formulas[job.name])
    context.store.formulas.delete(job.name)
    return info


def _require_formula_name(context: Context, name: str) -> None:
    # A formula that was stored before a built-in of its name appeared keeps the name.
    if (name in registry.plugins or name in registry.builtins) and name not in list(context.store.formulas):
        raise Conflict(
            f"{name!r} is the name of a {'plugin' if name in registry.plugins else 'built-in operator'}"
        )


@route("POST", "/v1/ops/{op}/describe", body=m.Describe, reply=m.Description)
def describe_op(context: Context, job: Job, body: m.Describe) -> m.Description:
    """Name an operator's inputs, outputs, resources and backward dependencies under given kwargs.

    For a traced operator, also say whether it is compiled, and if it isn't, why.
    """
    given = body.shapes if body.input_count is None else None
    call = context.call(job.name, body, body.input_count if given is None else len(given))
    # Clients send `input_count` alone on their way to a backward, which shouldn't wait for guesses.
    is_asked = body.shapes is not None or body.dtypes is not None or body.input_count is None
    tier = tier_at(call, body.shapes, _dtypes(body)) if is_asked else None
    needed = call.dependency()
    is_plugin_head = not call.trusted and needed is not None and not needed.out_grads  # for its forward mode
    return m.Description(
        arguments=call.arguments,
        aux=call.aux,
        outputs=call.outputs,
        resources=[RESOURCE_NAMES[kind] for kind in call.resources],
        backward_dependency=needed and m.BackwardDependency(**needed._asdict()),
        approximate_gradient=call.is_approximate or is_plugin_head or None,
        version=str(call.operator.version),
        **(tier._asdict() if tier else {}),
    )


def _dtypes(body: m.Describe | m.OpInfer) -> list[Any]:
    return [name and TENSOR_DTYPES[name] for name in body.dtypes or ()]


@route("POST", "/v1/ops/{op}/infer_shape", body=m.OpInfer, reply=m.OpShapes)
def infer_op_shape(context: Context, job: Job, body: m.OpInfer) -> dict[str, Any]:
    """Complete the inputs' shapes, and infer the outputs'."""
    call = context.call(job.name, body, len(body.shapes))
    inferred = call.infer(body.shapes, _dtypes(body))
    names = [None if dtype is None else dtype_name(dtype) for dtype in inferred.output_dtypes]
    return vars(inferred) | {"output_dtypes": names}


@route("POST", "/v1/ops/{op}/forward", body=m.OpForward, reply=m.OpOutputs)
def forward_op(context: Context, job: Job, body: m.OpForward[Any]) -> Answer:
    """Run an operator."""
    call, inputs = read_call(context, job, body)
    if body.has_rows:
        rows = point_of(context, job, body, call, inputs).forward()
        context.check_result(job, rows.outputs)  # the length of text is known only now
        return answer_with(reply(call, rows), job.accept)
    result = run(context, job, call, inputs, body.seed)
    return answer_with(reply(call, result), job.accept, target=call.operator)


def read_call(context: Context, job: Job, body: Any, needs_data: bool = True) -> tuple[Call, list[Array]]:
    call = context.call(job.name, body, len(body.inputs))
    return call, settle_beside(context.arrays(body.inputs, "inputs", needs_data), call.texts)


def point_of(context: Context, job: Job, body: Any, call: Call, inputs: list[Array]) -> CallPoint:
    mapped, shared, seeds = (getattr(body, field, None) for field in ("mapped", "shared", "seeds"))
    if shared is not None:
        if mapped is not None:
            raise InvalidInput("give `mapped` or `shared`, but not both")
        mapped = call.guard(all_but, call.inputs, shared)
    vet = partial(context.check_result, job)
    return CallPoint(context.device.engine, call, inputs, body.seed, mapped, seeds, vet)


def run(context: Context, job: Job, call: Call, inputs: list[Array], seed: int | None = None) -> Forward:
    expected = call.expect(inputs)
    if call.largest_result > context.always_fits:
        context.check_result(job, expected)
    result = context.device.forward(call, inputs, seed)
    for spec, output in zip(expected, result.outputs):  # noqa: B905
        if spec.shape != output.shape or output.dtype.hasobject:  # its size depended on the data
            context.check_result(job, result.outputs)
            break
    return result


def reply(call: Call, result: Forward) -> m.OpOutputs[Any]:
    version = str(call.operator.version)
    return m.OpOutputs(outputs=result.outputs, aux=result.aux, seed=result.seed, version=version)


@route("POST", "/v1/ops/{op}/backward", body=m.OpBackward, reply=m.OpGrads)
def backward_op(context: Context, job: Job, body: m.OpBackward[Any]) -> m.OpGrads[Any]:
    """Compute the gradients of an operator's arguments."""
    call, inputs = read_call(context, job, body, needs_data=body.has_rows)
    if body.has_rows:
        if call.is_random and body.seed is None and body.seeds is None:
            raise InvalidInput(
                f"{job.name}: draws random numbers, so backward needs the seed that forward returned"
            )
        point, out_grads = (
            point_of(context, job, body, call, inputs),
            context.arrays(body.out_grads, "out_grads"),
        )
        forward, grads = point.grad(body.wrt, out_grads, with_outputs=False)
        return _gradients(call, grads, forward.aux)
    expected = call.expect(inputs)
    out_grads = settle_like(context.arrays(body.out_grads, "out_grads", needs_data=False), expected)
    outputs = None
    if body.outputs is not None:
        outputs = settle_like(context.arrays(body.outputs, "outputs", needs_data=False), expected)
    refuse_withheld(call, body.wrt)
    wanted = set(call.differentiable(inputs, body.wrt))
    context.check_result(job, [x for name, x in zip(call.arguments, inputs, strict=False) if name in wanted])
    if call.backward_may_change_states:
        grads, aux = call.backward_with_states(out_grads, inputs, outputs, body.wrt, body.seed)
    else:
        grads, aux = context.device.backward(call, out_grads, inputs, outputs, body.wrt, body.seed), None
    return _gradients(call, grads, aux)


def _gradients(call: Call, grads: list[Any], aux: list[Any] | None) -> m.OpGrads[Any]:
    own = call.own
    has_loss = isinstance(own, TracedOperator) and own.differentiates_expansion and own.has_loss_layer
    return m.OpGrads(grads, aux, str(call.operator.version), has_loss or None)
