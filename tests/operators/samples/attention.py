from tests.operators.table import Sample, samples


@samples("_contrib_div_sqrt_dim")
def div_sqrt_dim(draw, op):
    return Sample(
        [draw.floats(draw.shape(), dtype=draw.pick("float16", "float32", "float64"))], is_train=True
    )


@samples(
    "_contrib_interleaved_matmul_selfatt_qk",
    "_contrib_interleaved_matmul_selfatt_valatt",
    "_contrib_interleaved_matmul_encdec_qk",
    "_contrib_interleaved_matmul_encdec_valatt",
)
def interleaved(draw, op):
    time, key_time, batch, heads, size = draw.shape(5, high=3)
    queries_keys_values, keys_values = (time, batch, heads * 3 * size), (key_time, batch, heads * 2 * size)
    shapes = {
        "selfatt_qk": [queries_keys_values],
        "selfatt_valatt": [queries_keys_values, (batch * heads, time, time)],
        "encdec_qk": [(time, batch, heads * size), keys_values],
        "encdec_valatt": [keys_values, (batch * heads, time, key_time)],
    }[op.removeprefix("_contrib_interleaved_matmul_")]
    return Sample([draw.floats(shape) for shape in shapes], {"heads": heads}, is_train=True)
