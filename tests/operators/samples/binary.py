import numpy as np

from tests.operators.table import Sample, samples

PREDICATES = ["equal", "not_equal", "greater", "greater_equal", "lesser", "lesser_equal"]
PREDICATES += ["logical_and", "logical_or", "logical_xor"]
ARITHMETIC = ["add", "sub", "mul", "div"]
OTHERS = ["mod", "power", "maximum", "minimum", "hypot", *PREDICATES]
REVERSED = ["rminus", "rdiv", "rmod", "rpower"]


def operand(draw, op, shape, dtype):
    if any(name in op for name in PREDICATES):
        return draw.integers(shape, 0, 2, dtype)  # so that there are ties and zeros
    sign = 1 if "power" in op or dtype == "uint8" else draw.choice([-1, 1], shape)
    return np.asarray(sign * draw.uniform(0.5 if "float" in dtype else 1, 3.5, shape)).astype(dtype)


def any_dtype(draw, op):
    half = [] if "mod" in op else ["float16"]  # its few bits would put a remainder on a step
    return draw.pick("float32", "float32", "float32", "float64", "int32", "int64", "uint8", *half)


def sample(draw, op, inputs, kwargs):
    smooth = not any(name in op for name in PREDICATES) and inputs[0].dtype != "float16"
    return Sample(inputs, kwargs, is_train=True, finite_differences=smooth)


@samples(*(f"elemwise_{name}" for name in ARITHMETIC), *(f"_{name}" for name in OTHERS), recorded=2)
def same_shape(draw, op):
    shape, dtype = draw.shape(high=3), any_dtype(draw, op)
    return sample(draw, op, [operand(draw, op, shape, dtype) for _ in range(2)], {})


@samples(*(f"broadcast_{name}" for name in ARITHMETIC + OTHERS), recorded=3)
def broadcasting(draw, op):
    full, dtype = draw.shape(high=3), any_dtype(draw, op)
    shapes = [[draw.pick(1, size, size) for size in full[draw.pick(0, 0, -1, -2) :]] for _ in range(2)]
    return sample(draw, op, [operand(draw, op, shape, dtype) for shape in shapes], {})


@samples(*(f"_{name}_scalar" for name in ["plus", "minus", "mul", "div", *OTHERS, *REVERSED]), recorded=3)
def with_a_scalar(draw, op):
    dtype = any_dtype(draw, op)
    scalar = round(float(operand(draw, op, (), dtype)) + draw.pick(0, 0, 0.25), 2)
    kwargs = draw.some(scalar=scalar, is_int=draw.pick(True, False))
    return sample(draw, op, [operand(draw, op, draw.shape(high=3), dtype)], kwargs)
