"""The built-in operators and passes. Importing a module registers those that it defines."""

import importlib
import pkgutil

from opserve.base.system import collector_paused
from opserve.operators.registry import registry

_FOLDERS = (
    "primitives",
    "composites",
    "dialects.mxnet.operators",
    "dialects.mxnet.composites",
    "dialects.onnx.operators",
    "passes",
    "dialects.passes",
)

with collector_paused():
    for _folder in _FOLDERS:
        _package = importlib.import_module(f"opserve.{_folder}")
        for _module in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."):
            importlib.import_module(_module.name)

registry.has_all_builtins = True
