from tests.operators.table import Sample, samples


def transposes(draw):
    return draw.some(transpose_a=draw.pick(True, False), transpose_b=draw.pick(True, False))


def sample(draw, shapes, kwargs):
    dtype = draw.pick("float32", "float32", "float64")
    return Sample([draw.floats(shape, dtype=dtype) for shape in shapes], kwargs, is_train=True)


@samples("dot", recorded=8)
def dot(draw, op):
    rows, columns = (draw.shape(draw.size(0, 2), high=3) for _ in range(2))
    inner, kwargs = draw.size(), transposes(draw) if rows or columns else {}  # MXNet transposes no vectors
    lhs = (inner, *rows) if kwargs.get("transpose_a") else (*rows, inner)
    rhs = (*columns, inner) if kwargs.get("transpose_b") else (inner, *columns)
    return sample(draw, [lhs, rhs], kwargs | draw.some(forward_stype=None))


@samples("batch_dot", "_linalg_gemm2", "_linalg_gemm", recorded=5)
def stacked(draw, op):
    batch = draw.shape(draw.size(int(op == "batch_dot"), 2), high=3)
    (rows, inner, columns), kwargs = draw.shape(3, high=3), transposes(draw)
    if op != "batch_dot":
        axis = draw.size(0, len(batch)) - draw.pick(0, len(batch) + 2)
        kwargs |= draw.some(alpha=draw.number(-2, 2), axis=axis)
    matrices = [
        (inner, rows) if kwargs.get("transpose_a") else (rows, inner),
        (columns, inner) if kwargs.get("transpose_b") else (inner, columns),
    ]
    if op == "_linalg_gemm":
        kwargs |= draw.some(beta=draw.pick(0.0, draw.number(-2, 2)))
        matrices.append((rows, columns))
    axis = kwargs.get("axis", -2) % (len(batch) + 2)
    return sample(draw, [(*batch[:axis], height, *batch[axis:], width) for height, width in matrices], kwargs)
