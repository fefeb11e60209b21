"""Elementwise operators, activations and losses take all the rows of a map at once."""

import pytest

from tests.operators import table
from tests.transforms.laws import Laws, fallbacks

FAMILIES = ("unary", "binary", "elementwise", "images", "losses", "fused")
ROWS = [
    row
    for row in table.load_rows()
    if (row.family in FAMILIES and row.op != "CTCLoss") or row.op in ("Activation", "LeakyReLU", "Dropout")
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.op}-{row.maker.__name__}")
def test_no_row_is_run_on_its_own(row):
    with fallbacks() as reasons:
        for sample in map(row.draw, range(1, 4)):
            if not (call := table.bind(row.op, sample)).is_random:
                laws = Laws(call, sample.inputs)
                tolerance = table.TOLERANCES[min(max(x.itemsize, 2) for x in sample.inputs)]
                laws.map_is_a_loop(call.inputs[-1:], tolerance, with_gradients=bool(laws.wrt))
    assert reasons == []
