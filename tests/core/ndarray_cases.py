"""Uses of MXNet's Python interface. Run in MXNet's environment, this records what they give there."""

import copy
import json
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_name("ndarray_cases.json")

KEYS = """
1; -1; 1, 2; 1, 2, 3; :; 1:; :, 1; :, :, 1; 0, 1:; 0, :, 1:3; 0, 1, 1:3; ::2; ::-1; 0, ::2; 0, 0, ::2; ...
..., 0; None; :, None; 1, None, 2; :1, :2; :, :2; -5:9; [1, 0]; [1.0, 0.0]; [True, False]; range(2)
np.array([True, True]); np.int64(1); nd.array([1]); nd.array([[1, 0]]); :, [2, 0]; [0, 1], [2, 0]
[0, 1], :, [3, 0]; 0, :, [3, 0]; :, (0, 2); nd.array([1.9, -1]), 1; np.array([0.0]); 1:, 1:2, 2:
"""
OPERANDS = """
x, x[0]; x, 2; 2.5, x; x, 0; x, np.float64(0.1); np.float32(2), x; i, 2.5; 2.5, i; i, -2; 7, i; i, i[::-1]
u, 3; u, u[::-1]; 2, u; h, 0.1; d, 0.1; x, True; x, x * 0; i, 1.5; x * 0.1, 0.1
"""
FUNCTIONS = "maximum minimum logical_and logical_or logical_xor true_divide modulo lesser_equal power"
OTHERS = """
nd.split_v2(x, (1,)); nd.split_v2(x, (1, 3), axis=2); nd.split_v2(x, 2); x.split_v2(3, 1, True); x.split_v2(1)
nd.split_v2(x, 2, axis=-1); nd.split(x, 3); nd.split(x, 1); x.split(num_outputs=2, axis=0, squeeze_axis=1)
nd.slice_axis(x, axis=1, begin=1, end=None); x.slice_axis(2, -2, None); x.slice((0, None), (None, 2))
nd.slice(x, begin=(None,), end=(None,), step=(-1,)); nd.sort(x, axis=None); nd.argsort(-x, axis=None)
nd.topk(x, axis=None, k=2); x.topk(1, 2, 'both'); x.argmax(axis=None); x.argmax(1); x.repeat(2, axis=None)
x[True]; x.sum(); x.sum(None); x.sum(1, True); x.sum(axis=[0, 1]); x.sum(axis=())
x.mean(axis=1, exclude=True)
x.norm(); x.norm(1, 1); x.max(axis=np.int64(1)); i.sum(); i.mean(); u.sum(); x.pick(x[:, :, 0] * 0)
nd.pick(x[0], nd.array([0, 1, 2]), axis=1); nd.softmax(x, None, 0); x.softmax(axis=0); x.log_softmax(0)
nd.FullyConnected(x[0], x[1], None, 3, True)
nd.FullyConnected(x[0], x[1], bias=None, num_hidden=3, no_bias=True)
nd.LeakyReLU(x, None, 'elu'); nd.SequenceReverse(x, None, False); nd.LRN(x[None], 0.1, 0.5, 2, 3)
nd.Pooling(x[None], (2, 2), 'avg', False, False, 'full', (2, 2)); nd.Dropout(x); nd.clip(x, 0, 1)
i.clip(-1.5, 2.5)
nd.Convolution(x[None], x[None], None, (3, 4), (1, 1), (1, 1), (1, 1), 1, 1, 512, True)
x.reshape(-1); x.reshape(0, -1); x.reshape([4, -1]); x.reshape(shape=(-3, 0))
x.reshape((-1, 0), reverse=True)
x.reshape(np.int64(24)); nd.reshape(x, (-1, 2)); x.flatten(); i.flatten(); x.expand_dims(-1); x[:1].squeeze()
i[:1].squeeze(); x.T; i.T; x.transpose(); x.transpose((1, 0, 2)); x.swapaxes(0, 2); x.flip(1); x.tile((2, 1))
i.broadcast_to((2, 4)); i.broadcast_like(x); x[:1].broadcast_axes(0, 3); x[0].diag(1); x.take(i, 1, 'wrap')
nd.moveaxis(x, 0, -1); nd.moveaxis(x, [0, 1], [2, 0]); nd.concatenate([x, x], 1); nd.concat(x, x)
nd.stack(i, i, axis=1)
nd.arange(3); nd.arange(1, 3, 0.5, 2); nd.arange(3, dtype=np.int32); nd.arange(1, 3, ctx=mx.cpu())
nd.arange(0, 2, 1, 1, None, None, 'int64')
nd.linspace(0, 1, 3); nd.linspace(0, 1, 4, False, mx.cpu(), np.float64); nd.eye(2)
nd.eye(2, 3, 1, mx.cpu(), 'int32')
nd.zeros(2); nd.zeros((2,), mx.cpu(), 'int32'); nd.ones(shape=[1, 2], dtype=np.float16)
nd.full(2, 1.7, dtype='int32')
nd.full(4, 3, out=i); nd.zeros(2, stype='default'); nd.array(np.arange(3)); nd.array(i)
nd.array([1.7], dtype='int32')
nd.array([True]); nd.from_numpy(np.arange(3.0)); nd.cast(x, np.int32); x.astype('int32')
nd.cast(x, dtype=np.dtype('float64'))
nd.one_hot(i, 3, dtype=np.int32); nd.onehot_encode(nd.array([0, 2]), nd.zeros((2, 3))); nd.where(x > 0, x, -x)
nd.histogram(x, 3, (-4, 8)); nd.histogram(x, nd.array([0, 1, 5])); nd.histogram(x, 2); nd.add_n(x, x)
nd.dot(d, d)
nd.contrib.isnan(x / x); nd.contrib.isinf(1 / x); nd.contrib.isfinite(1 / x)
mx.contrib.nd.arange_like(x, 1, 2)
mx.contrib.ndarray.div_sqrt_dim(x); nd.op.relu(x); nd._internal._plus_scalar(x, 2)
nd._internal._mul_scalar(i, scalar=2.5)
nd._internal._maximum(x, -x); nd.linalg.gemm2(x, x, True); nd.linalg_gemm2(x, x, transpose_b=True)
nd.ndarray.zeros(1)
nd.maximum(1, 2); nd.greater(2, 1); nd.add(1, 2.5); -x; -i; -u; abs(i); bool(x[0, 0, 0]); len(x); list(i)
x.size; x[0, 0, 0].asscalar()
x.round(); x.rint(); x.fix(); x.sign(); x.shape_array(); x.size_array(); x.zeros_like(); x.argmax_channel()
x.tostype('default')
x.copyto(nd.zeros((2, 3, 4), dtype='int32')); nd.exp(x, out=x * 0)
nd.topk(d, ret_typ='both', out=[d[:1] * 0, nd.zeros(1)])
x.slice_assign_scalar(9, (0, 1), (1, 3), (None, None)); x.slice_assign(x[1:] * 2, (0,), (1,), (1,))
str(x.context)
x.astype('float32', copy=False) is x; isinstance(x, mx.sym.Symbol); mx.context.num_gpus()
x.dtype == np.float32
str(mx.Context(mx.gpu(2))); mx.Context(mx.gpu(2), 1).device_type; mx.Context(mx.cpu()) == mx.cpu()
mx.Context(device_type='cpu_shared', device_id=1).device_typeid; len({mx.gpu(), mx.Context('gpu'), mx.gpu(1)})
mx.Context.devtype2str[mx.cpu_pinned().device_typeid]; mx.cpu().empty_cache(); x.writable
x.as_nd_ndarray() is x
nd.subtract(rhs=x, lhs=2); nd.maximum(lhs=x, rhs=x[0]); nd.power(exp=2, base=x); nd.zeros(2, name='z')
nd.ones(2, name='o'); nd.sample_multinomial(nd.array([[0, 1]]), 2, False, 'float32')
"""
# Arrays made from x or i, to see whether writing to them reaches those.
DERIVED = """
x.reshape(-1); nd.reshape(x, (-1,)); x.flatten(); x.flatten(inplace=True); x.expand_dims(0)
x.expand_dims(0, True)
x[:1].squeeze(); x[:1].squeeze(inplace=True); x.T; i.T; x.detach(); x.copy(); copy.copy(x); copy.deepcopy(x)
x.astype('float32'); x.as_in_context(mx.cpu()); nd.array(x); nd.identity(x); nd.split(x, 2, 0)[0]
next(iter(x))
nd.concatenate([x]); nd.concatenate([x], always_copy=False); x.slice_axis(0, 0, 1); x[:, 1].reshape(-1)
x.asnumpy()
"""
STATEMENTS = """
v = x[0]; v **= 2
v = x[0]; v /= 2; v %= 1; v -= x[1]; v *= 3
i *= 2.5; i += 0.9
i[:] = 2.7; i[1] = -1.7
i[1:] = x[0, 0, 1:]
u[0] = 300
x[:] = np.arange(4); x[1] = [[1], [2], [3]]; x[0, 0] = nd.ones((1, 4))
x[:, 1][0] = 9; x[0][1] = 8; x[:, 2] += 1
x[[0, 0]] += 1
x = nd.array(np.arange(6).reshape(2, 3).T); x.reshape(-1)[:] = 0
"""
# Only their shapes and dtypes can be compared.
DRAWS = """
uniform(); uniform(0, 1, 3); uniform(shape=(2, 3), dtype='float64', ctx=mx.cpu()); uniform(out=d)
uniform(d, d + 1, (2,))
normal(); normal(0, 1, (2,), np.float16); normal(d, abs(d)); normal(out=x); randn(2, 3); randint(0, 5, (2,))
randint(0, 5, dtype='int64'); poisson(2, 3); exponential(2, (1, 2)); gamma(1, 2, 2)
negative_binomial(2, 0.5, 2)
generalized_negative_binomial(1, 1, 2); multinomial(x.softmax()); multinomial(d.softmax())
multinomial(x.softmax(), 5, True); shuffle(x)
uniform(name='u'); normal(shape=2, name='n'); shuffle(x, name='s')
"""


def listed(text):
    return [case.strip() for line in text.strip().splitlines() for case in line.split(";")]


PAIRS = [pair.rpartition(", ")[::2] for pair in listed(OPERANDS)]
SIGNS = ["+", "-", "*", "/", "%", "**", "==", "!=", "<", ">="]
CASES = [
    *(f"r = x[{key}]" for key in listed(KEYS)),
    *(f"v = x[{key}]; v += 1; r = x" for key in listed(KEYS)),
    *(f"x[{key}] = 7; r = x" for key in listed(KEYS)),
    *(f"r = ({left}) {sign} ({right})" for left, right in PAIRS for sign in SIGNS),
    *(f"r = nd.{name}({left}, {right})" for left, right in PAIRS for name in FUNCTIONS.split()),
    *(f"r = {case}" for case in listed(OTHERS)),
    *(f"v = {case}; v[:] = 0; r = x.sum(), i" for case in listed(DERIVED)),
    *(f"{case}; r = x, i, u" for case in STATEMENTS.strip().splitlines()),
    *(f"r = forms(mx.random.{case})" for case in listed(DRAWS)),
    "r = forms(nd.random.uniform_like(x)), forms(nd.random_normal(shape=2)), forms(nd.uniform(out=d))",
    "with mx.Context(mx.gpu(1)): a = mx.current_context()\nr = str(a), str(mx.current_context())",
]


def forms(value):
    return [*map(forms, value)] if isinstance(value, list) else f"{np.dtype(value.dtype)} {value.shape}"


def plain(value):
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    if hasattr(value, "asnumpy"):
        return {"form": forms(value), "data": value.asnumpy().ravel().tolist()}
    return value.item() if isinstance(value, np.generic) else value


def outcome(mx, case):
    names = {"mx": mx, "nd": mx.nd, "np": np, "copy": copy, "forms": forms}
    names["x"] = mx.nd.array((np.arange(24) * 7 % 24).reshape(2, 3, 4) / 2 - 4)
    for name, dtype in ("i", "int32"), ("h", "float16"), ("d", "float64"):
        names[name] = mx.nd.array([-7, -1, 2, 5], dtype=dtype)
    names["u"] = mx.nd.array([1, 2, 5, 200], dtype="uint8")
    exec(case, names)
    return plain(names["r"])


if __name__ == "__main__":
    import mxnet

    lines = [f"{json.dumps(case)}:{json.dumps(outcome(mxnet, case), separators=',:')}" for case in CASES]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
