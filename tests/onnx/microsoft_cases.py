"""One node of each of ONNX Runtime's own operators, in each form, for a batch of B and a length of S."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

_random = np.random.default_rng(0)


class Fixed(NamedTuple):
    """An initializer. A bare array is an input of the graph."""

    array: np.ndarray


class Node(NamedTuple):
    op_type: str
    inputs: tuple
    outputs: str  # a letter each, and a dash for one that is left out
    attributes: dict


def node(op_type, *inputs, outputs="y", **attributes):
    return Node(op_type, inputs, outputs, attributes)


def reseed(seed):
    _random.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def f(*shape):
    return _random.standard_normal(shape).astype("float32")


def w(*shape):
    return Fixed(f(*shape) / 2)


def ints(high, *shape, dtype="int32", low=0):
    return _random.integers(low, high, shape).astype(dtype)


def codes(*shape, dtype="uint8"):
    """Of 7 bits if signed: without VNNI, ONNX Runtime's products of larger ones saturate."""
    return ints(256, *shape, dtype=dtype) if dtype == "uint8" else ints(64, *shape, dtype=dtype, low=-63)


def scales(*shape):
    return Fixed(_random.uniform(0.01, 0.02, shape).astype("float32"))


def q(scale=0.0213, zero=120, dtype="uint8"):
    return Fixed(np.array(scale, "float32")), Fixed(np.array(zero, dtype))


def lengths(B, S):
    return np.int32([S, *range(2, B + 1)])


def padding(B, S):
    return np.int32(np.arange(S) < lengths(B, S)[:, None])


def angles(pairs):
    turns = np.outer(np.arange(20), 50.0 ** -(np.arange(pairs) / pairs)).astype("float32")
    return Fixed(np.cos(turns)), Fixed(np.sin(turns))


def attention(B, S, *rest, **attributes):
    return node("Attention", f(B, S, 8), w(8, 48), w(48), *rest, num_heads=2, **attributes)


def heads(B, S, *rest, keys=None, **attributes):
    inputs = f(B, S, 16), f(B, keys or S, 16), f(B, keys or S, 16)
    return node("MultiHeadAttention", *inputs, *rest, num_heads=2, **attributes)


def grouped(B, S, *rest, past=3, ends=None, packed=False, **attributes):
    """Without `ends`, each sequence fills the past."""
    new = (f(B, S, 128), None, None) if packed else (f(B, S, 64), f(B, S, 32), f(B, S, 32))
    cache = (None, None) if past is None else (f(B, 2, past, 16), f(B, 2, past, 16))
    ends = np.full(B, (past or 0) + S, "int32") if ends is None else ends
    total = attributes.pop("total", np.array(ends.max()))
    options = {"num_heads": 4, "kv_num_heads": 2, "outputs": "ykv", **attributes}
    return node("GroupQueryAttention", *new, *cache, ends - 1, total, *rest, **options)


def n_bits(B, S, bits, zero=None, *rest, K=80, **attributes):
    blocks = -(-K // 32)
    zero_points = {
        "packed": Fixed(codes(6, -(-blocks * bits // 8))),
        "float": Fixed(f(6, blocks) + 2 ** (bits - 1)),
    }
    inputs = f(B, S, K), Fixed(codes(6, blocks, 4 * bits)), scales(6, blocks), zero_points.get(zero)
    return node("MatMulNBits", *inputs, *rest, K=K, N=6, bits=bits, block_size=32, **attributes)


def nibbles(*shape, signed=True):
    return Fixed((ints(16, *shape) - 8 * signed).astype(ml_dtypes.int4 if signed else ml_dtypes.uint4))


def gathered(B, S, data, *rest, **attributes):
    indices = ints(22, B, S, dtype="int64", low=-20)
    return node("GatherBlockQuantized", data, indices, *rest, block_size=16, **attributes)


def embedded(B, S, *rest, segments=True, **attributes):
    ids, table = (ints(2, B, S), w(2, 8)) if segments else (None, None)
    inputs = ints(11, B, S), ids, w(11, 8), w(9, 8), table, w(8), w(8)
    return node("EmbedLayerNormalization", *inputs, *rest, **attributes)


def lstm(B, S, sides, *shape, **attributes):
    weights = Fixed(codes(sides, 6, 16, dtype="int8")), Fixed(codes(sides, 4, 16, dtype="int8")), w(sides, 32)
    parameters = [x for _ in "WR" for x in (scales(sides, *shape), Fixed(np.zeros((sides, *shape), "int8")))]
    inputs = f(S, B, 6), *weights, None, f(sides, B, 4), None, None, *parameters
    return node("DynamicQuantizeLSTM", *inputs, outputs="yhc", hidden_size=4, **attributes)


def signed(*shape):
    return Fixed(codes(*shape, dtype="int8"))


FLOATING = {
    "Gelu": lambda B, S: node("Gelu", f(B, S)),
    "BiasGelu": lambda B, S: node("BiasGelu", f(B, S, 8), w(8)),
    "FastGelu": lambda B, S: node("FastGelu", f(B, S, 8), w(8)),
    "QuickGelu": lambda B, S: node("QuickGelu", f(B, S)),
    "QuickGelu, alpha": lambda B, S: node("QuickGelu", f(B, S), alpha=1.0),
    "FusedMatMul": lambda B, S: node("FusedMatMul", f(B, 4, S), f(B, 6, 4), transA=1, transB=1, alpha=0.5),
    "FusedMatMul, batches": lambda B, S: node(
        "FusedMatMul", f(S, B, 6, 4), f(S, B, 6, 4), transB=1, transBatchA=1, transBatchB=1
    ),
    "TransposeMatMul": lambda B, S: node("TransposeMatMul", f(B, 4, S), w(4, 2), transA=1),
    **{
        f"FusedGemm, {name}": lambda B, S, name=name, more=more: node(
            "FusedGemm", f(B, 4), w(6, 4), w(6), transB=1, beta=2.0, activation=name, **more
        )
        for name, more in {
            "Relu": {},
            "Tanh": {},
            "Softplus": {},
            "Softsign": {},
            "Elu": {"activation_alpha": 0.5},
            "ThresholdedRelu": {"activation_alpha": 0.5},
            "Selu": {"activation_alpha": 0.5, "activation_gamma": 2.0},
        }.items()
    },
    **{
        f"FusedConv, {name}": lambda B, S, name=name, more=more: node(
            "FusedConv",
            f(B, 4, S, 6),
            w(4, 2, 3, 3),
            w(4),
            f(B, 4, S, 6),
            pads=[1] * 4,
            group=2,
            activation=name,
            **more,
        )
        for name, more in {
            "Sigmoid": {},
            "Clip": {"activation_params": [-0.5, 1.0]},
            "LeakyRelu": {"activation_params": [0.25]},
            "HardSigmoid": {"activation_params": [0.25, 0.4]},
        }.items()
    },
    "SimplifiedLayerNormalization": lambda B, S: node(
        "SimplifiedLayerNormalization", f(B, S, 8), w(8), outputs="yi", epsilon=0.1
    ),
    "SkipLayerNormalization": lambda B, S: node(
        "SkipLayerNormalization", f(B, S, 8), f(B, S, 8), w(8), w(8), w(8), outputs="y--s", epsilon=0.1
    ),
    "SkipLayerNormalization, broadcast": lambda B, S: node(
        "SkipLayerNormalization", f(B, S, 8), f(S, 8), w(8)
    ),
    "SkipSimplifiedLayerNormalization": lambda B, S: node(
        "SkipSimplifiedLayerNormalization", f(B, S, 8), f(B, S, 8), w(8), w(8), outputs="y--s"
    ),
    "EmbedLayerNormalization": lambda B, S: embedded(B, S, padding(B, S), outputs="yms"),
    "EmbedLayerNormalization, positions": lambda B, S: embedded(
        B, S, None, ints(9, 1, S), segments=False, outputs="ym"
    ),
    "Attention": lambda B, S: attention(B, S, scale=0.5),
    "Attention, lengths": lambda B, S: attention(B, S, lengths(B, S)),
    "Attention, ends and starts": lambda B, S: attention(B, S, np.int32([*lengths(B, S), *ints(2, B)])),
    "Attention, padding": lambda B, S: attention(B, S, padding(B, S), mask_filter_value=-1.0),
    "Attention, pairs and bias": lambda B, S: attention(
        B, S, ints(2, B, S, S), None, f(1, 2, S, S), mask_filter_value=-3.0
    ),
    "Attention, causal": lambda B, S: attention(B, S, None, None, f(B, 1, S, S), unidirectional=1),
    "Attention, past": lambda B, S: attention(
        B, S, padding(B, S + 3), f(2, B, 2, 3, 8), unidirectional=1, outputs="yp"
    ),
    "Attention, padded at the start": lambda B, S: attention(
        B, S, padding(B, S)[:, ::-1].copy(), unidirectional=1, mask_filter_value=-5.0
    ),
    "Attention, sizes": lambda B, S: attention(B, S, qkv_hidden_sizes=[20, 20, 8]),
    "MultiHeadAttention": lambda B, S: heads(B, S, w(48), padding(B, 6), f(B, 2, S, 6), keys=6),
    "MultiHeadAttention, lengths": lambda B, S: heads(B, S, None, lengths(B, S), outputs="ykv"),
    "MultiHeadAttention, offsets": lambda B, S: heads(
        B, S, None, np.int32([*lengths(B, S), *np.arange(B + 1) * S, *np.arange(B + 1) * S])
    ),
    "MultiHeadAttention, past": lambda B, S: heads(
        B, S, w(48), None, None, f(B, 2, 3, 8), f(B, 2, 3, 8), unidirectional=1, outputs="ykvs"
    ),
    "MultiHeadAttention, causal and cross": lambda B, S: heads(B, S, keys=9, unidirectional=1),
    "MultiHeadAttention, one query": lambda B, S: heads(B, 1, keys=S, unidirectional=1),
    "MultiHeadAttention, split keys": lambda B, S: node(
        "MultiHeadAttention", f(B, S, 16), f(B, 2, 6, 8), f(B, 2, 6, 8), w(48), num_heads=2
    ),
    "RotaryEmbedding": lambda B, S: node(
        "RotaryEmbedding", f(B, S, 16), ints(20, B, S, dtype="int64"), *angles(4)
    ),
    "RotaryEmbedding, offset": lambda B, S: node(
        "RotaryEmbedding", f(B, 2, S, 8), np.int64([3]), *angles(4), interleaved=1
    ),
    "RotaryEmbedding, part": lambda B, S: node(
        "RotaryEmbedding", f(B, S, 16), np.int64([3]), *angles(2), num_heads=2, rotary_embedding_dim=4
    ),
    "GroupQueryAttention": lambda B, S: grouped(B, S, past=None, scale=0.5),
    "GroupQueryAttention, packed": lambda B, S: grouped(B, S, *angles(8), past=0, packed=True, do_rotary=1),
    "GroupQueryAttention, chunk": lambda B, S: grouped(1, S, *angles(8), do_rotary=1, rotary_interleaved=1),
    "GroupQueryAttention, window": lambda B, S: grouped(1, S, local_window_size=2, softcap=1.5),
    "GroupQueryAttention, ragged step": lambda B, S: grouped(
        B, 1, *angles(8), past=S, ends=lengths(B, S + 1), do_rotary=1, local_window_size=3
    ),
    "GroupQueryAttention, ragged prompt": lambda B, S: grouped(B, S, past=0, ends=lengths(B, S)),
    "GroupQueryAttention, ragged prompt, rotary": lambda B, S: grouped(
        B, S, *angles(8), past=0, ends=lengths(B, S), do_rotary=1
    ),
    "GroupQueryAttention, ragged prompt, window": lambda B, S: grouped(
        B, S, past=0, ends=lengths(B, S), local_window_size=2
    ),
    "GroupQueryAttention, spare room": lambda B, S: grouped(
        B, 1, None, None, None, f(B, 1, 1, 5), past=9, ends=lengths(B, 5), total=Fixed(np.array(5, "int32"))
    ),
    "GroupQueryAttention, positions": lambda B, S: grouped(
        B, 1, *angles(8), ints(20, B, 1, dtype="int64"), f(1, 4, 1, S + 1), past=S, do_rotary=1
    ),
    "GroupQueryAttention, a prompt's positions": lambda B, S: grouped(
        B, S, *angles(8), ints(9, B, S, dtype="int64"), past=0, do_rotary=1
    ),
    "GroupQueryAttention, sinks": lambda B, S: grouped(1, S, None, None, None, None, w(4)),
    "GroupQueryAttention, smooth": lambda B, S: grouped(1, S, smooth_softmax=1),
    "GroupQueryAttention, both ways": lambda B, S: grouped(B, S, past=0, causal=0),
    **{
        f"MatMulNBits, {bits}, {zero}": lambda B, S, bits=bits, zero=zero: n_bits(B, S, bits, zero)
        for bits in (2, 4, 8)
        for zero in (None, "packed")
    },
    "MatMulNBits, float and bias": lambda B, S: n_bits(B, S, 4, "float", None, w(6), accuracy_level=1),
    # With g_idx, ONNX Runtime ignores zero points that are packed.
    "MatMulNBits, reordered": lambda B, S: n_bits(B, S, 4, "float", Fixed(ints(2, 64)), K=64),
    **{
        f"MatMulBnb4, {kind}": lambda B, S, kind=kind: node(
            "MatMulBnb4", f(B, S, 24), Fixed(codes(60)), scales(8), K=24, N=5, block_size=16, quant_type=kind
        )
        for kind in (0, 1)
    },
}

QUANTIZED = {
    **{
        f"MatMulNBits, {bits}, rounding": lambda B, S, bits=bits: n_bits(
            B, S, bits, "packed", accuracy_level=4
        )
        for bits in (4, 8)
    },
    "GatherBlockQuantized, int4": lambda B, S: gathered(B, S, nibbles(20, 41), scales(20, 3)),
    "GatherBlockQuantized, uint4": lambda B, S: gathered(B, S, nibbles(20, 32, signed=False), scales(20, 2)),
    "GatherBlockQuantized, one axis": lambda B, S: gathered(
        B, S, nibbles(3, 20), scales(3, 2), nibbles(3, 2), gather_axis=1
    ),
    "GatherBlockQuantized, bytes": lambda B, S: gathered(B, S, Fixed(codes(20, 32)), scales(20, 2), bits=8),
    "GatherBlockQuantized, packed": lambda B, S: gathered(
        B, S, Fixed(codes(20, 24)), scales(20, 3), Fixed(codes(20, 2))
    ),
    "QuantizeLinear": lambda B, S: node("QuantizeLinear", f(B, S), *q(2**-14, 30000, "uint16")),
    "DequantizeLinear": lambda B, S: node(
        "DequantizeLinear", ints(9999, B, S, 3, dtype="int16"), scales(3), Fixed(np.int16([1, -2, 3])), axis=2
    ),
    "DynamicQuantizeMatMul": lambda B, S: node(
        "DynamicQuantizeMatMul", f(B, S, 8), signed(8, 6), scales(6), None, w(6)
    ),
    "MatMulIntegerToFloat": lambda B, S: node(
        "MatMulIntegerToFloat",
        codes(B, S, 8),
        Fixed(codes(8, 6)),
        scales(),
        scales(6),
        q()[1],
        Fixed(codes(6)),
        w(6),
    ),
    "QAttention": lambda B, S: node(
        "QAttention",
        codes(B, S, 8),
        signed(8, 48),
        w(48),
        scales(),
        scales(48),
        padding(B, S + 3),
        q()[1],
        None,
        f(2, B, 2, 3, 8),
        num_heads=2,
        unidirectional=1,
        outputs="yp",
    ),
    "QEmbedLayerNormalization": lambda B, S: node(
        "QEmbedLayerNormalization",
        ints(11, B, S),
        ints(2, B, S),
        *(Fixed(codes(*x, 8)) for x in ([11], [9], [2], [], [])),
        padding(B, S),
        *(scales() for _ in range(5)),
        *(Fixed(codes()) for _ in range(5)),
        outputs="ym",
    ),
    "DynamicQuantizeLSTM": lambda B, S: lstm(B, S, 1),
    "DynamicQuantizeLSTM, both ways": lambda B, S: lstm(B, S, 2, 16, direction="bidirectional"),
    "QGemm": lambda B, S: node(
        "QGemm",
        codes(B, 8),
        *q(),
        signed(6, 8),
        scales(6),
        Fixed(np.zeros(6, "int8")),
        Fixed(ints(999, 6)),
        *q(),
        transB=1,
        alpha=0.5,
    ),
    "QGemm, to floats": lambda B, S: node("QGemm", codes(8, B), *q(), Fixed(codes(8, 6)), *q(), transA=1),
    "QLinearAdd": lambda B, S: node("QLinearAdd", codes(B, S, 4), *q(), codes(4), *q(0.0117, 9), *q(0.0331)),
    "QLinearMul": lambda B, S: node(
        "QLinearMul",
        codes(B, S, dtype="int8"),
        *q(0.0213, 3, "int8"),
        codes(S, dtype="int8"),
        *q(0.0117, -9, "int8"),
        scales(),
    ),
    "QLinearSigmoid": lambda B, S: node("QLinearSigmoid", codes(B, S), *q(), *q(1 / 256, 0)),
    "QLinearLeakyRelu": lambda B, S: node("QLinearLeakyRelu", codes(B, S), scales(), q()[1], *q(), alpha=0.3),
    "QLinearSoftmax": lambda B, S: node(
        "QLinearSoftmax", codes(B, S, 4), *q(), *q(1 / 256, 0), axis=1, opset=13
    ),
    "QLinearSoftmax, flattened": lambda B, S: node(
        "QLinearSoftmax", codes(B, S, 4), *q(), *q(1 / 256, 0), axis=1, opset=11
    ),
    "QLinearConcat": lambda B, S: node(
        "QLinearConcat", *q(), codes(B, S), *q(), codes(B, 2), *q(0.0117, 9), axis=1
    ),
    "QLinearWhere": lambda B, S: node(
        "QLinearWhere", f(B, S) > 0, codes(B, S), *q(), codes(S), *q(0.0117, 9), *q(0.0331)
    ),
    "QLinearAveragePool": lambda B, S: node(
        "QLinearAveragePool",
        codes(B, S, 6, 4),
        *q(),
        *q(0.0117),
        kernel_shape=[3, 3],
        pads=[1] * 4,
        channels_last=1,
    ),
    "QLinearGlobalAveragePool": lambda B, S: node(
        "QLinearGlobalAveragePool", codes(B, 4, S, 6), *q(), *q(0.0117)
    ),
    "QLinearConv": lambda B, S: node(
        "QLinearConv",
        codes(B, S, 6, 4),
        *q(),
        signed(8, 4, 3, 3),
        *q(0.003, 0, "int8"),
        *q(),
        Fixed(ints(999, 8)),
        channels_last=1,
    ),
    "NhwcMaxPool": lambda B, S: node("NhwcMaxPool", codes(B, S, 6, 4), kernel_shape=[2, 2], strides=[1, 2]),
}

# ONNX Runtime has no CPU kernel for these. Each is also spelled in others, on x0, x1 and so on.
_PACKED = """k = Constant<value_ints = [0, 0, 16]>() {}
    y = com.microsoft.MultiHeadAttention<num_heads = 2>(a, b, c)"""
_PART = "{0}i = Constant<value_int = {2}>() {0}h = Gather<axis = 3>({1}, {0}i) {0} = Reshape({0}h, k) "
SPELLED = {
    "BiasAdd": (lambda B, S: node("BiasAdd", f(B, S, 8), w(8), f(B, S, 8)), "y = Sum(x0, x1, x2)"),
    "BiasSplitGelu": (
        lambda B, S: node("BiasSplitGelu", f(B, S, 8), w(8)),
        "s = Add(x0, x1) a, b = Split<axis = 2, num_outputs = 2>(s) g = Gelu(b) y = Mul(a, g)",
    ),
    "GemmFastGelu": (
        lambda B, S: node("GemmFastGelu", f(B, S, 8), w(8, 6), w(6)),
        "p = MatMul(x0, x1) y = com.microsoft.FastGelu(p, x2)",
    ),
    "GroupNorm": (
        lambda B, S: node("GroupNorm", f(B, S, 4, 6), w(6), w(6), groups=2, activation=1),
        """t = Transpose<perm = [0, 3, 1, 2]>(x0) n = GroupNormalization<num_groups = 2>(t, x1, x2)
        s = Sigmoid(n) m = Mul(n, s) y = Transpose<perm = [0, 2, 3, 1]>(m)""",
    ),
    "NhwcConv": (
        lambda B, S: node("NhwcConv", f(B, S, 6, 4), w(8, 3, 2, 4), w(8)),
        """t = Transpose<perm = [0, 3, 1, 2]>(x0) k = Transpose<perm = [0, 3, 1, 2]>(x1)
        c = Conv(t, k, x2) y = Transpose<perm = [0, 2, 3, 1]>(c)""",
    ),
    "QLinearReduceMean": (
        lambda B, S: node("QLinearReduceMean", codes(B, S, 4), *q(), *q(0.0117), axes=[1], keepdims=0),
        """d = DequantizeLinear(x0, x1, x2) a = Constant<value_ints = [1]>()
        m = ReduceMean<keepdims = 0>(d, a) y = QuantizeLinear(m, x3, x4)""",
    ),
    "Attention, a mask with room": (
        lambda B, S: attention(B, S, ints(2, B, 1, 9, 9), mask_filter_value=-3.0),
        """s = Shape<start = 1, end = 2>(x0) e = Concat<axis = 0>(s, s) z = Sub(e, e)
        a = Constant<value_ints = [2, 3]>()
        c = Slice(x3, z, e, a) o = Constant<value_ints = [1]>() m = Squeeze(c, o)
        y = com.microsoft.Attention<num_heads = 2, mask_filter_value = -3.0>(x0, x1, x2, m)""",
    ),
    "MultiHeadAttention, packed": (
        lambda B, S: node("MultiHeadAttention", f(B, S, 2, 3, 8), num_heads=2),
        _PACKED.format("".join(_PART.format(name, "x0", at) for at, name in enumerate("abc"))),
    ),
    "MultiHeadAttention, packed keys": (
        lambda B, S: node("MultiHeadAttention", f(B, S, 16), f(B, 6, 2, 2, 8), num_heads=2),
        _PACKED.format("a = Identity(x0) " + _PART.format("b", "x1", 0) + _PART.format("c", "x1", 1)),
    ),
    "GroupQueryAttention, norms": (
        lambda B, S: grouped(1, S, *[None] * 7, w(16), w(16), outputs="y"),
        """h = Constant<value_ints = [0, 0, -1, 16]>() j = Constant<value_ints = [0, 0, -1]>()
        a = Reshape(x0, h) b = SimplifiedLayerNormalization<epsilon = 1e-6>(a, x14) q = Reshape(b, j)
        c = Reshape(x1, h) d = SimplifiedLayerNormalization<epsilon = 1e-6>(c, x15) k = Reshape(d, j)
        y, u, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>
            (q, k, x2, x3, x4, x5, x6)""",
    ),
}
