"""How each of our operators is written in ONNX, a module per family. Importing one registers its rules."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
