"""Calling the built-in operators on NumPy's arrays, with arguments as `mx.nd` takes them."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput, OpserveError
from opserve.mxnet.base import MXNetError
from opserve.operators.base import Operator
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.operators.resources import MAX_SEED

is_training = ContextVar("is_training", default=False)  # a custom operator's mode holds for what it calls
stream = np.random.RandomState()  # MXNet's own, apart from NumPy's

# Where an input is optional: how many positions the inputs take, whether or not they are given.
_INPUT_POSITIONS = {
    **dict.fromkeys(["softmax", "LeakyReLU", "SequenceLast", "SequenceMask", "SequenceReverse"], 2),
    **dict.fromkeys(["FullyConnected", "Convolution", "Deconvolution", "_contrib_DeformablePSROIPooling"], 3),
    **dict.fromkeys(["CTCLoss", "_contrib_DeformableConvolution"], 4),
    **dict.fromkeys(["RNN", "_contrib_ModulatedDeformableConvolution"], 5),
}
# The kwargs that may come by position, where MXNet's order isn't the built-in's.
_KWARG_ORDER = {
    "BatchNorm": "eps momentum fix_gamma use_global_stats output_mean_var axis cudnn_off",
    "Convolution": "kernel stride dilate pad num_filter num_group workspace no_bias",
    "Deconvolution": "kernel stride dilate pad adj target_shape num_filter num_group workspace no_bias",
    "LRN": "alpha beta knorm nsize",
    "Pooling": "kernel pool_type global_pool cudnn_off pooling_convention stride pad p_value",
    "_arange": "start stop step repeat infer_range ctx dtype",
    "_contrib_DeformableConvolution": "kernel stride dilate pad num_filter num_group num_deformable_group",
    "_contrib_ModulatedDeformableConvolution": "kernel stride dilate pad num_filter num_group",
    "_contrib_arange_like": "start step repeat ctx axis",
    "_eye": "N M k ctx dtype",
    "_full": "shape ctx dtype value",
    "_ones": "shape ctx dtype",
    "_random_normal": "loc scale shape ctx dtype",
    "_random_uniform": "low high shape ctx dtype",
    "_zeros": "shape ctx dtype",
}


def call_builtin(
    op: str, arrays: Sequence[Array], named: Mapping[str, Array], kwargs: Mapping[str, Any]
) -> list[Array]:
    """The results, as arrays of their own. Inputs come in order, and then by name."""
    operator = registry.builtins[op]
    try:
        count = len(arrays) + len(named)
        call = Call(operator, _stated(operator, kwargs), is_train=is_training.get(), input_count=count)
        roles = [role for role in call.inputs[len(arrays) :] if role in named]
        if unknown := named.keys() - roles:
            raise TypeError(f"{op} has no input {min(unknown)!r}")
        seed = int(stream.randint(MAX_SEED, dtype="int64")) if call.is_random else None
        return [x.copy() for x in call.forward([*arrays, *(named[role] for role in roles)], seed).outputs]
    except OpserveError as error:
        raise MXNetError(str(error)) from error  # the plugin's mistake, not its caller's


def positional_kwargs(op: str, input_count: int, values: Sequence[Any]) -> dict[str, Any]:
    """The values that follow the inputs, by name."""
    if not values:
        return {}
    operator = registry.builtins[op]
    absent = max(_INPUT_POSITIONS.get(operator.name, 0) - input_count, 0)
    if any(value is not None for value in values[:absent]):
        raise TypeError(f"{op} takes an NDArray or None as argument {input_count + 1}; give kwargs by name")
    names = _KWARG_ORDER.get(operator.name, "").split() or [x.name for x in operator.list_kwargs() or ()]
    if len(values[absent:]) > len(names):
        raise TypeError(f"{op} takes at most {len(names)} kwarg(s) by position ({', '.join(names)})")
    return dict(zip(names, values[absent:], strict=False))


def _stated(operator: Operator, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """None is a value for a kwarg that can take it, as `axis` in `sort`. Else it leaves the kwarg out."""
    stated = {key: value for key, value in kwargs.items() if value is not None and key != "ctx"}
    for kwarg in operator.list_kwargs() or ():
        if kwarg.name in kwargs and kwargs[kwarg.name] is None:
            try:
                kwarg.parse("None")
            except InvalidInput:
                continue
            stated[kwarg.name] = "None"
    for key, value in stated.items():
        if isinstance(value, type | np.dtype):
            stated[key] = np.dtype(value).name
    return stated
