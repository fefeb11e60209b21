"""Every built-in with a 0 in each dimension in turn: the right result, or an error that blames the caller."""

import numpy as np
import pytest

import opserve
from opserve.base.specs import fits
from opserve.operators.builtin import withheld
from tests.operators import table

ROWS = table.load_rows()


def emptied(call, inputs):
    """The inputs with one dimension 0: in one input alone, in several, and with the others inferred."""
    shapes = [x.shape for x in inputs]
    found = set()
    for index, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            empty = (*shape[:axis], 0, *shape[axis + 1 :])
            found.add((*shapes[:index], empty, *shapes[index + 1 :]))
            found.add(tuple(tuple(0 if dim == size else dim for dim in each) for each in shapes))
            found.add(tuple((*s[:axis], 0, *s[axis + 1 :]) if axis < len(s) else s for s in shapes))
            inferred = answer(call.infer, [None] * index + [empty])
            if inferred and all(s is not None and None not in s for s in inferred.inputs):
                found.add(tuple(map(tuple, inferred.inputs)))
    for variant in sorted(found):
        yield [np.resize(x, shape) for x, shape in zip(inputs, variant, strict=True)]


def answer(action, *arguments):
    """None for a refusal. One that only repeats a complaint of NumPy's is a fault in the operator."""
    try:
        return action(*arguments)
    except opserve.OpserveError as error:
        if error.status >= 500 or "can't be applied" in str(error):
            raise
        return None


def with_gradient(call, inputs):
    """Asking for a gradient that is withheld is an error, at any size."""
    names = call.differentiable(inputs) if call.dependency() else []
    return [name for name in names if name not in withheld(call)]


def by_reference(call, inputs):
    outputs = call.forward(inputs, seed=0).outputs
    assert all(
        fits(output.shape, spec.shape) for output, spec in zip(outputs, call.expect(inputs), strict=True)
    )
    if not (wrt := with_gradient(call, inputs)):
        return outputs, []
    grads = call.backward(table.out_grads(outputs), inputs, outputs, wrt, seed=0)
    return outputs, [grad for grad in grads if grad is not None]


def compiled(op, sample, call, inputs):
    graph, named = opserve.Graph(), dict(zip(call.inputs, inputs, strict=True))
    node = graph.add(op, *map(graph.input, named), **call.kwargs)
    graph.outputs = list(node) if isinstance(node, tuple) else [node]
    wrt = with_gradient(call, inputs)
    outputs, backward = opserve.compile(graph).vjp(named, wrt=wrt, is_train=sample.is_train, seed=0)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    return outputs, list(backward(*table.out_grads(outputs)).values()) if wrt else []


@pytest.mark.sweep
@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.op}-{row.maker.__name__}")
def test_a_zero_in_each_dimension(row):
    for sample in map(row.draw, range(2)):
        call = table.bind(row.op, sample)
        for inputs in emptied(call, sample.inputs):
            where = f"{sample.kwargs} {[x.shape for x in inputs]}"
            expected = answer(by_reference, call, inputs)
            got = answer(compiled, row.op, sample, call, inputs)
            assert (got is None) == (expected is None), where
            if expected is None:
                continue
            for ours, theirs in zip(got[0] + got[1], expected[0] + expected[1], strict=True):
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), where
                if not call.is_random:  # a node draws from a stream of its own
                    np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, err_msg=where)
            if not any(output.size for output in expected[0]):
                assert not any(grad.any() for grad in expected[1]), where
