"""Importing plugins: files, modules, and the `opserve.plugins` entry-point group."""

import importlib
import importlib.metadata
import importlib.util
import pkgutil
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from opserve.operators.registry import Origins
from opserve.operators.versions import imports_in

_folders: set[Path] = set()  # that plugins have put on Python's path


def load_plugins(plugins: Iterable[str]) -> dict[str, list[str]]:
    """Import the installed plugins, then each file, folder or module named. Gives what each defined."""
    defined = {}
    for entry_point in importlib.metadata.entry_points(group="opserve.plugins"):
        earlier = len(Origins.claimed)
        entry_point.load()
        defined[entry_point.value] = Origins.claimed[earlier:]
    for plugin in plugins:
        start, before, are_new = len(Origins.claimed), set(sys.modules), []
        for source, load in _sources(plugin):
            earlier = len(Origins.claimed)
            are_new.append(load().__name__ not in before)
            defined[source] = Origins.claimed[earlier:]
        if len(Origins.claimed) == start and all(are_new):
            warnings.warn(
                f"the plugin {plugin} defines no operator or pass; that takes @opserve.op, "
                "@opserve.register, @opserve.graph_pass or, for MXNet's, `import opserve.mxnet as mx`",
                stacklevel=2,
            )
    return defined


def _sources(plugin: str) -> Iterator[tuple[str, Callable[[], ModuleType]]]:
    path = Path(plugin)
    if (path / "__init__.py").exists() or path.is_file():
        yield plugin, partial(_load_path, path.resolve())
    elif path.is_dir():
        for file in sorted(path.glob("[!_.]*.[pP][yY]")):
            yield str(file), partial(_load_path, file.resolve())
    elif path.suffix.lower() == ".py" or len(path.parts) > 1:
        raise FileNotFoundError(f"the plugin {plugin} doesn't exist")
    else:
        yield plugin, partial(_load_module, plugin)


def _load_module(name: str) -> ModuleType:
    top = name.partition(".")[0]
    if not top or importlib.util.find_spec(top) is None:
        if not top or PathFinder.find_spec(top, [str(Path.cwd())]) is None:
            raise ModuleNotFoundError(
                f"the plugin {name} is no file, folder or module, here or on Python's path"
            )
        sys.path.append(str(Path.cwd()))
    return _with_submodules(partial(importlib.import_module, name))


def _load_path(path: Path) -> ModuleType:
    """A file or a package, under its own name if that is free."""
    file = path / "__init__.py" if path.is_dir() else path
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(file):
            return module  # named twice, or imported by another plugin
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that a plugin called random.py hides nothing
    _check_neighbours(path)
    name = path.name if path.is_dir() else path.stem
    if name in sys.modules or "." in name or _origin(name) != file:
        name = f"opserve_plugin_{len(sys.modules)}"

    def execute() -> ModuleType:
        loader = SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module

    return _with_submodules(execute)


def _with_submodules(load: Callable[[], ModuleType]) -> ModuleType:
    """A package that defines nothing itself stands for its modules, as a folder does for its files."""
    start, before = len(Origins.claimed), set(sys.modules)
    module = load()
    if len(Origins.claimed) == start and module.__name__ not in before:
        for found in pkgutil.iter_modules(getattr(module, "__path__", [])):
            if not found.name.startswith("_") and not found.ispkg:
                importlib.import_module(f"{module.__name__}.{found.name}")
    return module


def _origin(name: str, folder: Path | None = None) -> Path | None:
    """The file, or the plain folder, that `import name` reaches; with `folder`, from there alone."""
    if folder is None and name in sys.modules:
        spec = sys.modules[name].__spec__
    else:
        spec = importlib.util.find_spec(name) if folder is None else PathFinder.find_spec(name, [str(folder)])
    places = [] if spec is None else [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return next(map(Path, places), None)


def _check_neighbours(plugin: Path) -> None:
    """All plugins share Python's one set of module names, so a helper's name must reach that helper."""
    pending, seen = [plugin], set[str]()
    while pending:
        for name in _imported_names(importer := pending.pop()) - seen:
            seen.add(name)
            meant = _origin(name, plugin.parent)
            if meant is None or meant == plugin or name in sys.stdlib_module_names:
                continue
            pending.append(meant.parent if meant.name == "__init__.py" else meant)
            found = _origin(name)
            if found is None or found == meant or _are_twins(found, meant):
                continue
            clash = f"{importer} imports {name!r}, and would get {found} in place of {meant}"
            if any(found.is_relative_to(folder) for folder in _folders - {plugin.parent}):
                raise ImportError(f"{clash}; rename one, or make a package of each and import relatively")
            if not meant.is_dir():
                warnings.warn(clash, stacklevel=2)
    _folders.add(plugin.parent)


def _imported_names(path: Path) -> set[str]:
    files = path.glob("*.py") if path.is_dir() else [path] * (path.suffix.lower() == ".py")
    return {name.partition(".")[0] for x in files for level, name in imports_in(x.read_bytes()) if not level}


def _are_twins(first: Path, second: Path) -> bool:
    """Copies of one file mean the same, unless they look at where they lie."""
    if first.is_dir() or second.is_dir() or first.name == "__init__.py":
        return False
    return (text := first.read_bytes()) == second.read_bytes() and b"__file__" not in text
