"""What the benchmarks share."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
WORK = ROOT / "build" / "bench"
MXNET_PYTHON = ROOT / ".venv-mxnet" / "bin" / "python"


def environment(threads, **more):
    """A process's variables, less any that pin OpenBLAS to an older processor."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    return kept | {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads), **more}


def heading(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def note(text):
    print(text, file=sys.stderr, flush=True)
