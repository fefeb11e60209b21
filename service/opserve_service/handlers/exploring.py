"""Routes for people, such as those at the web page: a call to start from, and a graph in full."""

from typing import Any, Generic

from opserve.expr.nodes import PrimExpr
from opserve.graph.nodes import with_inner
from opserve.graph.sizing import guessed_shapes, sized, suitable_sizes
from opserve.graph.summary import summarize
from opserve.help.notes import meaning
from opserve.help.samples import sample_inputs, usual_kwargs
from opserve.operators.kwargs import to_text
from opserve.operators.registry import registry
from opserve.wire import messages as m
from opserve.wire.messages import T
from opserve.wire.tensors import Size
from opserve_service.handlers.context import Context, as_map
from opserve_service.handlers.jobs import Job
from opserve_service.handlers.routes import route

_IMAGE_SIDE, _OTHER_SIZE = 224, 16


class SampleRequest(m.Request):
    kwargs: m.Kwargs = None  # if absent, they are made up too
    shapes: list[list[Size] | None] | None = None  # of those inputs that the caller has


class Sample(m.Reply, Generic[T]):
    kwargs: dict[str, Any]
    inputs: list[T | None]
    docs: dict[str, str]  # what inputs mean, by name


class InspectRequest(m.Request):
    shapes: dict[str, m.WireShape] | None = None
    digest: str | None = None


@route("POST", "/v1/ops/{op}/sample", body=SampleRequest, reply=Sample)
def sample_op(context: Context, job: Job, body: SampleRequest) -> Sample[Any]:
    """Make up kwargs and inputs that an operator accepts. Inputs are nil if none were found."""
    if body.kwargs is None:
        kwargs = {key: to_text(value) for key, value in usual_kwargs(registry.find(job.name)).items()}
    else:
        kwargs = as_map(body.kwargs)
    call = context.call(job.name, m.Env(kwargs=kwargs))
    docs = {name: text for name in call.inputs if (text := meaning(call.operator, name, "inputs"))}
    return Sample(kwargs=kwargs, inputs=sample_inputs(call, body.shapes or ()), docs=docs)


@route("POST", "/v1/graphs/{name}/inspect", body=InspectRequest, reply=dict[str, Any])
def inspect_graph(context: Context, job: Job, body: InspectRequest) -> dict[str, Any]:
    """Describe each node: its kwargs, inputs, outputs and cost. It is for people, and fields may change."""
    (loaded := context.graph(job.name)).require(job.name, body.digest, None)
    graph = loaded.graph
    ops = {node.op for node in with_inner(graph.nodes)}
    assumed = guessed_shapes(graph, body.shapes or {})
    summary = summarize(graph, assumed)
    variables = {row.name: row.shapes[0] or () for row in summary.nodes if row.op == "input"}
    shapes = {name: variables[name] for name in summary.inputs if name in assumed}
    has_image = any(len(shape) == 4 for shape in shapes.values())
    sizes = suitable_sizes(shapes.values(), summary.constraints, _IMAGE_SIDE if has_image else _OTHER_SIZE)
    dims = [dim for shape in shapes.values() for dim in shape if isinstance(dim, PrimExpr)]
    return vars(summary) | {
        "digest": loaded.record.digest,
        "is_mxnets": not any("::" in op or op == "_formula" for op in ops),
        "shapes": shapes,
        "sizes": dict(zip(map(str, dims), sized(tuple(dims), sizes), strict=True)),
    }
