"""Operators and passes that misbehave on request, and some that report on their worker."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import opserve

_reused = np.zeros(1 << 16, "float32")


@opserve.op(shape="(...)->(...)")
def misbehave(data, *, how: str = "", seconds: float = 0, mark: str = ""):
    """Return the data, unless told otherwise."""
    if mark:
        Path(mark).touch()
    time.sleep(seconds)
    actions = {
        "raise": lambda: 1 // 0,
        "count": lambda: (data, data),
        "shape": lambda: data[:1],
        "dtype": lambda: data.astype("int32"),
        "text": lambda: "done",
        "write": lambda: data.fill(0),
        "segfault": lambda: ctypes.string_at(0),
        "exit": lambda: sys.exit(3),
        "memory": lambda: np.empty(1 << 60, "uint8"),
        "fork and crash": lambda: os._exit(1) if os.fork() else time.sleep(60),
        "hang": lambda: time.sleep(60),
        "hang in native code": lambda: ctypes.PyDLL(None).sleep(60),
        "spawn and hang": lambda: (subprocess.Popen(["sleep", "60"]), ctypes.PyDLL(None).sleep(60)),
    }
    return actions[how]() if how else data


@opserve.op(shape="(n,k)->(n,k)", batch_size=8, batch_wait=0.2)
def batched(data, *, by: float = 2):
    """Scale. It reuses its result's memory."""
    if np.isnan(data).any():
        raise opserve.InvalidInput("NaN")
    if np.isinf(data).any():
        ctypes.string_at(0)
    return np.multiply(data, by, out=_reused[: data.size].reshape(data.shape))


@opserve.op(shape="(n,k),(m,k)->(n,m)", batch_size=8, batch_wait=0.2)
def pairwise(left, right):
    """Opts for batching, though its rows aren't independent."""
    return left @ right.T


@opserve.graph_pass
def break_graph(graph, *, how: str):
    """Fail, or leave a broken graph."""
    first = next(node for node in graph.nodes if node.inputs)
    if how == "cycle":
        first.inputs = [graph.outputs[0], *first.inputs[1:]]
    elif how == "lose":
        graph.args.clear()
    elif how == "write":
        next(iter(graph.args.values())).fill(0)
    elif how == "empty":
        graph.outputs = []
    else:
        graph.add(how, graph.outputs[0])


@opserve.op(shape="(n,k)->(n,k)", batch_size=2, batch_wait=0.5)
def fragile(data):
    """After a batch, its worker dies at the last moment: with the replies written, and not yet announced."""
    if len(data) > 100:
        sys.modules["__main__"].Worker.send = lambda *_: os._exit(1)
    return data + 1


@opserve.op(shape="(n,k)->(?,k)", batch_size=2, batch_wait=0.5)
def repeated(data):
    """Each row as often as its first number says."""
    return np.repeat(data, data[:, 0].astype(int), axis=0)


@opserve.op(shape="(n,k)->(n,?)", batch_size=2, batch_wait=0.5)
def trimmed(data):
    """Without the columns that are zero throughout."""
    return data[:, data.any(axis=0)]


@opserve.op(shape="(...)->(...)", timeout=3600)
def crawl(data, *, steps: int, seconds: float = 0, gate: str = "", progress: opserve.Progress):
    """Report each step. Then wait until the file `gate` exists, and refuse NaN."""
    for step in np.arange(steps):
        time.sleep(seconds)
        progress(step + 1, steps)
    while gate and not Path(gate).exists():
        time.sleep(0.01)
    if np.isnan(data).any():
        raise opserve.InvalidInput("NaN")
    return data
