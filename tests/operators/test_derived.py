"""Built-ins whose gradients, map rules and shapes come from a trace of their forward."""

import numpy as np
import pytest

import opserve
from opserve.base.arrays import Array
from opserve.base.specs import Spec
from opserve.composites.derived import Derived
from opserve.execution.interpreter import interpreted
from opserve.execution.operators import CallPoint
from opserve.operators.call import Call
from opserve.operators.registry import registry
from tests.operators import table
from tests.transforms.laws import Laws, fallbacks

FAMILIES = {"attention", "casts", "creation", "indexing", "linalg", "reductions", "shaping", "sorting"}
X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -2.0]])


def exponential(data: Array) -> Array:
    return np.exp(data)[..., 1:]


def bound(op, count=1, **kwargs):
    return Call(registry.builtins[op], kwargs, input_count=count)


def mapped(call, inputs, names):
    return CallPoint(interpreted, call, inputs, 0, names).forward().outputs


def test_a_forward_alone_gives_a_shape_a_gradient_and_a_map():
    call = Call(Derived(exponential, "exponential", reads=["data"]), {})
    assert [str(size) for size in call.infer([("n", 3)]).outputs[0]] == ["n", "2"]
    np.testing.assert_allclose(call.backward([np.ones((2, 2))], [X])[0], np.exp(X) * [0, 1, 1])
    with fallbacks() as reasons:
        Laws(call, [X]).map_is_a_loop(["data"])
        Laws(call, [X]).hvp_is_the_slope_of_the_gradient()
    assert reasons == []


def test_a_gradient_that_reads_what_is_not_declared_is_refused():
    with pytest.raises(opserve.PluginFailed, match=r"reads \['data'\], which `reads` must name"):
        Call(Derived(exponential, "exponential"), {}).backward([np.ones((2, 2))], [X])


def test_a_declared_output_is_not_computed_again():
    call = Call(Derived(lambda data: np.exp(data), "exp", reads=["output"]), {})
    (grad,) = call.backward([np.ones_like(X)], [Spec(X.shape, X.dtype)], [np.exp(X)])
    np.testing.assert_array_equal(grad, np.exp(X))


def test_the_gradient_of_one_factor_needs_only_the_other():
    call = bound("dot", 2)
    assert [call.dependency([name]).inputs for name in ("lhs", "rhs")] == [["rhs"], ["lhs"]]


def test_rows_are_padded_along_their_own_first_axis():
    rows = np.stack([X, 2 * X])
    (got,) = mapped(bound("Pad", mode="edge", pad_width=(1, 2, 0, 1)), [rows], ["data"])
    np.testing.assert_array_equal(got, np.pad(rows, [(0, 0), (1, 2), (0, 1)], "edge"))


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (bound("take", 2, mode="raise"), "indices must lie from 0 to 1, got -1"),
        (bound("SequenceLast", 2, use_sequence_length=True), "sequence_length must lie from 1 to 2, got -1"),
    ],
)
def test_a_mapped_look_up_still_checks_its_indices(call, problem):
    with pytest.raises(opserve.InvalidInput, match=problem):
        mapped(call, [X, np.array([[1.0, 1, 1], [1, -1, 1]])], call.inputs[1:])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_tensor_operators_take_all_rows_at_once():
    rows = [row for row in table.load_rows() if row.family in FAMILIES and row.op != "_contrib_boolean_mask"]
    with fallbacks() as reasons:
        for row in rows:
            sample = row.draw(0)
            if sample.inputs:
                call = table.bind(row.op, sample)
                mapped(call, [np.stack([x, x]) for x in sample.inputs], call.inputs)
    assert len(rows) > 60
    assert reasons == []
