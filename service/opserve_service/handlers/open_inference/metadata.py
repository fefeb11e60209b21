"""Describing the server and its models."""

from typing import Any

from opserve.base.errors import OpserveError
from opserve.base.version import VERSION
from opserve.operators.registry import registry
from opserve_service.handlers.context import Context, Loaded
from opserve_service.handlers.jobs import Job, is_batched
from opserve_service.handlers.open_inference.messages import DATATYPES, datatype, dims
from opserve_service.handlers.open_inference.models import find_model, require_ready, signature
from opserve_service.handlers.routes import route

_CONFIG_TYPES = {name: f"TYPE_{name}" for name in DATATYPES} | {"BYTES": "TYPE_STRING"}


@route("GET", "/v2", reply=dict[str, Any], in_gateway=True)
def server_metadata(context: Context, job: Job, body: None) -> dict[str, Any]:
    """Name the server and the extensions that it has."""
    return {
        "name": "opserve",
        "version": VERSION,
        "extensions": ["binary_tensor_data", "model_configuration", "parameters", "statistics"],
    }


@route("POST", "/v2/repository/index", reply=list[dict[str, Any]])
def repository_index(context: Context, job: Job, body: None) -> list[dict[str, Any]]:
    """List the stored graphs, the plugins and the formulas. Built-in operators are models too."""
    graphs = [entry.name for entry in context.store.graphs.entries()]
    index = []
    for name in sorted({*graphs, *registry.plugins, *registry.formulas}):
        state, reason = "READY", ""
        try:
            require_ready(find_model(context, name))
        except OpserveError as error:
            state, reason = "UNAVAILABLE", str(error)
        index.append({"name": name, "version": "1", "state": state, "reason": reason})
    return index


@route("GET", "/v2/models/{name}/ready", reply=dict[str, Any])
def model_ready(context: Context, job: Job, body: None) -> dict[str, Any]:
    """Succeed if the model has all its operators and weights."""
    require_ready(find_model(context, job.name))
    return {"name": job.name, "ready": True}


@route("GET", "/v2/models/{name}", reply=dict[str, Any])
def model_metadata(context: Context, job: Job, body: None) -> dict[str, Any]:
    """Describe a model's inputs and outputs. For an operator, the query may give kwargs."""
    inputs, outputs = (
        [{"name": name, "datatype": datatype(spec.dtype), "shape": dims(spec)} for name, spec in side]
        for side in signature(job, find_model(context, job.name))
    )
    return {"name": job.name, "versions": ["1"], "platform": "opserve", "inputs": inputs, "outputs": outputs}


@route("GET", "/v2/models/{name}/config", reply=dict[str, Any])
def model_config(context: Context, job: Job, body: None) -> dict[str, Any]:
    """Describe a model as Triton's configuration does."""
    model = find_model(context, job.name)
    inputs, outputs = (
        [
            {
                "name": name,
                "data_type": _CONFIG_TYPES.get(datatype(x.dtype), "TYPE_INVALID"),
                "dims": dims(x),
            }
            for name, x in side
        ]
        for side in signature(job, model)
    )
    # To Triton, any other max_batch_size would limit a request's rows, and leave their axis out of `dims`.
    config = {
        "name": job.name,
        "platform": "opserve",
        "max_batch_size": 0,
        "input": inputs,
        "output": outputs,
    }
    target = model.record if isinstance(model, Loaded) else model
    if is_batched(target):
        config["dynamic_batching"] = {"max_queue_delay_microseconds": round(target.batch_wait * 1e6)}
        config["parameters"] = {"batch_size": {"string_value": str(target.batch_size)}}
    return config
