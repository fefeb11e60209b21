import itertools

import numpy as np
import pytest

import opserve
from opserve.composites.formulas import DefinedOperator
from opserve.execution.interpreter import interpreted
from opserve.execution.operators import CallPoint
from opserve.expr.functions import FUNCTIONS, operand_count
from opserve.operators.call import Call
from opserve.operators.formula import as_formula
from opserve.runtime.device import open_device
from opserve.testing import check_op
from tests.graphs import floats
from tests.operators import table

SPELLED = {
    name: f"{name}({', '.join('xyx'[: operand_count(name)])})" if name.isidentifier() else f"x {name} y"
    for name in FUNCTIONS
}
FORMULAS = [*(SPELLED | {"neg": "-x"}).values(), "x ** 3 / y ** -2", "x * sigmoid(beta * x) + pi"]
EDGES = np.float32([0, -0.0, 1, -1, 1e-40, 1e-20, 87, 89, -87, -110, 3e38, np.inf, -np.inf, np.nan])


def defined(text):
    return DefinedOperator("f", ["x", "y"], text, {"beta": 1.5})


@pytest.mark.parametrize("text", FORMULAS)
def test_derived_gradients_and_the_fused_loop(text):
    draw = table.Draw(1)
    check_op(defined(text), draw.floats((3, 4), 0.1, 0.9), draw.floats(4, 0.1, 0.9))
    x = np.concatenate([EDGES, draw.floats(3000, -6, 6), np.float32(10 ** draw.uniform(-30, 30, 1999))])
    call, inputs = Call(defined(text), {}), [x, np.float32([[2], [np.nan], [-0.5]])]
    fused = open_device("cpu", 2).forward(call, inputs, None).outputs[0]
    np.testing.assert_allclose(
        fused, call.forward(inputs).outputs[0], rtol=2e-6, atol=1e-37 if "pi" not in text else 1e-6
    )


@pytest.mark.parametrize(
    ("text", "inputs", "outputs"),
    [("x + 2 * y", [], []), ("exp(x + y)", [], ["output"]), ("x * y", ["x", "y"], [])],
)
def test_backward_dependencies_are_derived(text, inputs, outputs):
    assert Call(defined(text), {}).dependency() == (["output"], inputs, outputs)


@pytest.mark.parametrize("text", ["where(x > 0, log(x), 0)", "where(x > 0, sqrt(x) / (1 + sqrt(x)), y)"])
def test_a_branch_not_taken_adds_nothing_to_the_gradient(text):
    x = np.float32([-1, 0])
    assert Call(defined(text), {}).backward([np.ones(2, "float32")], [x, x])[0].tolist() == [0, 0]


@pytest.mark.parametrize(
    "text", ["__import__('os')", "x.real", "[x]", "lambda: x", "z", "x if y else 1", "exp(x, y)", "x % y"]
)
def test_only_formulas_are_accepted(text):
    with pytest.raises(opserve.InvalidInput, match="position"):
        defined(text)


def test_every_builtins_formula_is_that_builtin_also_at_its_kinks():
    checked = set()
    for row in table.load_rows():
        for sample in map(row.draw, range(6)):
            call = table.bind(row.op, sample)
            if any(x.dtype != "float32" for x in sample.inputs) or (formula := as_formula(call)) is None:
                continue
            twin, checked = Call(DefinedOperator("f", call.inputs, str(formula), {}), {}), checked | {row.op}
            for inputs in sample.inputs, [np.round(2 * x) / 2 for x in sample.inputs]:
                outputs, grad = call.forward(inputs).outputs, floats(*call.expect(inputs)[0].shape)
                pairs = zip(
                    twin.forward(inputs).outputs + twin.backward([grad], inputs),
                    outputs + call.backward([grad], inputs),
                    strict=True,
                )
                for ours, theirs in pairs if np.isfinite(outputs).all() else ():
                    finite = np.isfinite(theirs)
                    np.testing.assert_allclose(
                        ours[finite],
                        theirs[finite],
                        rtol=1e-4,
                        atol=1e-5,
                        err_msg=f"{row.op} {sample.kwargs}",
                    )
    assert len(checked) > 60


def test_a_broadcast_gradient_of_float16_is_summed_in_float32():
    call, ones = Call(DefinedOperator("f", ["x", "y"], "x * y", {}), {}), np.ones((5000, 2), "float16")
    grad = call.backward([ones], [ones, ones[0]])[1]
    np.testing.assert_array_equal(grad, np.float16([5000, 5000]), strict=True)


def derivatives(text, x):
    """The first and the second, by x."""
    ones = np.ones_like(x)
    call = Call(DefinedOperator("f", ["x"], text, {}), {})
    second = CallPoint(interpreted, call, [x]).hvp([ones], None, [ones])[1][0]
    return call.backward([ones], [x])[0], second


@pytest.mark.parametrize(
    ("text", "x", "first", "second"),
    [
        ("sqrt(max(x, 0))", [-1, 4], [0, 1 / 4], [0, -1 / 32]),
        ("(x > 0) * sqrt(abs(x))", [0, 4], [0, 1 / 4], [0, -1 / 32]),
        ("where(x > 0, log(x), x * x)", [0, -1, 2], [0, -2, 1 / 2], [2, 2, -1 / 4]),
        ("x * sigmoid(x)", [0], [1 / 2], [1 / 2]),
        ("max(x * x, 1) + min(1, x ** 3)", [1], [2], [2]),
        ("x", [3], [1], [0]),
        ("2", [3], [0], [0]),
    ],
)
def test_two_derivatives_at_kinks_and_beside_infinite_slopes(text, x, first, second):
    np.testing.assert_allclose(derivatives(text, np.float64(x)), [first, second], atol=1e-15)


def test_a_derivative_may_be_deeper_than_any_formula():
    first, _ = derivatives("sin(" * 100 + "x" + ")" * 100, np.float64([0.5]))
    inner = [*itertools.accumulate(range(99), lambda x, _: np.sin(x), initial=0.5)]
    np.testing.assert_allclose(first, np.cos(inner).prod())
