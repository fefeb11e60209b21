from tests.operators.table import Sample, samples

# fmt: off
DOMAINS = {
    **dict.fromkeys([
        "negative", "abs", "square", "exp", "expm1", "sin", "cos", "arctan", "degrees", "radians", "sinh",
        "cosh", "tanh", "arcsinh", "relu", "sigmoid", "softsign", "erf", "cbrt", "_copy",
    ], (-3, 3)),
    **dict.fromkeys(["sqrt", "rsqrt", "rcbrt", "reciprocal", "log", "log2", "log10", "log1p"], (0.1, 9)),
    **dict.fromkeys(["arcsin", "arccos", "arctanh", "erfinv"], (-0.9, 0.9)),
    "tan": (-1.3, 1.3), "arccosh": (1.1, 9), "gamma": (0.2, 5), "gammaln": (0.2, 5),
}
# fmt: on
STEPS = "sign", "logical_not", "floor", "ceil", "trunc", "fix", "round", "rint"


@samples(*DOMAINS, recorded=2)
def inside_the_domain(draw, op):
    dtype = draw.pick("float32", "float32", "float64", "float16")
    return Sample([draw.floats(draw.shape(high=3), *DOMAINS[op], dtype)], is_train=True)


@samples(*STEPS, "BlockGrad", recorded=2)
def on_halves_and_wholes(draw, op):
    data = draw.integers(draw.shape(2), -12, 12, draw.pick("float32", "float64", "float16")) / 4
    return Sample([data], is_train=True, finite_differences=False)  # the data sits on the steps


@samples(*STEPS, "negative", "abs", "square", "relu", "_copy", "BlockGrad", "sin", "erf", recorded=1)
def integers(draw, op):
    return Sample([draw.integers(draw.shape(2), -3, 3, draw.pick("int32", "int64", "int8"))])
