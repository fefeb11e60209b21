"""Real MXNet as the oracle: record the table's first draws, or compare many more.

python -m tests.operators.oracle record [FAMILY]...
python -m tests.operators.oracle compare [--only REGEX] [--draws 100]
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
from pathlib import Path

from opserve.base.errors import OpserveError
from opserve.operators.registry import registry
from scripts.left_out import LEFT_OUT
from tests.operators import table
from tests.operators.packing import pack, unpack

MXNET_PYTHON = Path(__file__).parents[2] / ".venv-mxnet" / "bin" / "python"
# Without oneDNN, whose fusions change some answers, and without threads, so that errors arrive in order.
SETTINGS = {
    "MXNET_SUBGRAPH_BACKEND": "NONE",
    "MXNET_MKLDNN_ENABLED": "0",
    "MXNET_USE_MKLDNN_RNN": "0",
    "MXNET_ENGINE_TYPE": "NaiveEngine",
    "OMP_NUM_THREADS": "1",
}


class Oracle:
    def __init__(self):
        self.onednn = False
        self.start()

    def start(self):
        self.connection, far = multiprocessing.Pipe()
        command = [MXNET_PYTHON, Path(__file__).with_name("mxnet_side.py"), str(far.fileno())]
        settings = SETTINGS | ({"MXNET_MKLDNN_ENABLED": "1"} if self.onednn else {})
        self.process = subprocess.Popen(
            command, env=os.environ | settings, pass_fds=[far.fileno()], stderr=subprocess.DEVNULL
        )
        far.close()

    def stop(self):
        self.process.kill()
        self.process.wait()

    def ask(self, row, sample):
        if sample.onednn != self.onednn:
            self.onednn = sample.onednn
            self.stop()
            self.start()
        backward = sample.mxnet == "all" and row.differentiable(table.bind(row.op, sample), sample)
        question = {"op": row.op, "kwargs": table.text_kwargs(sample), "inputs": sample.inputs}
        question |= {"storage": sample.storage, "is_train": sample.is_train, "wrt": backward or []}
        self.connection.send_bytes(pack(question))
        try:
            answer = unpack(self.connection.recv_bytes()) if self.connection.poll(120) else {"error": "hung"}
        except (EOFError, ConnectionError):
            answer = {"error": "crashed"}
        if "error" in answer:  # an error leaves MXNet's engine in a bad state
            self.stop()
            self.start()
            raise RuntimeError(f"MXNet: {answer['error']}")
        return answer


def record(oracle, rows):
    answers = {row.family: {} for row in rows}
    for row in rows:
        for seed in range(row.recorded):
            if (sample := row.draw(seed)).mxnet != "none":
                answer = oracle.ask(row, sample) | {"fingerprint": table.fingerprint(sample)}
                answers[row.family][row.key(seed)] = answer
    for family, recorded in answers.items():
        (table.RECORDED / f"{family}.msgpack").write_bytes(pack(recorded))
    return 0


def unaccounted():
    """MXNet's operators that are neither built in nor listed in the manual as missing."""
    program = "import mxnet; print(*mxnet.operator.get_all_registered_operators())"
    names = subprocess.check_output([MXNET_PYTHON, "-c", program], text=True).split()
    left_out = "|".join(pattern for pattern, _, _ in LEFT_OUT)
    return [name for name in names if name not in registry.builtins and not re.fullmatch(left_out, name)]


def compare(oracle, rows, draws):
    passed = failed = 0
    for name in unaccounted():
        print(f"{name}: neither built in nor in scripts/left_out.py")
        failed += 1
    for row in rows:
        for seed in range(draws):
            if (sample := row.draw(seed)).mxnet == "none":
                continue
            try:
                table.assert_matches(row, sample, oracle.ask(row, sample))
                passed += 1
            except (AssertionError, RuntimeError, OpserveError) as error:
                shapes = [f"{x.dtype}{list(x.shape)}" for x in sample.inputs]
                print(f"{row.key(seed)} {sample.kwargs} {shapes}: {' '.join(str(error).split())[:300]}")
                failed += 1
                break
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0 or not passed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("families", nargs="*")
    parser.add_argument("--only", default="", help="a regular expression over operators, for compare")
    parser.add_argument("--draws", default=100, type=int)
    options = parser.parse_args()
    rows = [row for row in table.load_rows() if not options.families or row.family in options.families]
    oracle = Oracle()
    try:
        if options.action == "record":
            return record(oracle, rows)
        return compare(oracle, [row for row in rows if re.search(options.only, row.op)], options.draws)
    finally:
        oracle.stop()


if __name__ == "__main__":
    sys.exit(main())
