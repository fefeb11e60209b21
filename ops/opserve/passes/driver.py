"""Running a pass: on a private copy, pruned and checked afterwards, with a report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from opserve.arrays import read_only
from opserve.bare import as_host_array
from opserve.errors import InvalidGraph, InvalidInput, NotFound, OpserveError, PluginFailed
from opserve.graph.graph import Graph
from opserve.graph.inference import annotate
from opserve.graph.interface import known_specs, listed
from opserve.graph.nodes import Value
from opserve.graph.parameters import attach_parameters
from opserve.limits import limits
from opserve.passes.custom import CustomPass, Samples, find_pass
from opserve.passes.output_names import restore_output_names
from opserve.passes.verify import compare_on_samples, require_within

_MOST_SKIPS_REPORTED = 200


def apply_pass(
    name: str,
    graph: Graph,
    /,
    *,
    shapes: Mapping[str, Any] | None = None,
    verify: bool | float = False,
    samples: Samples | None = None,
    **options: Any,
) -> Graph:
    """The graph as a registered pass leaves it, with the pass's `report`. The original stays as it is.

    `verify` compares the two on sample inputs. As a number, it is the tolerance: the largest difference
    allowed, as a share of the largest output. `samples` are inputs of your own, for verifying and for a
    pass that has an option of that name.
    """
    return run_pass(find_pass(name), graph, options, shapes, verify, samples)[0]


def run_passes(
    graph: Graph,
    steps: Sequence[tuple[str, Mapping[str, Any]]],
    shapes: Mapping[str, Any],
    verify: bool | float,
    samples: Samples | None = None,
) -> tuple[Graph, list[dict[str, Any]]]:
    reports = []
    for chosen, options in [(find_pass(name), options) for name, options in steps]:
        graph, report = run_pass(chosen, graph, options, shapes, verify, samples)
        reports.append(report)
        remaining = {node.name for node in graph.nodes if node.is_variable}
        shapes = {name: shape for name, shape in shapes.items() if name in remaining}
    return graph, reports


def run_pass(
    chosen: CustomPass,
    graph: Graph,
    options: Mapping[str, Any],
    shapes: Mapping[str, Any] | None = None,
    verify: bool | float = False,
    samples: Samples | None = None,
) -> tuple[Graph, dict[str, Any]]:
    shapes = shapes or {}
    working = graph.copy()
    for parameters in working.args, working.aux:
        parameters.update({name: read_only(array) for name, array in parameters.items()})
    annotate(working.nodes, known_specs(working, shapes))
    heads = [(value, value.name) for value in working.outputs]
    try:
        working = chosen.edit(working, options, samples)
    except NotFound as error:  # an operator that the body named, not anything that the caller did
        raise PluginFailed(f"pass {chosen.name}: {error}") from error
    except OpserveError as error:
        raise error.at(f"pass {chosen.name}") from error.__cause__
    except Exception as error:
        if chosen.is_builtin:
            raise
        raise PluginFailed(f"pass {chosen.name}: {type(error).__name__}: {error}") from error
    try:
        result = _finished(working, heads if chosen.keeps_outputs else [], graph, shapes)
    except (InvalidInput, NotFound, TypeError, ValueError, AttributeError) as error:
        raise PluginFailed(f"pass {chosen.name} left a broken graph: {error}") from error

    skipped = list(dict.fromkeys(working.skipped))[:_MOST_SKIPS_REPORTED]
    report: dict[str, Any] = {
        "pass": chosen.name,
        "before": _census(graph),
        "after": _census(result),
        "skipped": [{"node": node, "reason": reason} for node, reason in skipped],
    }
    if verify is not None and verify is not False:
        report["verify"] = compare_on_samples(graph, result, shapes)
        if verify is not True:
            require_within(verify, report["verify"], f"pass {chosen.name}")
    result.report = report
    return result, report


def _finished(
    graph: Graph, heads: list[tuple[Value, str]], original: Graph, shapes: Mapping[str, Any]
) -> Graph:
    graph.outputs = list(graph.outputs)
    if not graph.outputs or not all(isinstance(value, Value) for value in graph.outputs):
        raise InvalidGraph("its outputs must be a list of one or more values")
    restore_output_names(graph, heads)
    result = graph.copy()  # which leaves behind all that the outputs no longer use
    nodes = result.nodes
    limits.check_count(len(nodes), "nodes")
    for node in nodes:
        if absent := result.absent_inputs(node):
            raise InvalidGraph(f"{node.place} lacks its input(s) {listed(absent)}")
    variables = Counter(node.name for node in nodes if node.is_variable)
    if twice := [name for name, count in variables.items() if count > 1]:
        raise InvalidGraph(f"several variables are named {listed(twice)}")
    kept = {name: as_host_array(array) for name, array in result.parameters().items() if name in variables}
    had = original.parameters()
    if lost := [name for name in variables if name in had and name not in kept]:
        raise InvalidGraph(f"the parameters {listed(lost)} are used but gone")
    attach_parameters(result, kept, list(result.aux))
    annotate(nodes, known_specs(result, {name: shapes[name] for name in shapes if name in variables}))
    return result


def _census(graph: Graph) -> dict[str, Any]:
    ops = Counter(node.shown_op for node in graph.nodes if not node.is_variable)
    arrays = graph.parameters().values()
    return {
        "nodes": ops.total(),
        "parameters": len(arrays),
        "parameter_bytes": sum(array.nbytes for array in arrays),
        "ops": dict(ops.most_common()),
    }
