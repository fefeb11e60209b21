"""Rewrite the ends of docs/tracing.md and docs/onnx.md, which list what is supported."""

from pathlib import Path

import numpy as np
import onnx.defs

from opserve.dialects.onnx.operators.operator import PREFIX
from opserve.operators.registry import registry
from opserve.primitives.ufuncs import SPECIAL, UFUNCS
from opserve.tracing.dispatch import UFUNC_METHODS
from opserve.tracing.stand_in import FUNCTIONS, METHODS
from opserve.tracing.symbolic import UNDISPATCHED

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- `make docs` writes the rest. -->\n"


def table(heading, rows):
    cells = {title: ", ".join(f"`{name}`" for name in sorted(set(names))) for title, names in rows.items()}
    return f"\n| {heading} |\n|---|---|\n" + "".join(
        f"| {title} | {x} |\n" for title, x in cells.items() if x
    )


def traced_functions():
    rows = {
        "ufuncs": [name for name in UFUNCS if isinstance(getattr(np, name, None), np.ufunc)],
        "ufuncs' methods": [f"{ufunc.__name__}.{method}" for ufunc, method in UFUNC_METHODS],
        "arrays' methods": [name for name in METHODS if hasattr(np.ndarray, name) and name[0] != "_"],
    }
    for function in FUNCTIONS:
        rows.setdefault(f"`{function.__module__}`", []).append(function.__name__)
    return table("Of | Covered", rows | {"`scipy.special`": [*SPECIAL, *UNDISPATCHED]})


def onnx_operators():
    ours = {name.removeprefix(PREFIX) for name in registry.builtins if name.startswith(PREFIX)} | {"Constant"}
    missing = {x.name for x in onnx.defs.get_all_schemas() if not x.domain} - ours
    return table("Status | Operators", {f"{len(ours)} supported": ours, f"{len(missing)} missing": missing})


def pages():
    for path, make in (DOCS / "tracing.md", traced_functions), (DOCS / "onnx.md", onnx_operators):
        yield path, path.read_text().partition(MARK)[0] + MARK + make()


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
