"""Rewrite the ends of docs/tracing.md and docs/onnx.md, which list what is supported."""

import importlib
import pkgutil
import sys
from pathlib import Path

import numpy as np
import onnx.defs

import opserve.tracing
from opserve.dialects.onnx.operators.operator import OnnxOperator
from opserve.dialects.onnx.operators.packing import PACKED_CONSTANT
from opserve.operators.registry import registry
from opserve.primitives.ufuncs import SPECIAL, UFUNCS
from opserve.tracing.dispatch import UFUNC_METHODS
from opserve.tracing.owners import module_of
from opserve.tracing.scipy.stats import _FAMILIES
from opserve.tracing.stand_in import FUNCTIONS, METHODS

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- `make docs` writes the rest. -->\n"


def table(heading, rows):
    cells = {title: ", ".join(f"`{name}`" for name in sorted(set(names))) for title, names in rows.items()}
    return f"\n| {heading} |\n|---|---|\n" + "".join(
        f"| {title} | {x} |\n" for title, x in cells.items() if x
    )


def public_name(covered):
    """The module that users import a function, a class or a class's method from, and its name there."""
    thing, *method = covered if isinstance(covered, tuple) else [covered]
    name = thing.__name__
    parts = module_of(thing).split(".")
    homes = [".".join(parts[:count]) for count in range(1, len(parts) + 1) if parts[count - 1][0] != "_"]
    if isinstance(thing, np.ufunc) and not hasattr(np, name):
        homes = ["scipy.special"]
    home = next((x for x in homes if getattr(sys.modules.get(x), name, None) is thing), None)
    home = home or ".".join(parts[:2])
    name = name.removesuffix("_gen").removesuffix("_frozen")  # the classes of a distribution
    return home, ".".join([name, *method]).removesuffix(".__call__")


def traced_functions():
    for module in pkgutil.walk_packages(opserve.tracing.__path__, "opserve.tracing."):
        importlib.import_module(module.name)
    modules = {"scipy.special": [*SPECIAL], "scipy.stats": [*_FAMILIES]}
    for home, name in map(public_name, FUNCTIONS):
        modules.setdefault(home, []).append(name)
    rows = {
        "ufuncs": [name for name in UFUNCS if isinstance(getattr(np, name, None), np.ufunc)],
        "ufuncs' methods": [f"{ufunc.__name__}.{method}" for ufunc, method in UFUNC_METHODS],
        "arrays' methods": [name for name in METHODS if hasattr(np.ndarray, name) and name[0] != "_"],
    }
    return table("Of | Covered", rows | {f"`{home}`": modules[home] for home in sorted(modules)})


def onnx_operators():
    domains = {"": {"Constant"}}
    for operator in registry.builtins.values():
        if isinstance(operator, OnnxOperator) and operator.name != PACKED_CONSTANT:
            domains.setdefault(operator.domain, set()).add(operator.op_type)
    ours = domains.pop("")
    missing = {x.name for x in onnx.defs.get_all_schemas() if not x.domain} - ours
    rows = {f"{len(ours)} supported": ours, f"{len(missing)} missing": missing}
    rows |= {f"{len(names)} of `{domain}`": names for domain, names in sorted(domains.items())}
    return table("Status | Operators", rows)


def pages():
    for path, make in (DOCS / "tracing.md", traced_functions), (DOCS / "onnx.md", onnx_operators):
        yield path, path.read_text().partition(MARK)[0] + MARK + make()


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
