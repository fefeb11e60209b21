"""Layers with weights of 8 or 4 bits, spelled in standard ONNX operators."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from opserve.base.arrays import FLOAT32, Array
from opserve.base.errors import InvalidInput, OpserveError, unknown_name
from opserve.dialects.onnx.operators.packing import PACKED_CONSTANT
from opserve.execution.interpreter import Interpreter
from opserve.graph.graph import Graph
from opserve.graph.nodes import Node, Value
from opserve.graph.runner import GraphRunner
from opserve.operators.own import WEIGHT_ROLES
from opserve.passes.custom import Samples, builtin_pass
from opserve.passes.fold_constants import fold_constants
from opserve.primitives.layers.windows import is_channels_last

_OPSET, _OPSET_OF_BLOCKS = 13, 21
_FLOAT, _INT4 = 1, 22  # as ONNX numbers them
_LARGEST_CODE = 127  # of a weight
_CONVOLUTIONS, _DENSE = ("onnx::Conv", "Convolution"), ("onnx::MatMul", "onnx::Gemm", "FullyConnected")
_OTHER_LAYERS = ("onnx::ConvTranspose", "onnx::LSTM", "onnx::GRU", "onnx::RNN", "onnx::Einsum")
_SUMS = ("onnx::Add", "elemwise_add")
_LEAST_TABLE = 1 << 12  # elements; a smaller one saves nothing worth its error
_HEADROOM = 1.5  # for rows beyond the samples' range, since clipping their outliers does much harm
_WIDEST_RATIO = 64  # a channel that was smaller on the samples may not be so on other data
_COARSEST = 0.5  # a code's step, as a share of a usual value
_FAR_CODES = (8, 8.5, 9, 7.5, 7)  # for a block's largest weight. Clipping it a little often serves the rest.


class _Layer(NamedTuple):
    node: Node
    weight: Array
    axis: int  # of the weight's filters

    @property
    def is_dense(self) -> bool:
        return self.node.op in _DENSE

    @property
    def data_axis(self) -> int | None:
        """That of the channels which it sums, if it is the first after the batch or the last."""
        kwargs = self.node.kwargs
        if kwargs.get("transA") or kwargs.get("flatten") or is_channels_last(kwargs.get("layout")):
            return None
        return -1 if self.is_dense else 1

    @property
    def by_group(self) -> Array:
        """The weight as (groups, filters, channels, taps)."""
        weight, kwargs = self.weight.T if self.axis else self.weight, self.node.kwargs
        groups = kwargs.get("group") or kwargs.get("num_group") or 1
        return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)

    def times(self, factors: Array) -> "_Layer":
        """With a factor for each channel in its weight."""
        grouped = self.by_group
        scaled = grouped * (factors.reshape(len(grouped), 1, -1, 1) if factors.ndim else factors)
        return self._replace(weight=scaled[0, ..., 0].T if self.axis else scaled.reshape(self.weight.shape))


@builtin_pass
def quantize(
    graph: Graph,
    *,
    to: Literal["int8", "int4"] = "int8",
    block_size: int = 32,
    exclude: tuple[str, ...] = (),
    samples: Samples = (),
) -> None:
    """Give convolutions, dense layers and embeddings weights of 8 bits, or dense layers weights of 4.

    With `samples`, int8 is calibrated on them; without, activations are scaled at run time. Int4 is weights
    alone, in blocks of `block_size`. `exclude` names nodes to leave alone.
    """
    if block_size < 16 or block_size & (block_size - 1):
        raise InvalidInput(f"block_size must be a power of two from 16 on, got {block_size}")
    names = {node.name for node in graph.nodes}
    if strays := [name for name in exclude if name not in names]:
        raise InvalidInput(f"exclude: {unknown_name('node', strays[0], names)}")
    noted = [*graph.skipped]
    fold_constants.edit(graph, {})  # exporters leave weights behind a Transpose or an Identity
    graph.skipped = noted
    by_data: dict[Value, list[_Layer]] = defaultdict(list)
    for layer in _layers(graph, to, exclude):
        by_data[layer.node.inputs[0]].append(layer)
    seen = _observed(graph, by_data, samples) if to == "int8" and samples and by_data else {}
    for data, layers in by_data.items():
        if to == "int4":
            for layer in layers:
                _set_weight(layer, _in_blocks(graph, layer, block_size))
        elif samples:
            _calibrated(graph, layers, *seen[data])
        else:
            _scaled_at_run_time(graph, layers)
    for node in graph.nodes:
        if node.op == "onnx::Gather" and node.name not in exclude:
            _quantize_table(graph, node)


quantize.is_lossy = True


def _layers(graph: Graph, to: str, exclude: Sequence[str]) -> Iterator[_Layer]:
    for node in graph.nodes:
        if node.op in _CONVOLUTIONS + _DENSE:
            weight = graph.constant(node.inputs[1])
            reason = "it is excluded" if node.name in exclude else _obstacle(node, weight, to)
            if reason is None:
                is_by_column = node.op in ("onnx::MatMul", "onnx::Gemm") and not node.kwargs.get("transB")
                yield _Layer(node, weight, int(is_by_column))
            else:
                graph.skipped.append((node.name, reason))
        elif _is_another_layer(graph, node):
            graph.skipped.append((node.name, f"it has no quantized form of {node.shown_op}"))


def _obstacle(node: Node, weight: Array, to: str) -> str | None:
    if weight is None:
        is_done = node.inputs[1].node.op == "onnx::DequantizeLinear"
        return "it is quantized already" if is_done else "its second operand isn't a constant"
    if weight.dtype != FLOAT32:
        return f"its weights are {weight.dtype}, not float32"
    if not weight.size or not np.isfinite(weight).all():
        return "its weights are empty, or not all finite"
    if node.op in _DENSE:
        return None if weight.ndim == 2 else "its weights aren't one matrix"
    return "int4 is for dense layers" if to == "int4" else None


def _is_another_layer(graph: Graph, node: Node) -> bool:
    may_be_one = node.op in _OTHER_LAYERS or node.op.startswith("com.microsoft::")
    weights = (graph.constant(x) for role, x in node.roles() if may_be_one or role in WEIGHT_ROLES)
    return any(x is not None and x.ndim > 1 and x.dtype.kind == "f" for x in weights)


def _add(graph: Graph, op_type: str, *inputs: Any, opset: int = _OPSET, **attributes: Any) -> Any:
    """An input that is an array becomes a parameter."""
    values = [
        x if isinstance(x, Value) else graph.alloc_arg(f"{op_type}_{at}", x) for at, x in enumerate(inputs)
    ]
    return graph.add(f"onnx::{op_type}", *values, opset=opset, **attributes)


def _set_weight(layer: _Layer, weight: Value) -> None:
    data, _, *rest = layer.node.inputs
    layer.node.inputs = [data, weight, *rest]


def _named_after(graph: Graph, weight: Value, codes: Array) -> Value:
    return graph.alloc_arg(f"{weight.name}_codes", np.ascontiguousarray(codes))


def _bytes_and_scales(weight: Array, axis: int) -> tuple[Array, Array]:
    """Signed bytes, with a scale for each index along the axis."""
    largest = abs(weight).max(tuple(x for x in range(weight.ndim) if x != axis), keepdims=True)
    scales = np.maximum(largest / _LARGEST_CODE, np.finfo(FLOAT32).tiny)
    return np.rint(weight / scales).astype("int8"), scales.ravel()


def _read_codes(graph: Graph, layer: _Layer, data: Value) -> None:
    """The layer stays, and both its operands come from DequantizeLinear."""
    codes, scales = _bytes_and_scales(layer.weight, layer.axis)
    inputs = _named_after(graph, layer.node.inputs[1], codes), scales, np.zeros(len(scales), "int8")
    layer.node.inputs = [
        data,
        _add(graph, "DequantizeLinear", *inputs, axis=layer.axis),
        *layer.node.inputs[2:],
    ]


class _Seen(NamedTuple):
    """What a value has been on the samples, 0 included. By channel, if its layers agree on what that is."""

    low: Array = np.float32(0)
    high: Array = np.float32(0)
    size: Array = np.float32(0)  # on average


def _observed(graph: Graph, by_data: dict[Value, list[_Layer]], samples: Samples) -> dict[Value, _Seen]:
    probe = graph.copy()
    twins = dict(zip(graph.nodes, probe.nodes, strict=True))
    probe.outputs = [twins[x.node].outputs[x.index] for x in by_data]
    runner, seen = GraphRunner(probe, Interpreter()), dict.fromkeys(by_data, _Seen())
    for number, sample in enumerate(samples):
        inputs = {name: x for name, x in sample.items() if name in runner.variables}
        try:
            arrays = runner.execute(inputs).outputs
        except OpserveError as error:
            raise error.at(f"samples[{number}]") from None
        for (value, layers), x in zip(by_data.items(), arrays, strict=True):
            kept = {layer.data_axis and layer.data_axis % x.ndim for layer in layers}
            axes = tuple(axis for axis in range(x.ndim) if kept != {axis})
            if x.size:
                low, high, size = seen[value]
                size = size + abs(x).mean(axes) / len(samples)
                seen[value] = _Seen(np.minimum(low, x.min(axes)), np.maximum(high, x.max(axes)), size)
    return seen


def _calibrated(graph: Graph, layers: list[_Layer], low: Array, high: Array, size: Array) -> None:
    if not (np.isfinite(high - low).all() and (high > low).any()):
        graph.skipped += [(x.node.name, "on the samples its data is all zero, or not finite") for x in layers]
        return
    original, is_dense, factors = layers[0].node.inputs[0], layers[0].is_dense, np.ones((), FLOAT32)
    if low.ndim:
        # A few channels are often far larger than the rest. The weights take over half of that difference.
        weights = np.max([abs(x.by_group).max((1, 3)).ravel() for x in layers], 0)
        sizes = (np.maximum(x, x.max() / _WIDEST_RATIO or 1) for x in (np.maximum(high, -low), weights))
        factors = np.sqrt(np.divide(*sizes))
    low, high = (low / factors).min(), (high / factors).max()
    step = (high - low) / 255 * (_HEADROOM if is_dense else 1)
    if is_dense and step > _COARSEST * np.mean(size / factors):
        reason = "no one scale suits its data, so each row gets one at run time"
        graph.skipped += [(x.node.name, reason) for x in layers]
        _scaled_at_run_time(graph, layers)
        return
    scale = graph.alloc_arg(f"{original.name}_scale", np.array(step, FLOAT32))
    zero = graph.alloc_arg(f"{original.name}_zero", np.array(np.rint(255 * low / (low - high)), "uint8"))
    sums = [node for node in original.consumers if node.op in _SUMS and not is_dense]
    spread = factors.reshape(-1, *[1] * (layers[0].weight.ndim - 2)) if factors.ndim else factors
    codes = _add(graph, "QuantizeLinear", _add(graph, "Mul", original, 1 / spread), scale, zero)
    rounded = _add(graph, "DequantizeLinear", codes, scale, zero)
    for layer in layers:
        _read_codes(graph, layer.times(factors), rounded)
    for node in sums:  # a residual reads the codes too, so that no floats are stored between convolutions
        node.rewire(original, _add(graph, "Mul", rounded, spread))


def _scaled_at_run_time(graph: Graph, layers: list[_Layer]) -> None:
    """A product's rows each get a scale, which is more exact than one for all, and keeps them apart."""
    data = layers[0].node.inputs[0]
    low, high = (_add(graph, op, data, axes=(-1,)) for op in ("ReduceMin", "ReduceMax"))
    steps = _add(graph, "Div", _add(graph, "Sub", high, low), np.float32(255))
    steps = _add(graph, "Max", steps, np.finfo(FLOAT32).tiny)
    rows = _add(
        graph, "QuantizeLinear", _add(graph, "Div", _add(graph, "Sub", data, low), steps), np.float32(1)
    )
    whole = _add(graph, "DequantizeLinear", *_add(graph, "DynamicQuantizeLinear", data, output_count=3))
    for layer in layers:
        node = layer.node
        if layer.data_axis != -1 or node.kwargs.get("alpha", 1) != 1 or node.kwargs.get("beta", 1) != 1:
            _read_codes(graph, layer, whole)
            continue
        weight = layer.weight if layer.axis else layer.weight.T
        codes, scales = _bytes_and_scales(weight, 1)
        sums = _add(graph, "MatMulInteger", rows, _named_after(graph, node.inputs[1], codes))
        result = _add(graph, "Mul", _add(graph, "Mul", _add(graph, "Cast", sums, to=_FLOAT), scales), steps)
        result = _add(graph, "Add", result, _add(graph, "Mul", low, codes.sum(0, dtype=FLOAT32) * scales))
        graph.replace(
            node.outputs[0], _add(graph, "Add", result, node.inputs[2]) if node.inputs[2:] else result
        )


def _in_blocks(graph: Graph, layer: _Layer, size: int) -> Value:
    """Each block gets the one of a few scales that serves it best. Its largest weight is the code -8."""
    by_filter = layer.weight.T if layer.axis else layer.weight
    filters, depth = by_filter.shape
    blocks = np.pad(by_filter, [(0, 0), (0, -depth % size)]).reshape(filters, -1, size)
    farthest = np.take_along_axis(blocks, abs(blocks).argmax(-1)[..., None], -1)

    def codes_for(scales: Array) -> Array:
        return np.rint(blocks / np.where(scales, scales, 1)).clip(-8, 7)

    choices = np.array([farthest / -code for code in _FAR_CODES])
    errors = [np.square(codes_for(x) * x - blocks).sum(-1, keepdims=True) for x in choices]
    scales = np.take_along_axis(choices, np.argmin(errors, 0)[None], 0)[0]
    codes, scales = codes_for(scales).reshape(filters, -1)[:, :depth].astype("int8"), scales[..., 0]
    codes, scales = (codes.T, scales.T.copy()) if layer.axis else (codes, scales)
    halves = np.pad(codes.ravel(), (0, codes.size % 2)).view("uint8") & 15
    packed = _named_after(graph, layer.node.inputs[1], halves[::2] | halves[1::2] << 4)
    constant = graph.add(PACKED_CONSTANT, packed, data_type=_INT4, dims=codes.shape, opset=_OPSET_OF_BLOCKS)
    blocking = {"axis": 1 - layer.axis, "block_size": size}
    return _add(graph, "DequantizeLinear", constant, scales, opset=_OPSET_OF_BLOCKS, **blocking)  # type: ignore[no-any-return]


def _quantize_table(graph: Graph, node: Node) -> None:
    """An embedding has 8 bits either way. Only the rows that are looked up are converted."""
    (source, indices), table = node.inputs, graph.constant(node.inputs[0])
    if table is None or table.dtype != FLOAT32 or table.ndim != 2 or table.size < _LEAST_TABLE:
        return
    if node.kwargs["axis"] != 0 or not np.isfinite(table).all():
        graph.skipped.append((node.name, "it gathers columns, or its table isn't all finite"))
        return
    codes, scales = _bytes_and_scales(table, 0)
    rows = _add(graph, "Cast", _add(graph, "Gather", _named_after(graph, source, codes), indices), to=_FLOAT)
    graph.replace(node.outputs[0], _add(graph, "Mul", rows, _add(graph, "Gather", scales[:, None], indices)))
