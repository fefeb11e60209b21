"""Which kernel stands in for which operator. A rule returns False to leave a step to its reference."""

from collections.abc import Callable

from opserve.program.form import Step
from opserve.runtime.loops import REDUCTIONS
from opserve.runtime.lowering import Lowering
from opserve.runtime.rules import (
    attention,
    factors,
    filters,
    indexing,
    layers,
    layout,
    pointwise,
    products,
    quantized,
    reductions,
    resampling,
    sequences,
    statistics,
    training,
    trees,
)

_IN_FLOAT32: dict[str, Callable[[Lowering, Step], bool]] = {
    "Convolution": lambda plan, step: layers.convolution(plan, step) or training.convolution(plan, step),
    "Deconvolution": layers.deconvolution,
    "FullyConnected": layers.fully_connected,
    "Pooling": lambda plan, step: quantized.max_pooling(plan, step) or resampling.pooling(plan, step),
    "_contrib_AdaptiveAvgPooling2D": resampling.adaptive_pooling,
    "_contrib_BilinearResize2D": resampling.bilinear_resize,
    "InstanceNorm": statistics.instance_norm,
    "BatchNorm": lambda plan, step: statistics.batch_norm(plan, step) or pointwise.elementwise(plan, step),
    "Pad": layout.pad,
    "UpSampling": layout.upsampling,
    "sum": pointwise.short_sum,
    "softmax": sequences.softmax,
    "LayerNorm": sequences.layer_norm,
    "RNN": sequences.rnn,
    "_contrib_interleaved_matmul_selfatt_qk": sequences.attention_scores,
    "_contrib_interleaved_matmul_selfatt_valatt": sequences.attention_values,
    "Convolution::backward": training.convolution_gradients,
    "BatchNorm::backward": statistics.batch_norm_gradients,
    "Pooling::backward": resampling.pooling_gradient,
}
_FOR_ANY_DTYPE: dict[str, Callable[[Lowering, Step], bool]] = {
    "Concat": layout.concat,
    "np::sizes": pointwise.sizes,
    "np::arange": pointwise.arange,
    "np::windows": layout.windows,
    "np::broadcast_to": layout.broadcast,
    "np::update_slice": layout.update_slice,
    "np::gather": indexing.gather,
    "np::scatter": indexing.scatter,
    "np::searchsorted": indexing.search,
    "np::checked": layout.checked,
    "np::convolve": filters.convolve,
    "np::lfilter": filters.recursive_filter,
    **dict.fromkeys(factors.WITHOUT_VECTORS, factors.without_vectors),
    "np::cumsum": reductions.running_sum,
    "np::overlap_add": reductions.overlap_add,
    "np::integer_product": quantized.integer_product,
    "np::integer_convolution": quantized.integer_convolution,
    "np::block_product": quantized.block_product,
    "np::trees": trees.trees,
    "np::matmul": lambda plan, step: attention.attention(plan, step) or products.matmul(plan, step),
    **dict.fromkeys(REDUCTIONS, reductions.reduction),
}
_BY_MOVE = {"reshape": layout.reshape, "view": layout.view_of_input}


def lower(plan: Lowering, step: Step) -> bool:
    if step.op in _IN_FLOAT32:
        return plan.suits_kernels(step) and _IN_FLOAT32[step.op](plan, step)
    rule = _FOR_ANY_DTYPE.get(step.op) or _BY_MOVE.get(step.call.traits.moves or "", pointwise.elementwise)
    return rule(plan, step)
