"""Random NumPy programs with views, assignment, aliasing and mixed dtypes, held to NumPy.

Set OPSERVE_TEST_SEEDS for a longer run. A failure prints its program.
"""

import os
import random
import re
import warnings

import numpy as np
import pytest

import opserve
from opserve.base.specs import is_fixed
from opserve.runtime.device import open_device
from opserve.tracing.trace import Untraceable
from tests.tracing.compare import assert_gradients, floats, named, numpys, several, traced, widened
from tests.transforms.laws import Laws, assert_alike

SEEDS = range(int(os.environ.get("OPSERVE_TEST_SEEDS", "40")))
INPUTS = {
    "x": floats(3, 4, low=-2, high=2),
    "y": floats(4, 4, low=-2, high=2, dtype="float64"),
    "z": floats(2, 3, 4, low=-2, high=2),
    "n": np.arange(12, dtype="int32").reshape(3, 4) * 5 % 7 - 3,
    "u": np.array([2, 0, 1, 2], "uint8"),
}

# A and B are variables, K is a key, C a number, D a dtype and I an axis.
VIEWS = [
    "A", "A[K]", "A[K]", "A[K]", "A.T", "A.reshape(-1)", "A.reshape(2, -1)", "A.ravel()", "A.T[K].ravel()",
    "np.swapaxes(A, 0, I)", "np.squeeze(A)", "np.expand_dims(A, I)", "np.array_split(A, 2, I)[1]",
    "np.moveaxis(A, I, 0)", "A.astype(D, copy=False)", "np.atleast_2d(A)", "A.real", "np.diagonal(A)",
    "np.broadcast_to(A, (2, *A.shape))", "np.flip(A, I)", "A.T[0].ravel()",
]  # fmt: skip
COPIES = [
    "A + B", "A - B", "A * B", "A[K] * B[K]", "A * C", "C - A", "A / (B * B + 1.5)", "A ** 2", "-A", "A > B",
    "np.tanh(A * 1.0)", "np.maximum(A, B)", "np.where(A > 0.3, B, C)", "A.clip(-0.7, 1.1)", "A.copy()",
    "np.copy(A)", "A.astype(D)", "A.flatten()", "A.sum(I)", "A.mean(I, keepdims=True)", "A.max(I)",
    "A.cumsum(I)", "A @ B", "np.sort(A, I)", "np.roll(A, 1, I)", "np.concatenate([A, B], I)", "np.diff(A)",
    "np.stack([A, B], I)", "np.pad(A, 1, 'edge')", "np.pad(A, 1)", "np.tile(A, 2)", "np.repeat(A, 2, I)",
    "np.take(A, u, I)", "np.zeros_like(A)", "np.tril(A)", "A[A > 0.3]", "np.vstack([A, B])", "A.var(I)",
]  # fmt: skip
CHANGES = [
    "A[K] = C", "A[K] = B", "A[K] = B[K]", "A[K] = A[K]", "A[...] = B", "A += B", "A *= C", "A -= A[K]",
    "A[K] += B[K]", "A[K] *= C", "A[A > 0.3] = C", "A[B > 0.3] *= 2", "A[B > 0.3] = B[B > 0.3]",
    "np.add(A, B, out=A)", "np.multiply(B, C, out=A[K])", "A.sort(I)", "A.fill(C)",
    "np.copyto(A, B * 1, where=B > 0.3)", "np.fill_diagonal(A, C)", "np.put(A, u, B)",
    "A[...] = A; np.add.at(A, u, B.astype(A.dtype))",  # NumPy's `at` alone ignores read-only views
]  # fmt: skip
CHOICES = {
    "C": ["2", "-1", "0.37", "True", "np.int16(3)", "np.float64(1.3)"],
    "D": ["x.dtype", "'float64'", "'int64'", "bool"],
    "I": ["0", "1", "-1"],
}
KEY_PARTS = [
    ":", ":", "1:", ":-1", "::2", "::-1", "1:3", "2:0:-1", "5:", "0", "1", "-1", "None", "...", "[1, 0]",
    "[0, 0]", "u", "u[1]", "np.array([[0], [1]])", "np.array([True, False, True])",
]  # fmt: skip


def statement(rng, variables):
    """Later variables are likelier, so that views of views come about."""
    template = rng.choice(rng.choice([VIEWS, COPIES, CHANGES]))
    operands = {letter: rng.choice(variables + variables[-2:] * 2) for letter in "AB"}

    def filled(match):
        if match[0] == "K":
            return ", ".join(rng.choices(KEY_PARTS, k=rng.randint(1, 3)))
        return operands.get(match[0]) or rng.choice(CHOICES[match[0]])

    text = re.sub(r"\b[ABCDIK]\b", filled, template)
    return (text, []) if template in CHANGES else (f"v{len(variables)} = {text}", [f"v{len(variables)}"])


def defined(lines, variables):
    source = "\n    ".join([f"def program({', '.join(INPUTS)}):", *lines, f"return {', '.join(variables)}"])
    exec(source, scope := {"np": np})
    return source, scope["program"]


def is_tame(program, inputs):
    """Whether NumPy runs it without a warning, to results of a modest size."""
    try:
        with warnings.catch_warnings(action="error"):
            results = program(*(x.copy() for x in inputs))
            return all(x.size < 500 and x.dtype != "float16" and (abs(x * 1.0) < 300).all() for x in results)
    except (ArithmeticError, IndexError, TypeError, ValueError, Warning):
        return False


def random_program(seed, length=12):
    rng, lines, variables = random.Random(seed), [], [name for name in INPUTS if name != "u"]
    while len(lines) < length:
        line, new = statement(rng, variables)
        if is_tame(defined([*lines, line], variables + new)[1], INPUTS.values()):
            lines, variables = [*lines, line], variables + new
    return defined(lines, variables)


def assert_as_numpy(program):
    inputs = list(INPUTS.values())
    want = numpys(program, inputs)
    model = opserve.compile(traced(program, len(inputs), len(want)), threads=1)
    for ours, theirs in zip(several(model(**named(inputs))), want, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        # A float64 may have been computed from float32's.
        np.testing.assert_allclose(ours, theirs, rtol=1e-4 * (theirs.dtype.kind == "f"), atol=1e-4)
    wide = [*map(widened, inputs)]
    # Rounding to float32 would drown the finite differences.
    if is_tame(program, wide) and all(x.dtype != "float32" for x in numpys(program, wide)):
        assert_gradients(model, program, wide)
        assert_transforms(model._runner.graph.outputs[0].node.bind(), wide)


def assert_transforms(call, inputs):
    laws = Laws(call, inputs)
    laws.jvp_is_the_transpose_of_vjp()
    laws.jvp_is_the_slope()
    laws.hvp_is_the_slope_of_the_gradient()
    if all(is_fixed(spec.shape) for spec in call.expect(inputs)):
        for mapped in ["x"], ["y", "n"], ["z", "u"]:
            laws.map_is_a_loop([call.inputs[[*INPUTS].index(name)] for name in mapped])
    compiled = Laws(call, inputs, open_device("cpu", 1).engine)
    request = laws.tangents, laws.wrt, laws.weights
    assert_alike(compiled.at().hvp(*request)[1], laws.at().hvp(*request)[1], 1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    source, program = random_program(seed)
    print(source)
    try:
        assert_as_numpy(program)
    except Untraceable as error:
        if "may or may not share memory" not in str(error):
            raise
        pytest.skip("whether a reshape is a view depends on the layout in memory")
