"""What the tests of SciPy's functions share."""

import numpy as np

import opserve
from opserve.composites.traced import why_by_value
from tests.tracing.compare import assert_gradients, floats, named, numpys, several, traced
from tests.transforms.laws import Laws


def doubles(*shape, **options):
    return floats(*shape, dtype="float64", **options)


def compiled(function, inputs, output_count=1):
    graph = traced(function, len(inputs), output_count)
    call = graph.outputs[0].node.bind()
    assert why_by_value(call, inputs) == ""
    return opserve.compile(graph, threads=1), call


def check_scipy(function, *inputs, gradient=True, second=False):
    """It is compiled, and has SciPy's results and their slopes. SciPy often sums in another order."""
    inputs = [*map(np.asarray, inputs)]
    want = numpys(function, inputs)
    model, call = compiled(function, inputs, len(want))
    for place, (ours, theirs) in enumerate(zip(several(model(**named(inputs))), want, strict=True)):
        slack = 1e-5 if any(x.dtype == "float32" for x in inputs) else 1e-11
        np.testing.assert_allclose(ours, theirs, slack, slack / 10, err_msg=f"result {place}", strict=True)
    if gradient:
        assert_gradients(model, function, inputs)
    if second:
        laws = Laws(call, inputs)
        laws.hvp_is_the_slope_of_the_gradient()
        laws.map_is_a_loop(call.inputs[-2:])
