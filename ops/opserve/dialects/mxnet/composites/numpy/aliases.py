"""The NumPy-style names that mean exactly what a classic operator does."""

from opserve.operators.registry import registry

# By prefix, the names whose rest is the classic operator's own.
_SAME_NAME = {
    "_np_": "repeat",
    "_npi_": "Custom abs arccos arccosh arcsin arcsinh arctan arctanh argsort cast cbrt ceil clip cos cosh "
    "degrees exp expand_dims expm1 fix floor gather_nd log log10 log1p log2 negative radians reciprocal rint "
    "sign sin sinh slice sort sqrt square stack swapaxes take tan tanh tile trunc",
    "_npi": "_hypot_scalar _linspace _maximum_scalar _minimum_scalar _mod_scalar _power_scalar "
    "_rmod_scalar _rnn_param_concat _rpower_scalar",
    "_npx_": "_image_normalize _image_to_tensor batch_dot cast erf erfinv gamma gammaln gather_nd "
    "log_softmax one_hot pick relu reshape_like shape_array sigmoid slice smooth_l1 softmax topk",
}
_RENAMED = {
    "_np_copy": "_copy",
    "_npi_absolute": "abs",
    "_npi_add_scalar": "_plus_scalar",
    "_npi_boolean_mask": "_contrib_boolean_mask",
    "_npi_hypot": "broadcast_hypot",
    "_npi_maximum": "broadcast_maximum",
    "_npi_minimum": "broadcast_minimum",
    "_npi_multiply_scalar": "_mul_scalar",
    "_npi_rsubtract_scalar": "_rminus_scalar",
    "_npi_subtract_scalar": "_minus_scalar",
    "_npx_activation": "Activation",
    "_npx_arange_like": "_contrib_arange_like",
    "_npx_batch_flatten": "Flatten",
    "_npx_batch_norm": "BatchNorm",
    "_npx_convolution": "Convolution",
    "_npx_deconvolution": "Deconvolution",
    "_npx_dropout": "Dropout",
    "_npx_embedding": "Embedding",
    "_npx_fully_connected": "FullyConnected",
    "_npx_layer_norm": "LayerNorm",
    "_npx_leaky_relu": "LeakyReLU",
    "_npx_multibox_detection": "_contrib_MultiBoxDetection",
    "_npx_multibox_prior": "_contrib_MultiBoxPrior",
    "_npx_multibox_target": "_contrib_MultiBoxTarget",
    "_npx_pooling": "Pooling",
    "_npx_rnn": "RNN",
    "_npx_roi_pooling": "ROIPooling",
    "_npx_sequence_mask": "SequenceMask",
}
ALIASES = {prefix + name: name for prefix, names in _SAME_NAME.items() for name in names.split()} | _RENAMED

for _alias, _name in ALIASES.items():
    registry.add_builtin(registry.builtins[_name], [_alias])
