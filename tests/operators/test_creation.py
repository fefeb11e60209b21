import numpy as np
import pytest

from opserve.base.errors import InvalidInput, TooLarge
from opserve.base.specs import Spec
from opserve.operators.call import HOST, Call
from opserve.operators.registry import registry

OPS = registry.builtins


def test_an_unknown_dimension_is_whatever_the_graph_inferred():
    call = Call(OPS["_zeros"], {"shape": "(2, 0, -1)"})
    assert call.infer([]).outputs == [(2, None, None)]
    (output,) = call.run([], [Spec((2, 5, 3), np.dtype("float32"))], HOST)
    assert output.shape == (2, 5, 3)


def test_arange_runs_for_as_long_as_the_graph_inferred():
    call = Call(OPS["_arange"], {"start": 3, "repeat": 2, "infer_range": True})
    (output,) = call.run([], [Spec((4,), np.dtype("float32"))], HOST)
    assert output.tolist() == [3, 3, 4, 4]


def test_arange_keeps_fractions_in_float16():
    assert OPS["_arange"](start=0.5, stop=2, step=0.75, dtype="float16").tolist() == [0.5, 1.25]


def test_a_range_that_runs_the_wrong_way_is_empty():
    assert OPS["_arange"](start=3, stop=1).shape == (0,)


@pytest.mark.parametrize(
    ("op", "kwargs", "error", "message"),
    [
        ("_zeros", {"shape": (2, 0)}, InvalidInput, r"\(2, \?\).* could not be inferred"),
        ("_ones", {}, InvalidInput, "could not be inferred"),
        ("_zeros", {"shape": (-2,)}, InvalidInput, "negative dimension"),
        ("_arange", {"start": 3, "step": 0}, InvalidInput, "a step other than 0"),
        ("_arange", {"start": 1e300, "step": 1e-300}, TooLarge, "too many elements"),
    ],
)
def test_refuses(op, kwargs, error, message):
    with pytest.raises(error, match=message):
        OPS[op](**kwargs)
