"""Runs in MXNet's environment: records what it makes of tests/plugins/legacy.py, inside a graph."""

from pathlib import Path

import mxnet as mx
import numpy as np

HERE = Path(__file__).parent
exec((HERE.parent / "plugins" / "legacy.py").read_text().replace("import opserve.mxnet", "import mxnet"))

# MXNet 1.9.1's backward fails for an operator that leaves an input or an output undeclared.
for name in "SoftmaxLossProp", "BestBoxesProp":
    del globals()[name].declare_backward_dependency

data = mx.sym.var("data")
scores = mx.sym.FullyConnected(data, num_hidden=1, name="scores")
best = mx.sym.Custom(scores, mx.sym.var("boxes"), op_type="best_boxes", count=3, name="best")
loss = mx.sym.Custom(
    mx.sym.FullyConnected(data, num_hidden=4, name="classes"), op_type="softmax_loss", weight=0.5, name="loss"
)
symbol = mx.sym.Group([best, loss])

rng = np.random.RandomState(0)
executor = symbol.simple_bind(mx.cpu(), data=(6, 5))
arrays = {name: rng.uniform(-1, 1, x.shape).astype("float32") for name, x in executor.arg_dict.items()}
arrays |= {"boxes": 20 * arrays["boxes"], "loss_label": np.float32(rng.randint(4, size=6))}
outputs = [x.asnumpy() for x in executor.forward(is_train=True, **arrays)]
executor.backward([mx.nd.array(x) for x in outputs])
recorded = {f"in/{name}": x for name, x in arrays.items()} | {f"out/{i}": x for i, x in enumerate(outputs)}
recorded |= {
    f"grad/{name}": executor.grad_dict[name].asnumpy() for name in ("data", "scores_weight", "classes_weight")
}
np.savez(HERE / "legacy.npz", symbol=symbol.tojson(), **recorded)
