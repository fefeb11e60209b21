"""Running a pass: on a private copy, pruned and checked afterwards, with a report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from opserve.arrays import as_host_array, read_only
from opserve.errors import InvalidGraph, InvalidInput, NotFound, OpserveError, PluginFailed
from opserve.graph.graph import Graph
from opserve.graph.inference import annotate
from opserve.graph.interface import attach_parameters, known_specs, listed
from opserve.graph.nodes import OUTPUT_NAME, Value
from opserve.limits import limits
from opserve.passes.custom import CustomPass, find_pass
from opserve.passes.verify import compare_on_samples

_MOST_SKIPS_REPORTED = 200


def apply_pass(
    name: str,
    graph: Graph,
    /,
    *,
    shapes: Mapping[str, Any] | None = None,
    verify: bool = False,
    **options: Any,
) -> Graph:
    """The graph as a registered pass leaves it, with the pass's `report`. The original stays as it is."""
    return run_pass(find_pass(name), graph, options, shapes, verify)[0]


def run_passes(
    graph: Graph, steps: Sequence[tuple[str, Mapping[str, Any]]], shapes: Mapping[str, Any], verify: bool
) -> tuple[Graph, list[dict[str, Any]]]:
    reports = []
    for chosen, options in [(find_pass(name), options) for name, options in steps]:
        graph, report = run_pass(chosen, graph, options, shapes, verify)
        reports.append(report)
        shapes = {
            node.name: shapes[node.name] for node in graph.nodes if node.is_variable and node.name in shapes
        }
    return graph, reports


def run_pass(
    chosen: CustomPass,
    graph: Graph,
    options: Mapping[str, Any],
    shapes: Mapping[str, Any] | None = None,
    verify: bool = False,
) -> tuple[Graph, dict[str, Any]]:
    shapes = shapes or {}
    working = graph.copy()
    for parameters in working.args, working.aux:
        parameters.update({name: read_only(array) for name, array in parameters.items()})
    annotate(working.nodes, known_specs(working, shapes))
    heads = [(value, value.name) for value in working.outputs]
    try:
        working = chosen._edit(working, options)
    except NotFound as error:  # an operator that the body named, not anything that the caller did
        raise PluginFailed(f"pass {chosen.name}: {error}") from error
    except OpserveError as error:
        raise error.at(f"pass {chosen.name}") from error.__cause__
    except Exception as error:
        if chosen._builtin:
            raise
        raise PluginFailed(f"pass {chosen.name}: {type(error).__name__}: {error}") from error
    try:
        result = _finished(working, heads if chosen._keeps_outputs else [], graph, shapes)
    except (InvalidInput, NotFound, TypeError, ValueError, AttributeError) as error:
        raise PluginFailed(f"pass {chosen.name} left a broken graph: {error}") from error

    skipped = list(dict.fromkeys(working._skipped))[:_MOST_SKIPS_REPORTED]
    report = {
        "pass": chosen.name,
        "before": _census(graph),
        "after": _census(result),
        "skipped": [{"node": node, "reason": reason} for node, reason in skipped],
    }
    if verify:
        report["verify"] = compare_on_samples(graph, result, shapes)
    result.report = report
    return result, report


def _finished(
    graph: Graph, heads: list[tuple[Value, str]], original: Graph, shapes: Mapping[str, Any]
) -> Graph:
    graph.outputs = list(graph.outputs)
    if not graph.outputs or not all(isinstance(value, Value) for value in graph.outputs):
        raise InvalidGraph("its outputs must be a list of one or more values")
    _restore_output_names(graph, heads)
    result = graph.copy()  # which leaves behind all that the outputs no longer use
    nodes = result.nodes
    limits.check_count(len(nodes), "nodes")
    for node in nodes:
        if absent := result._absent_inputs(node):
            raise InvalidGraph(f"{node._place} lacks its input(s) {listed(absent)}")
    variables = Counter(node.name for node in nodes if node.is_variable)
    if twice := [name for name, count in variables.items() if count > 1]:
        raise InvalidGraph(f"several variables are named {listed(twice)}")
    kept = {name: as_host_array(array) for name, array in result._parameters().items() if name in variables}
    had = original._parameters()
    if lost := [name for name in variables if name in had and name not in kept]:
        raise InvalidGraph(f"the parameters {listed(lost)} are used but gone")
    attach_parameters(result, kept, list(result.aux))
    if shapes:
        annotate(nodes, known_specs(result, {name: shapes[name] for name in shapes if name in variables}))
    return result


def _restore_output_names(graph: Graph, heads: list[tuple[Value, str]]) -> None:
    """Give each output the name that its place had or, if their number changed, that of what it replaced."""
    wanted: list[str | None] = [name for _, name in heads]
    if len(heads) != len(graph.outputs):
        successors = {}
        for value, former in heads:
            while value not in graph.outputs and value in graph._replaced:
                value = graph._replaced.pop(value)
            successors[value] = former
        wanted = [successors.get(value) for value in graph.outputs]
    settled = {value for value, name in zip(graph.outputs, wanted, strict=True) if name in (None, value.name)}
    holders = {
        value.name: value.node for node in graph.nodes if not node.is_variable for value in node.outputs
    }
    for place, (value, name) in enumerate(zip(graph.outputs, wanted, strict=True)):
        if name is None or name == value.name:
            continue
        holder = holders.get(name)
        if holder is not None and settled.isdisjoint(holder.outputs):
            holder.name = graph._unique(holder.name)
            holder.attrs.pop(OUTPUT_NAME, None)
        if (
            value in settled
            or value.node.is_variable
            or len(value.node.outputs) > 1
            or value._role != "output"
        ):
            value = graph.outputs[place] = graph.add("_copy", value)
        value.node.attrs.pop(OUTPUT_NAME, None)
        if name.endswith("_output"):
            value.node.name = name.removesuffix("_output")
        else:
            value.node.attrs[OUTPUT_NAME] = name
        settled.add(value)


def _census(graph: Graph) -> dict[str, Any]:
    ops = Counter(node.kwargs.get("op_type", node.op) for node in graph.nodes if not node.is_variable)
    arrays = graph._parameters().values()
    return {
        "nodes": ops.total(),
        "parameters": len(arrays),
        "parameter_bytes": sum(array.nbytes for array in arrays),
        "ops": dict(ops.most_common()),
    }
