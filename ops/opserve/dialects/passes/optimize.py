"""The usual passes for inference, in an order in which each opens work for the next."""

from opserve.dialects.passes.fold_batchnorm import fold_batchnorm
from opserve.dialects.passes.join_layers import join_layers
from opserve.dialects.passes.simplify import simplify
from opserve.dialects.passes.strip_training import strip_training
from opserve.graph.graph import Graph
from opserve.passes.custom import builtin_pass
from opserve.passes.eliminate_common_subexpressions import eliminate_common_subexpressions
from opserve.passes.fold_constants import fold_constants

# Folding comes before merging: two layers that were merged could no longer each absorb a BatchNorm.
_ORDER = (strip_training, simplify, fold_constants, fold_batchnorm, eliminate_common_subexpressions)
# Exporters spell a Pad's widths and a layer's numbers as arithmetic, which is constants only by now.
_THEN_FOR_ONNX = (simplify, join_layers, fold_batchnorm, eliminate_common_subexpressions)


@builtin_pass
def optimize(graph: Graph) -> None:
    """Prepare a graph for inference. MXNet's graph stays one that MXNet loads, and ONNX's stays ONNX.

    It runs strip_training, simplify, fold_constants, fold_batchnorm and eliminate_common_subexpressions and,
    for ONNX, join_layers.
    """
    is_onnx = any(node.op.startswith("onnx::") for node in graph.nodes)
    for step in _ORDER + (_THEN_FOR_ONNX if is_onnx else ()):
        step.edit(graph, {})
