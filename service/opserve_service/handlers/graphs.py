"""/v1/graphs"""

import base64
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from opserve.api.models import params_file, read_model, symbol_file
from opserve.base.arrays import TENSOR_DTYPES
from opserve.base.errors import InvalidInput, TooLarge, excerpt
from opserve.dialects.mxnet.files.symbol import write_symbol
from opserve.execution.point import Point
from opserve.graph.graph import Graph
from opserve.graph.interface import (
    infer_node_shapes,
    infer_outputs,
    infer_shapes,
    input_dtypes,
    required_inputs,
)
from opserve.wire import encoding as wire
from opserve.wire import messages as m
from opserve.wire.calling import Outcome
from opserve.wire.tensors import dtype_name
from opserve_service.handlers.context import Context, Loaded
from opserve_service.handlers.forms import Form
from opserve_service.handlers.independence import check_late
from opserve_service.handlers.jobs import Answer, Job, answer_with
from opserve_service.handlers.routes import route
from opserve_service.handlers.storing import conditions, read_samples, settings_of, store_version
from opserve_service.store.folder import check_name
from opserve_service.store.graphs import Record

_FILE_ENDINGS = {"onnx": ".onnx", "symbol": "-symbol.json", "params": "-0000.params"}


def read_graph(context: Context, body: m.GraphBody[Any]) -> Graph:
    if body.onnx is not None:
        from opserve.dialects.onnx.files.reading import read_onnx
        from opserve.dialects.onnx.files.tensors import uploaded

        if any(part is not None for part in (body.symbol, body.params, body.args, body.aux)):
            raise InvalidInput("give `onnx`, or `symbol` with its parameters, but not both")
        return read_onnx(
            _file_bytes(body.onnx, "onnx"), uploaded(body.data if isinstance(body, Form) else {})
        )
    if body.symbol is None:
        raise InvalidInput("a graph needs its `symbol`, or `onnx`")
    if body.params is not None and (body.args or body.aux):
        raise InvalidInput("give `params`, or `args` and `aux`, but not both")
    params = None if body.params is None else _file_bytes(body.params, "params")
    args, aux = context.parameters(body.args, "args"), context.parameters(body.aux, "aux")
    return read_model(body.symbol, params, args, aux)


def _file_bytes(content: Any, kind: str) -> bytes:
    try:
        return content if isinstance(content, bytes) else base64.b64decode(content, validate=True)
    except (ValueError, TypeError):
        raise InvalidInput(f"`{kind}` must be the bytes of a .{kind} file; in JSON, as base64") from None


def info(context: Context, job: Job, name: str, record: Record, graph: Graph, **more: Any) -> Answer:
    dtypes = input_dtypes(graph)
    inputs = [
        {"name": key, "dtype": dtype_name(spec.dtype), "shape": spec.shape}
        | ({"dtype_assumed": True} if dtypes[key] is None else {})
        for key, spec in required_inputs(graph).items()
    ]
    fields = {"inputs": inputs, "output_names": graph.output_names, "missing_ops": graph.missing_ops}
    fields |= settings_of(record) | ({"batch_checked": record.batch_checked} if record.batch_size > 1 else {})
    fields["pad"] = dict(record.pad)
    if record.precision != "float32" and context.open_device(record.precision).precision == "float32":
        fields |= {"precision": "float32", "precision_asked": record.precision}
    answer = answer_with({"name": name, "digest": record.digest, **fields, **more}, job.accept)
    answer.add_header("etag", f'"{record.digest}"')
    return answer


@route("GET", "/v1/graphs", reply=m.GraphList, in_gateway=True)
def list_graphs(context: Context, job: Job, body: None) -> m.GraphList:
    """List the stored graphs."""
    return m.GraphList(graphs=context.store.graphs.entries())


@route("PUT", "/v1/graphs/{name}", body=m.GraphUpload, reply=m.GraphInfo, writes=True, carries_graph=True)
def put_graph(context: Context, job: Job, body: m.GraphUpload[Any]) -> Answer:
    """Store a graph, or a copy of a stored one."""
    check_name(job.name)
    source = None
    if body.copy_of is None:
        graph = read_graph(context, body)
    elif any(part is not None for part in (body.symbol, body.params, body.args, body.aux, body.onnx)):
        raise InvalidInput("give `copy_of` or a graph, but not both")
    else:
        source, graph = context.store.graphs.load(body.copy_of)  # so that a damaged one isn't promoted
    samples = read_samples(context, graph, body.samples)
    record = store_version(context, job, job.name, graph, body, samples, copy_of=source)
    return info(context, job, job.name, record, graph)


@route("GET", "/v1/graphs/{name}", reply=m.GraphInfo)
def get_graph(context: Context, job: Job, body: None) -> Answer:
    """Read a stored graph, with its parameters if `params=true`."""
    flag = job.extras.get("?params", "false").lower()
    if flag not in ("true", "false", "1", "0"):
        raise InvalidInput(f"params must be true or false, got {flag[:20]!r}")
    loaded = context.graph(job.name)
    graph, parameters = loaded.graph, {}
    if flag in ("true", "1"):
        parameters = {"args": graph.args, "aux": graph.aux}
        context.check_result(job, list(graph.parameters().values()), carries_graph=True)
    return info(context, job, job.name, loaded.record, graph, symbol=write_symbol(graph), **parameters)


@route("GET", "/v1/graphs/{name}/file", reply=bytes)
def get_graph_file(context: Context, job: Job, body: None) -> Answer:
    """Download a stored graph as an ONNX file, or as either of MXNet's."""
    loaded, kind = context.graph(job.name), job.extras.get("?format", "")
    loaded.require(job.name, job.extras.get("?digest"), None)
    graph = loaded.graph
    if kind != "symbol":
        context.check_result(
            replace(job, accept=wire.MSGPACK), list(graph.parameters().values()), carries_graph=True
        )
    if kind == "onnx":
        pieces = [
            _onnx_file(
                graph,
                wire.decode(job.extras.get("?shapes", "{}").encode(), dict[str, m.WireShape], wire.JSON),
            )
        ]
    elif kind in ("symbol", "params"):
        pieces = [symbol_file(graph)] if kind == "symbol" else params_file(graph)
    else:
        raise InvalidInput(f"format must be onnx, symbol or params, got {excerpt(kind)}")
    answer, ending = Answer(200, pieces, sum(map(len, pieces))), _FILE_ENDINGS[kind]
    answer.add_header("content-type", wire.JSON if kind == "symbol" else "application/octet-stream")
    answer.add_header("content-disposition", f'attachment; filename="{job.name}{ending}"')
    answer.add_header("etag", f'"{loaded.record.digest}"')
    return answer


def _onnx_file(graph: Graph, shapes: dict[str, Any]) -> bytes:
    from opserve.dialects.onnx.files.writing import is_too_large, write_onnx

    model = write_onnx(graph, shapes, {})
    if is_too_large(model):
        raise TooLarge(
            "one ONNX file holds at most 2 GiB; download the graph, and save it with external data"
        )
    return bytes(model.SerializeToString())


@route("DELETE", "/v1/graphs/{name}", reply=m.Done, writes=True)
def delete_graph(context: Context, job: Job, body: None) -> m.Done:
    """Delete a stored graph."""
    context.store.graphs.delete(job.name, conditions(job))
    context.forget_stale_graphs()
    return m.Done()


@route("POST", "/v1/graphs/{name}/infer_shape", body=m.GraphInfer, reply=m.GraphShapes)
def infer_graph_shape(context: Context, job: Job, body: m.GraphInfer) -> dict[str, Any]:
    """Infer shapes throughout a graph. Dimensions may be names."""
    graph = context.graph(job.name).graph
    more: dict[str, Any] = {}
    if body.per_node:
        shapes, more["nodes"] = infer_node_shapes(graph, body.shapes, body.outputs)
    else:
        shapes = infer_shapes(graph, body.shapes, body.outputs)
    if body.dtypes is not None:
        dtypes = {name: TENSOR_DTYPES[dtype] for name, dtype in body.dtypes.items()}
        specs = infer_outputs(graph, body.shapes, dtypes, body.outputs, bool(body.is_train))
        more["outputs"] = [spec.shape for spec in specs]
        more["output_dtypes"] = [None if spec.dtype is None else dtype_name(spec.dtype) for spec in specs]
    return vars(shapes) | more


def run(context: Context, job: Job, loaded: Loaded, inputs: dict[str, Any], **options: Any) -> Outcome:
    if loaded.record.batch_size > 1 and not loaded.record.batch_checked:
        check_late(context, job.name, loaded)
    outcome = loaded.runner.execute(inputs, vet=lambda specs: context.check_result(job, specs), **options)
    context.check_result(job, outcome.outputs)
    outcome.versions = loaded.versions or None
    return outcome


def outputs_reply(outcome: Outcome, digest: str) -> m.GraphOutputs[Any]:
    fields: dict[str, Any] = vars(outcome) | {"digest": digest, "aux": outcome.aux or None}
    return m.GraphOutputs(**fields)


def answer(
    context: Context, job: Job, body: m.GraphCall[Any], ask: Callable[[Point], Outcome]
) -> m.GraphOutputs[Any]:
    """The reply to a question about the graph at the request's inputs."""
    loaded = context.graph(job.name)
    loaded.require(job.name, body.digest, body.versions)
    inputs, mode = context.named_arrays(body.inputs, "inputs"), (body.outputs, bool(body.is_train), body.seed)
    rows = getattr(body, "mapped", None), getattr(body, "seeds", None)
    vet = partial(context.check_result, job)
    outcome = ask(Point(loaded.runner, inputs, *mode, *rows, vet, bool(body.profile)))
    context.check_result(job, outcome.outputs)
    outcome.versions = loaded.versions or None
    return outputs_reply(outcome, loaded.record.digest)


@route("POST", "/v1/graphs/{name}/forward", body=m.GraphForward, reply=m.GraphOutputs)
def forward_graph(context: Context, job: Job, body: m.GraphForward[Any]) -> Answer:
    """Run a graph."""
    if body.has_rows:
        return answer_with(answer(context, job, body, Point.forward), job.accept)
    loaded, inputs = context.graph(job.name), context.named_arrays(body.inputs, "inputs")
    loaded.require(job.name, body.digest, body.versions)
    options = {"outputs": body.outputs, "is_train": bool(body.is_train), "seed": body.seed}
    outcome = run(context, job, loaded, inputs, profile=bool(body.profile), **options)
    return answer_with(outputs_reply(outcome, loaded.record.digest), job.accept, target=loaded.record)
