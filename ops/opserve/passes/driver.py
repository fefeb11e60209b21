"""Running a pass: on a private copy, pruned and checked afterwards, with a report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from opserve.base.arrays import Array, read_only
from opserve.base.bare import as_host_array
from opserve.base.errors import (
    InvalidGraph,
    InvalidInput,
    NotFound,
    OpserveError,
    PluginFailed,
    ShapeMismatch,
    excerpt,
    unknown_name,
)
from opserve.base.limits import limits
from opserve.composites.subgraphs import variable_names
from opserve.execution.interpreter import Interpreter
from opserve.graph.graph import Graph
from opserve.graph.inference import annotate
from opserve.graph.interface import known_specs, listed
from opserve.graph.nodes import Value, with_inner
from opserve.graph.parameters import attach_parameters
from opserve.graph.runner import GraphRunner
from opserve.passes.custom import CustomPass, Samples, find_pass
from opserve.passes.known import enforced_specs
from opserve.passes.output_names import restore_output_names
from opserve.passes.verify import verify_pass
from opserve.wire.calling import named_tensors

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

    `verify` compares the two on random inputs. As a number, it is the tolerance: the largest difference
    allowed in an output, as a share of that output's largest value. `samples` are inputs of your own, for
    verifying and for a pass that has an option of that name.
    """
    return run_pass(find_pass(name), graph, options, shapes, verify, samples)[0]


def run_passes(
    graph: Graph,
    steps: Sequence[tuple[str, Mapping[str, Any]]],
    shapes: Mapping[str, Any],
    verify: bool | float,
    samples: Samples | None = None,
) -> tuple[Graph, list[dict[str, Any]]]:
    reports, samples = [], _settled(graph, samples)
    for chosen, options in [(find_pass(name), options) for name, options in steps]:
        graph, report = run_pass(chosen, graph, options, shapes, verify, samples)
        reports.append(report)
        remaining = {node.name for node in graph.nodes if node.is_variable}
        shapes = {name: shape for name, shape in shapes.items() if name in remaining}
        samples = [{name: x for name, x in sample.items() if name in remaining} for sample in samples]
    return graph, reports


def run_pass(
    chosen: CustomPass,
    graph: Graph,
    options: Mapping[str, Any],
    shapes: Mapping[str, Any] | None = None,
    verify: bool | float = False,
    samples: Samples | None = None,
) -> tuple[Graph, dict[str, Any]]:
    shapes, samples, tolerance = shapes or {}, _settled(graph, samples), _tolerance(verify)
    working = _with_own_bodies(graph)
    bodies = {body: _outline(body) for node in working.nodes for body in node.subgraphs.values()}
    for parameters in working.args, working.aux:
        parameters.update({name: read_only(array) for name, array in parameters.items()})
    _annotate(working, shapes)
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
        unentered = _unentered(working, bodies) if chosen.keeps_outputs else []
        result = _finished(working, heads if chosen.keeps_outputs else [], graph, shapes)
    except (InvalidInput, NotFound, TypeError, ValueError, AttributeError) as error:
        raise PluginFailed(f"pass {chosen.name} left a broken graph: {error}") from error

    report: dict[str, Any] = {"pass": chosen.name, "before": _census(graph), "after": _census(result)}
    unseen: list[tuple[str, str]] = []
    if (is_asked := verify is True or tolerance is not None) or chosen.is_lossy:
        try:
            report["verify"], unseen = verify_pass(graph, result, shapes, samples, tolerance, chosen.is_lossy)
        except OpserveError as error:
            if is_asked:
                raise error.at(f"pass {chosen.name}") from error.__cause__
            unseen = [(listed(result.output_names), f"its error wasn't measured: {error}")]
    skipped = list(dict.fromkeys([*unseen, *unentered, *working.skipped]))[:_MOST_SKIPS_REPORTED]
    report["skipped"] = [{"node": node, "reason": reason} for node, reason in skipped]
    result.report = report
    return result, report


def _tolerance(verify: bool | float | None) -> float | None:
    if verify is None or isinstance(verify, bool):
        return None
    if not (isinstance(verify, Real) and verify >= 0):
        raise InvalidInput(f"verify must be true, false or a tolerance of at least 0, got {excerpt(verify)}")
    return verify


def _settled(graph: Graph, samples: Samples | None) -> list[dict[str, Array]]:
    """The samples as read-only arrays, with the dtypes that a call would give to bare numbers."""
    if samples is None:
        return []
    if not isinstance(samples, list | tuple) or not all(isinstance(x, Mapping) for x in samples):
        raise InvalidInput(f"samples must be a list of {{input name: array}}, got {excerpt(samples)}")
    runner = GraphRunner(graph, Interpreter())
    known = {*runner.variables, *graph.declared_inputs}
    for place, sample in enumerate(samples):
        if strays := [name for name in sample if name not in known]:
            raise InvalidInput(f"samples[{place}]: {unknown_name('input', str(strays[0]), known)}")
    return [{k: read_only(x) for k, x in runner.settled(named_tensors(x)).items()} for x in samples]


def _annotate(graph: Graph, shapes: Mapping[str, Any]) -> None:
    given = known_specs(graph, shapes)
    try:
        annotate(graph.nodes, given)
    except ShapeMismatch:  # a file may have one name for axes that must differ
        annotate(graph.nodes, enforced_specs(graph) | given)


def _with_own_bodies(graph: Graph) -> Graph:
    """A copy that shares not even the bodies of its branches and loops."""
    twin = graph.copy()
    for node in twin.nodes:
        node.kwargs |= {name: _with_own_bodies(body) for name, body in node.subgraphs.items()}
    return twin


def _outline(body: Graph) -> tuple[list[str], list[Any]]:
    """A body's variables, and enough of the rest to tell whether it has been edited."""
    parts = [(node.op, dict(node.kwargs), node.inputs) for node in with_inner(body.nodes)]
    return variable_names(body), [*body.outputs, *parts]


def _unentered(graph: Graph, bodies: Mapping[Graph, tuple[list[str], list[Any]]]) -> list[tuple[str, str]]:
    """Lines for the report on the bodies that are as they were, given the outline that each had."""
    lines = []
    for node in graph.nodes:
        outlines = {name: (bodies[x], _outline(x)) for name, x in node.subgraphs.items() if x in bodies}
        if names := [name for name, (old, new) in outlines.items() if old == new]:
            lines.append((node.name, f"the pass changed nothing inside its {' and '.join(names)}"))
        if "captures" not in node.kwargs and any(old[0] != new[0] for old, new in outlines.values()):
            raise InvalidGraph(
                f"{node.place} binds its body's variables by position, and their order changed"
            )
    return lines


def _finished(
    graph: Graph, heads: list[tuple[Value, str]], original: Graph, shapes: Mapping[str, Any]
) -> Graph:
    graph.outputs = list(graph.outputs)
    if not graph.outputs or not all(isinstance(value, Value) for value in graph.outputs):
        raise InvalidGraph("its outputs must be a list of one or more values")
    restore_output_names(graph, heads)
    result = _with_own_bodies(graph)  # which leaves behind all that the outputs no longer use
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
    _annotate(result, {name: shapes[name] for name in shapes if name in variables})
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
