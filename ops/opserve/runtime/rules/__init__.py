"""Which kernel stands in for which operator. A rule returns False to leave a step to its reference."""

from collections.abc import Callable

from opserve.graph.steps import Backward, Forward, Step
from opserve.runtime.lowering import Lowering
from opserve.runtime.planner import RESHAPES, VIEWS
from opserve.runtime.rules import layers, layout, pointwise, sequences, training

_FORWARD: dict[str, Callable[[Lowering, Forward], bool]] = {
    "Convolution": lambda plan, step: layers.convolution(plan, step) or training.convolution(plan, step),
    "Deconvolution": layers.deconvolution,
    "FullyConnected": layers.fully_connected,
    "Pooling": layers.pooling,
    "_contrib_AdaptiveAvgPooling2D": layers.adaptive_pooling,
    "Concat": layout.concat,
    "Pad": layout.pad,
    "UpSampling": layout.upsampling,
    **dict.fromkeys(RESHAPES, layout.reshape),
    **dict.fromkeys(VIEWS, layout.view_of_input),
    "sum": pointwise.short_sum,
    "softmax": sequences.softmax,
    "LayerNorm": sequences.layer_norm,
    "RNN": sequences.rnn,
    "_contrib_interleaved_matmul_selfatt_qk": sequences.attention_scores,
    "_contrib_interleaved_matmul_selfatt_valatt": sequences.attention_values,
}


def lower(plan: Lowering, step: Step) -> bool:
    if isinstance(step, Backward):
        return step.op == "Convolution" and training.convolution_gradients(plan, step)
    if not isinstance(step, Forward) or step.changes_state:
        return False
    return _FORWARD.get(step.op, pointwise.elementwise)(plan, step)
