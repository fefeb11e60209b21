"""Each of MXNet's operators under every transform, on a sample from the table."""

import pytest

import opserve
from opserve.execution.interpreter import interpreted
from opserve.operators.builtin import withheld
from opserve.runtime.device import open_device
from tests.operators import table
from tests.transforms.laws import Laws, fallbacks

ROWS = table.load_rows()
FIRST_DERIVATIVES_ONLY = {"ROIPooling"}


def in_double_precision(call, inputs):
    wide = [x.astype("float64") if x.dtype.kind == "f" else x for x in inputs]
    try:
        specs = call.expect(wide)
    except opserve.InvalidInput:
        return None
    return wide if all(x.dtype not in ("float16", "float32") for x in specs) else None


def check(row, seed, engine):
    sample = row.draw(seed)
    call, inputs = table.bind(row.op, sample), sample.inputs
    wrt = [name for name in call.differentiable(inputs) if name not in withheld(call)]
    wrt = wrt if call.dependency(wrt) else []
    tolerance = table.TOLERANCES[min((x.itemsize for x in inputs if x.dtype.kind == "f"), default=8)]
    if wide := in_double_precision(call, inputs):
        inputs, tolerance = wide, 1e-9
    laws = Laws(call, inputs, engine, wrt).keeping_whole_numbers()
    is_ragged = any(None in (spec.shape or [None]) for spec in call.expect(inputs) if spec.shape != ())
    if inputs and not (call.is_random or is_ragged):
        for mapped in dict.fromkeys([tuple(call.inputs[:1]), tuple(call.inputs[-1:]), tuple(call.inputs)]):
            laws.map_is_a_loop(mapped, tolerance, with_gradients=bool(wrt))
    if wrt:
        laws.vjp_is_backward(tolerance)
    if wrt and wide and not call.is_loss_head and sample.finite_differences:
        laws.jvp_is_the_transpose_of_vjp(is_traced=False)
        if row.op in FIRST_DERIVATIVES_ONLY:
            with pytest.raises(opserve.InvalidInput, match=f"{row.op}: a second derivative would pass"):
                laws.hvp_is_the_slope_of_the_gradient()
        else:
            laws.hvp_is_the_slope_of_the_gradient()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.op}-{row.maker.__name__}")
def test_interpreted(row):
    with fallbacks() as reasons:
        check(row, 0, interpreted)
    assert row.op in FIRST_DERIVATIVES_ONLY or not any("for each element" in reason for reason in reasons)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.op}-{row.maker.__name__}")
def test_compiled(row):
    check(row, 1, open_device("cpu", 1).engine)


def test_a_second_derivative_of_an_rnn_whose_states_are_outputs():
    (row,) = (row for row in ROWS if (row.op, row.maker.__name__) == ("RNN", "beyond_mxnets_cpu"))
    assert row.draw(1).kwargs["state_outputs"]
    check(row, 1, interpreted)
