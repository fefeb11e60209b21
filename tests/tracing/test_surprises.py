"""What a trace can't see runs by value, and is never answered otherwise than NumPy would."""

import numpy as np
import pytest

import opserve
from opserve.base.errors import InvalidGraph, PluginFailed
from opserve.composites.traced import why_by_value
from opserve.operators.call import Call
from tests.tracing.compare import check_by_value, traced

X = np.array([1.0, 2.0, 3.0])


def run(function):
    return opserve.compile(traced(function))(x0=X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum() if x[x > 5].shape in [(0,), (1,)] else x.min(),
        lambda x: np.argwhere(x > 2).squeeze(),
    ],
)
def test_a_branch_on_a_size_that_depends_on_values_runs_by_value(function):
    check_by_value(function, X, reason=r"test_surprises.py.*a size can't be used as a number", gradient=False)


@pytest.mark.parametrize("limit", [0, 5])
def test_such_a_size_is_compared_at_run_time(limit):
    def function(x):
        return (x.sum() if len(x[x > limit]) == 0 else x.min()) + (x[x > limit].size != 0)

    assert why_by_value(traced(function).outputs[0].node.bind(), [X]) == ""
    assert run(function) == function(X)


def test_a_named_size_is_not_taken_to_differ_from_a_number(tmp_path):
    graph = traced(lambda x: x[1:] if len(x) % 2 == 1 else x)
    model = opserve.compile(graph)
    assert model(x0=X).tolist() == [2, 3]
    assert model.infer_shape({"x0": ("N",)}).outputs == [None]
    with pytest.raises(InvalidGraph, match="give `shapes` as numbers"):
        opserve.save(graph, tmp_path / "model.onnx", shapes={"x0": ("N",)})


def test_a_guard_against_empty_input_becomes_a_constraint():
    def guarded(x):
        if len(x) == 0 or x.shape[0] + 1 == x.shape[0]:
            raise ValueError("no rows")
        return x

    inferred = opserve.compile(traced(guarded)).infer_shape({"x0": ("N",)})
    assert (str(inferred.outputs), inferred.constraints) == ("[(N,)]", ["N >= 1"])


def test_assigning_to_an_attribute_runs_by_value():
    def reshaped(x):
        x.shape = 3, 1
        return x

    check_by_value(reshaped, X, reason="assigning to .shape", gradient=False)


@pytest.mark.parametrize("constant", [np.ma.array(X, mask=[0, 1, 0]), X[:, None].view(np.matrix)])
def test_a_constant_with_its_own_arithmetic_runs_by_value(constant):
    check_by_value(
        lambda x: (x * constant).sum(), X, reason=f"a {type(constant).__name__} can't", gradient=False
    )


@pytest.mark.parametrize(("function", "what"), [(lambda x: None, "NoneType"), (lambda x: {"y": x}, "dict")])
def test_a_result_that_is_no_array_is_named(function, what):
    with pytest.raises(PluginFailed, match=f"must be an array.*got {what}"):
        run(function)


def test_an_operator_that_calls_itself_is_named_once():
    @opserve.op(trace=True)
    def endless(x):
        return endless(x)

    with pytest.raises(PluginFailed, match="RecursionError") as caught:
        endless(X)
    assert "endless: endless" not in str(caught.value)


def test_an_unknown_dtype_is_not_blamed_on_a_size():
    graph = opserve.Graph()
    with pytest.raises(PluginFailed, match=r"`: the dtype of a value is needed.*dtypes$"):
        graph.trace(lambda x: x.astype(x.dtype.name), graph.input("x", (3,)))


def test_an_empty_input_is_not_said_to_lack_an_axis():
    with pytest.raises(opserve.ShapeMismatch, match="must not be empty"):
        opserve.compile(traced(lambda x: x.max(0)))(x0=np.zeros((0, 3)))


def test_an_integer_output_needs_no_gradient():
    @opserve.op(trace=True, outputs=["values", "count"])
    def positives(x):
        return x[x > 1], (x > 1).sum()

    call = Call(positives, {}, input_count=1)
    assert call.backward([np.ones(2), None], [X])[0].tolist() == [0, 1, 1]
