"""Importing plugins: files, modules, and the `opserve.plugins` entry-point group."""

import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path


def load_plugins(plugins: Iterable[str]) -> None:
    """Import the installed plugins, then each file, folder of files or module that is named."""
    for entry_point in importlib.metadata.entry_points(group="opserve.plugins"):
        entry_point.load()
    for plugin in plugins:
        path = Path(plugin)
        if path.is_dir() and not (path / "__init__.py").exists():
            for file in sorted(path.glob("[!_.]*.py")):
                _load_file(file.resolve())
        elif path.is_dir():
            sys.path.insert(0, str(path.resolve().parent))
            importlib.import_module(path.resolve().name)
        elif path.suffix == ".py" or len(path.parts) > 1:
            _load_file(path.resolve(strict=True))
        else:
            importlib.import_module(plugin)


def _load_file(path: Path) -> None:
    if any(getattr(module, "__file__", None) == str(path) for module in list(sys.modules.values())):
        return  # named twice, or imported by another plugin
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that a plugin called random.py hides nothing
    name = path.stem
    taken = (
        name in sys.modules
        or "." in name
        or getattr(importlib.util.find_spec(name), "origin", None) != str(path)
    )
    if taken:
        name = f"opserve_plugin_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
