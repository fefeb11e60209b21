"""Losses. A head's forward gives the prediction, and its backward the gradient of a loss never computed."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, Unpack

import numpy as np

from opserve.base.arrays import Array, Namespace, namespace, special, widened
from opserve.base.errors import ShapeMismatch
from opserve.composites.derived import derived
from opserve.operators.builtin import Options
from opserve.operators.own import Traits
from opserve.operators.shapes import Shape, product, require_rank, same, show
from opserve.primitives.layers.softmax import log_probabilities, probabilities
from opserve.primitives.positions import checked

_Normalization: TypeAlias = Literal["null", "batch", "valid"]


def _by_class(data: Array, mode: str) -> Array:
    """As (samples, classes, places). Classes are the `channel`, the `last` axis or the whole `instance`."""
    first, stop = {"channel": (1, 2), "last": (data.ndim - 1, data.ndim), "instance": (1, data.ndim)}[mode]
    return data.reshape(
        [math.prod(part) for part in (data.shape[:first], data.shape[first:stop], data.shape[stop:])]
    )


def _one_hot(label: Array, scores: Array) -> Array:
    """Where (samples, classes, places) scores are their label's. A label that is no class marks none."""
    samples, classes, places = scores.shape
    labels = label.astype("int64").reshape(samples, 1, places)
    return labels == namespace(label).arange(classes).reshape(classes, 1)


def _class_mode(multi_output: bool, preserve_shape: bool) -> str:
    if multi_output:
        return "channel"
    return "last" if preserve_shape else "instance"


def _softmax_tangent(tangent: Array, output: Array, *, multi_output: bool, preserve_shape: bool) -> Array:
    mode = _class_mode(multi_output, preserve_shape)
    moves, shares = (widened(_by_class(x, mode)) for x in (tangent, output))
    return (shares * (moves - (shares * moves).sum(1, keepdims=True))).reshape(output.shape)


@derived(
    "SoftmaxOutput",
    aliases=["Softmax"],
    labels=["label"],
    head_tangent=_softmax_tangent,
    differs="`out_grad=True` multiplies by the incoming gradient, as documented. Above two dimensions, a "
    "softmax over each whole sample takes a label per sample, and its backward refuses more.",
)
def softmax_output(
    data: Array,
    label: Array,
    *,
    grad_scale: float = 1.0,
    ignore_label: float = -1.0,
    multi_output: bool = False,
    use_ignore: bool = False,
    preserve_shape: bool = False,
    normalization: _Normalization = "null",
    out_grad: bool = False,
    smooth_alpha: float = 0.0,
) -> Array:
    """Softmax, whose backward is the gradient of the cross-entropy with `label`.

    The softmax is over each whole sample, over axis 1 with `multi_output`, or over the last axis with
    `preserve_shape`. A label is a class or, if it has the data's shape, a probability. Only classes are
    ignored and normalized, and `smooth_alpha` applies to them only without `multi_output`.
    """
    return probabilities(_by_class(data, _class_mode(multi_output, preserve_shape)), 1).reshape(data.shape)


@softmax_output.register_shape
def _(
    data: Shape, label: Shape | None = None, *, multi_output: bool, preserve_shape: bool
) -> dict[str, Shape]:
    require_rank(data, "data", at_least=2 if multi_output else 1)
    if multi_output:
        forms = [(data[0], product(data[2:])), (data[0], *data[2:]), (data[0], 1, *data[2:])]
    else:
        forms = [data[:-1]] if preserve_shape else [data[:-1], data[:1]]
    if label is None:
        return {"label": forms[0], "output": data}
    if len(label) == len(data) and not (multi_output and label[1] == 1):
        return {"label": data, "output": data}
    return {"label": next((form for form in forms if len(form) == len(label)), forms[0]), "output": data}


def _cross_entropy_grad(
    output: Array,
    label: Array,
    *,
    grad_scale: float,
    ignore_label: float,
    multi_output: bool,
    use_ignore: bool,
    preserve_shape: bool,
    normalization: str,
    smooth_alpha: float,
    **_: Any,
) -> Array:
    if label.shape == output.shape:
        return (widened(output) - label) * grad_scale
    xp, scores = namespace(output), widened(_by_class(output, _class_mode(multi_output, preserve_shape)))
    samples, classes, places = scores.shape
    if label.size != samples * places:
        raise ShapeMismatch(
            f"a softmax over each whole sample takes {samples} label(s), got shape {show(label.shape)}; "
            "for one over the last axis, set preserve_shape"
        )
    target = _one_hot(label, scores)
    if smooth_alpha and not multi_output:
        target = xp.where(target, 1 - smooth_alpha, smooth_alpha / max(1, classes - 1)).astype(scores.dtype)
    grad = scores - target
    counted = label.astype("int64").reshape(samples, 1, places) != int(ignore_label)
    if use_ignore:
        grad *= counted
    if normalization == "valid":
        grad *= grad_scale / xp.maximum(counted.sum(), 1).astype(grad.dtype)
    else:
        grad *= grad_scale / max(1, places * (samples if normalization == "batch" else 1))
    return grad.reshape(output.shape)


softmax_output.gradient("data", when=lambda out_grad: not out_grad)(_cross_entropy_grad)


@softmax_output.gradient("data", when=lambda out_grad: out_grad)
def _(grad: Array, output: Array, label: Array, **kwargs: Any) -> Array:
    return grad * _cross_entropy_grad(output, label, **kwargs)


def _regression_shapes(data: Shape, label: Shape | None = None) -> dict[str, Shape]:
    require_rank(data, "data", at_least=1)
    if label is None:
        return {"label": data[:1] if data[1:] == (1,) else data, "output": data}
    require_rank(label, "label", at_least=1)
    same(data[0], label[0], "the batch sizes of data and label")
    same(product(data[1:]), product(label[1:]), "the sizes of a sample of data and of its label")
    return {"output": data}


def _unchanged(data: Array) -> Array:
    return data


def _regression(
    name: str,
    doc: str,
    predict: Callable[[Array], Array],
    slope: Callable[[Array], Array],
    **options: Unpack[Options],
) -> None:
    """Register a head whose gradient is `slope` of the residual, averaged over each sample."""

    def forward(data: Array, label: Array, *, grad_scale: float = 1.0) -> Array:
        return predict(data)

    def backward(output: Array, label: Array, *, grad_scale: float) -> Array:
        residual = widened(output) - label.reshape(output.shape)
        return slope(residual) * (grad_scale / max(1, math.prod(output.shape[1:])))

    forward.__doc__ = doc
    options |= {"labels": ["label"], "traits": Traits(training_only=predict is _unchanged)}
    operator = derived(name, **options)(forward)
    operator.register_shape(_regression_shapes)
    operator.gradient("data")(backward)


# fmt: off
_regression("LinearRegressionOutput", "The data, whose backward is the gradient of half the squared error.",
            _unchanged, lambda residual: residual)
_regression("LogisticRegressionOutput", "The sigmoid, whose backward is the gradient of the cross-entropy.",
            lambda data: special(data).expit(data), lambda residual: residual,
            head_tangent=lambda tangent, output: tangent * output * (1 - output))
_regression("MAERegressionOutput", "The data, whose backward is the gradient of the absolute error.",
            _unchanged, np.sign)
# fmt: on


@derived("SVMOutput", traits=Traits(training_only=True), labels=["label"])
def svm_output(
    data: Array,
    label: Array,
    *,
    margin: float = 1.0,
    regularization_coefficient: float = 1.0,
    use_linear: bool = False,
) -> Array:
    """The data, whose backward is the gradient of a one-against-all hinge loss: squared, or `use_linear`."""
    return data


@svm_output.register_shape
def _(data: Shape) -> dict[str, Shape]:
    require_rank(data, "data", at_least=2)
    return {"label": data[:-1], "output": data}


@svm_output.gradient("data")
def _(
    output: Array, label: Array, *, margin: float, regularization_coefficient: float, use_linear: bool
) -> Array:
    scores = _by_class(output, "last")
    side = 1 - 2 * _one_hot(label, scores).astype(scores.dtype)  # -1 for the label's class
    violation = np.maximum(margin + side * scores, 0)
    slope = violation > 0 if use_linear else 2 * violation
    return (regularization_coefficient * side * slope).reshape(output.shape)


@derived(
    "MakeLoss",
    traits=Traits(training_only=True),
    shape="(...)->(...)",
    differs="Above two dimensions, `batch` divides by the first axis; MXNet divides by all but the last.",
)
def scaled_loss(
    data: Array, *, grad_scale: float = 1.0, valid_thresh: float = 0.0, normalization: _Normalization = "null"
) -> Array:
    """Mark the data as a loss: its gradient is `grad_scale` everywhere.

    `batch` divides that by the batch size (a vector counts as one sample), and `valid` by the number of
    elements above `valid_thresh`.
    """
    return data


@scaled_loss.gradient(when=lambda normalization: normalization != "valid")
def _(data_shape: Any, *, grad_scale: float, normalization: str, xp: Namespace) -> Array:
    count = data_shape[0] if normalization == "batch" and len(data_shape) > 1 else 1
    return xp.full(data_shape, grad_scale / max(1, count))


@scaled_loss.gradient(when=lambda normalization: normalization == "valid")
def _(data: Array, *, grad_scale: float, valid_thresh: float, xp: Namespace) -> Array:
    return xp.ones_like(widened(data)) * (grad_scale / xp.maximum((data > valid_thresh).sum(), 1))


@derived(
    "make_loss", traits=Traits(training_only=True), shape="(...)->(...)", outputs=["loss"], accepts="numbers"
)
def make_loss(data: Array) -> Array:
    """Mark the data as a loss: its gradient is 1 everywhere."""
    return data


@make_loss.register_backward
def _(data_shape: Shape, *, xp: Namespace) -> Array:
    return xp.ones(data_shape, "float32")


def _classes(data: Array, label: Array) -> Array:
    return checked(label, 0, data.shape[1] - 1, "a label")


@derived(
    "softmax_cross_entropy",
    shape="(n,classes),(n)->(1)",
    indices=["label"],
    differs="A probability below 1e-8 counts in full; MXNet raises it to that.",
)
def softmax_cross_entropy(data: Array, label: Array, *, xp: Namespace) -> Array:
    """The cross-entropy of each row's softmax with its label, summed over the rows."""
    return -log_probabilities(data, 1)[xp.arange(data.shape[0]), _classes(data, label)].sum(keepdims=True)


@softmax_cross_entropy.gradient("data")
def _(grad: Array, data: Array, label: Array) -> Array:
    return grad * (probabilities(data, 1) - _one_hot(_classes(data, label), data[..., None])[..., 0])
