"""Passes, on a graph that is sent or on a stored one."""

from typing import Any

from opserve.base.errors import TooLarge
from opserve.dialects.mxnet.files.symbol import write_symbol
from opserve.passes.custom import find_pass
from opserve.passes.driver import run_pass, run_passes
from opserve.wire import messages as m
from opserve_service.handlers.context import Context, as_map
from opserve_service.handlers.graphs import info, read_graph
from opserve_service.handlers.jobs import Answer, Job
from opserve_service.handlers.routes import route
from opserve_service.handlers.storing import read_samples, store_version
from opserve_service.store.folder import check_name

MAX_PASSES = 100


@route("GET", "/v1/passes", reply=m.PassList, in_gateway=True)
def list_passes(context: Context, job: Job, body: None) -> m.PassList:
    """List the passes and their options."""
    return m.PassList(passes=context.catalog.passes)


@route("POST", "/v1/passes/{pass}", body=m.PassCall, reply=m.PassResult, carries_graph=True)
def apply_pass(context: Context, job: Job, body: m.PassCall[Any]) -> m.PassResult[Any]:
    """Apply a pass to the graph in the request."""
    chosen, graph = find_pass(job.name), read_graph(context, body.graph)
    samples = read_samples(context, graph, body.samples)
    graph, report = run_pass(chosen, graph, as_map(body.options), body.shapes, _verify(body), samples)
    context.check_result(job, list(graph.parameters().values()), carries_graph=True)
    return m.PassResult(
        graph=m.WholeGraph(symbol=write_symbol(graph), args=graph.args, aux=graph.aux), report=report
    )


@route("POST", "/v1/graphs/{name}/passes", body=m.StoredPasses, reply=m.GraphInfo, writes=True)
def apply_stored_passes(context: Context, job: Job, body: m.StoredPasses[Any]) -> Answer:
    """Apply passes to a stored graph, and store the result. If any fails, nothing is stored."""
    if len(body.passes) > MAX_PASSES:
        raise TooLarge(f"{len(body.passes):,} passes; the limit is {MAX_PASSES}")
    source = context.graph(job.name)
    source.require(job.name, body.digest, None)
    check_name(body.save_as)
    steps = [(choice.name, as_map(choice.options)) for choice in body.passes]
    samples, shapes = read_samples(context, source.graph, body.samples), body.shapes or {}
    graph, reports = run_passes(source.graph, steps, shapes, _verify(body), samples)
    kept = {node.name for node in graph.nodes if node.is_variable}  # a pass may have removed an input
    shapes, *samples = ({key: x for key, x in named.items() if key in kept} for named in (shapes, *samples))
    record = store_version(
        context, job, body.save_as, graph, body, samples, made_from=source.record, shapes=shapes
    )
    return info(context, job, body.save_as, record, graph, reports=reports)


def _verify(body: m.PassCall[Any] | m.StoredPasses[Any]) -> bool | float:
    return False if body.verify is None else body.verify
