"""Nodes that matter only in training become what they compute in inference."""

from functools import cache, partial

from opserve.graph.graph import Graph
from opserve.passes.custom import builtin_pass
from opserve.passes.known import Known
from opserve.passes.pattern import Pattern, replace_node


@builtin_pass
def strip_training(graph: Graph) -> None:
    """Remove Dropout and BlockGrad, and turn loss heads into their activations, which drops the labels."""
    for match in Pattern("Dropout", "x").find(graph):
        if match.node.kwargs["mode"] == "always":
            match.skip("it drops in inference too")
        else:
            match.replace(match["x"])
    for match in Pattern("onnx::Dropout", "x").find(graph):
        mode = dict(match.node.roles()).get("training_mode")
        is_on = mode is not None and (graph.constant(mode) is None or graph.constant(mode))
        if is_on or any(map(graph.is_used, match.node.outputs[1:])):
            match.skip("its training_mode may be on, or its mask is used")
        else:
            match.replace(match["x"])
    for node in graph.nodes:
        if node.traits.training_only:
            replace_node(graph, node, node.inputs[:1])
    for match in Pattern("LogisticRegressionOutput", "x").find(graph):
        match.replace(graph.add("sigmoid", match["x"]))
    known = cache(partial(Known, graph))
    for match in Pattern("SoftmaxOutput", "x").find(graph):
        if match.node.kwargs["multi_output"]:
            match.replace(graph.add("softmax", match["x"], axis=1))
        elif match.node.kwargs["preserve_shape"] or known().rank(match["x"]) == 2:
            match.replace(graph.add("softmax", match["x"], axis=-1))
        else:  # over all axes but the first
            flat = graph.add("softmax", graph.add("Flatten", match["x"]))
            match.replace(graph.add("reshape_like", flat, match["x"]))
