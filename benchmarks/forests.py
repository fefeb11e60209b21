"""Random forests of 100 trees from scikit-learn, beside ONNX Runtime."""

import re
from contextlib import ExitStack

import numpy as np

from benchmarks.common import WORK, heading, row
from benchmarks.turns import Engine, Turns

FOLDER = WORK / "forests"
ROWS = (1, 10_000)
DATA = ("breast_cancer", "digits", "synthetic")


def prepare(name):
    """A folder for each number of rows. Those are drawn from a third of the data that wasn't trained on."""
    from skl2onnx import to_onnx
    from sklearn import datasets, ensemble, model_selection

    if name == "synthetic":  # which gives deep trees
        x, y = datasets.make_classification(30_000, 20, n_informative=10, random_state=0)
    else:
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    x, unseen, y, _ = model_selection.train_test_split(
        x.astype("float32"), y, test_size=1 / 3, random_state=0
    )
    forest = ensemble.RandomForestClassifier(100, random_state=0).fit(x, y)
    model = to_onnx(forest, x[:1], options={"zipmap": False}).SerializeToString()
    for count in ROWS:
        (folder := FOLDER / f"{name}_{count}").mkdir(parents=True, exist_ok=True)
        (folder / "model.onnx").write_bytes(model)
        np.savez(folder / "inputs.npz", X=np.random.default_rng(0).choice(unseen, count))


def main(options):
    heading("A forest of 100 trees, in µs", "Data", "Rows", "Threads", "opserve", "ONNX Runtime", "Ratio")
    for name in (x for x in DATA if re.search(options.only, f"forest_{x}")):
        if not (FOLDER / f"{name}_{ROWS[-1]}" / "inputs.npz").exists():
            prepare(name)
        for count, threads in ((count, threads) for count in ROWS for threads in (1, 2)):
            with ExitStack() as stack:
                engines = ours, runtime = [
                    stack.enter_context(Engine(engine, FOLDER / f"{name}_{count}", 1, threads))
                    for engine in ("opserve", "onnxruntime")
                ]
                if threads == 1:  # with more, ONNX Runtime adds in another order, which decides tied votes
                    truth = runtime.answer
                assert ours.agrees_with(truth), f"{name}: our answers aren't ONNX Runtime's"
                turns = Turns(engines)
            times = (f"{1e3 * time:,.1f}" for time in turns.milliseconds.values())
            row(name, f"{count:,}", threads, *times, f"{turns.ratio(ours, [runtime]):.2f}")
