"""Triton's statistics extension, from the figures that /metrics shows too."""

from typing import Any

from opserve.base.errors import NotFound, unknown_name
from opserve_service.handlers.context import Context
from opserve_service.handlers.jobs import Job
from opserve_service.handlers.routes import route
from opserve_service.handlers.usage import Model, Usage

# Clients expect these. A count of 0 says that a figure was never taken.
_NOT_MEASURED = ("compute_input", "compute_output", "cache_hit", "cache_miss")


@route("GET", "/v2/models/stats", reply=dict[str, Any], in_gateway=True)
def all_model_statistics(context: Context, job: Job, body: None) -> dict[str, Any]:
    """Count the calls of every stored graph, and of each operator that has been called."""
    models = {model.name: model for model in context.usage if model.kind == "operator"}
    models |= {entry.name: Model("graph", entry.name) for entry in context.store.graphs.entries()}
    return {"model_stats": [_statistics(context, models[name]) for name in sorted(models)]}


@route("GET", "/v2/models/{name}/stats", reply=dict[str, Any], in_gateway=True)
def model_statistics(context: Context, job: Job, body: None) -> dict[str, Any]:
    """Count a model's calls since the server started, under /v1 and /v2."""
    is_graph = job.name in context.store.graphs
    if not is_graph and job.name not in (operators := {*context.catalog.ops, *context.store.formulas}):
        graphs = [entry.name for entry in context.store.graphs.entries()]
        raise NotFound(unknown_name("model", job.name, [*graphs, *operators]))
    return {"model_stats": [_statistics(context, Model("graph" if is_graph else "operator", job.name))]}


def _statistics(context: Context, model: Model) -> dict[str, Any]:
    usage = context.usage.get(model) or Usage()
    successes = usage.calls - usage.errors
    durations = {
        "success": (successes, usage.success_seconds),
        "fail": (usage.errors, usage.error_seconds),
        "queue": (usage.calls, usage.queue_seconds),
        "compute_infer": (usage.calls, usage.work_seconds),
    } | dict.fromkeys(_NOT_MEASURED, (0, 0.0))
    return {
        "name": model.name,
        "version": "1",
        "last_inference": int(usage.last_call * 1000),
        "inference_count": successes,
        "execution_count": usage.runs,
        "inference_stats": {
            name: {"count": count, "ns": round(seconds * 1e9)} for name, (count, seconds) in durations.items()
        },
        "batch_stats": [],
    }
