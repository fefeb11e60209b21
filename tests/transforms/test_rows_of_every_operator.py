"""Each of MXNet's operators with no rows, with one, and with the rows that a Jacobian or a Hessian has."""

import numpy as np
import pytest

from opserve.execution.interpreter import interpreted
from opserve.operators.builtin import withheld
from opserve.runtime.device import open_device
from tests.operators import table
from tests.transforms.laws import Laws, assert_alike
from tests.transforms.test_every_operator import FIRST_DERIVATIVES_ONLY, ROWS, in_double_precision

DRAWS_WITHOUT_GRADIENTS = {"_npi_gamma"}


def doubled(tensors):
    """Two rows, of which the second is -2 times the first. So are the rows of what is linear in them."""
    return [None if x is None else np.stack([x, -2 * x]) for x in tensors]


def check(row, seed, engine):
    sample = row.draw(seed)
    call = table.bind(row.op, sample)
    inputs = (wide := in_double_precision(call, sample.inputs)) or sample.inputs
    wrt = [name for name in call.differentiable(inputs) if name not in withheld(call)]
    laws = Laws(call, inputs, engine, wrt := wrt if call.dependency(wrt) else [])
    is_ragged = any(spec.shape is None or None in spec.shape for spec in call.expect(inputs))
    if is_ragged or row.op in DRAWS_WITHOUT_GRADIENTS or all(x is None for x in laws.weights):
        wrt = []
    for count in (0, 1) if inputs else ():
        point = laws.at(inputs=[x[None][:count] for x in inputs], mapped=call.inputs)
        found = [*point.forward().outputs, *(laws.gradients(point) if wrt else ())]
        want = [*laws.outputs, *(laws.gradients() if wrt else ())]
        if count and not call.is_random:
            assert_alike(found, [None if x is None else x[None] for x in want], 1e-9 if wide else 1e-2)
        assert [x is None or (len(x), x.ndim) for x in found] == [
            x is None or (count, x.ndim + 1) for x in want
        ]
    if wrt and wide and not call.is_loss_head:
        one, rows = laws.at(), laws.at(mapped=[])
        assert_alike(rows.grad(wrt, doubled(laws.weights))[1], doubled(laws.gradients()), 1e-9)
        assert_alike(rows.jvp(doubled(laws.tangents))[1], doubled(one.jvp(laws.tangents)[1]), 1e-9)
        if row.op not in FIRST_DERIVATIVES_ONLY:
            want = doubled(one.hvp(laws.tangents, wrt, laws.weights)[1])
            assert_alike(rows.hvp(doubled(laws.tangents), wrt, laws.weights)[1], want, 1e-9)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.op}-{row.maker.__name__}")
@pytest.mark.parametrize("device", ["interpreted", "compiled"])
def test_rows(row, device):
    check(row, 2, interpreted if device == "interpreted" else open_device("cpu", 1).engine)
