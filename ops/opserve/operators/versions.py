"""A plugin's default version: a digest of its file, and of the user's modules that it imports."""

import ast
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_NOT_THE_USERS = {
    "opserve",
    "opserve_client",
    "opserve_service",
    "numpy",
    "scipy",
    "__main__",
    *sys.stdlib_module_names,
}
_INSTALLED = {"site-packages", "dist-packages"}


def version_of(source: Any) -> str | None:
    """Only the files' contents count, so it is the same in any folder."""
    if not (texts := users_files(source)):
        return None
    imported = b"".join(hashlib.sha256(text).digest() for text in texts[1:])
    return hashlib.sha256(texts[0] + imported).hexdigest()[:12]


def users_files(source: Any) -> list[bytes]:
    """The contents of its file, and of those that it imports. Nothing is imported to find them."""
    source = inspect.unwrap(source)
    try:
        first = Path(inspect.getfile(source))
        texts = {first: first.read_bytes()}
    except (OSError, TypeError):  # as in a notebook
        return []
    pending, package = [first], source.__module__.partition(".")[0]
    while pending:
        importer = pending.pop()
        for file in _imported_files(importer, texts[importer], package):
            if file not in texts and file.is_file():
                texts[file] = file.read_bytes()
                pending += [file] * (file.suffix == ".py")
    return [*texts.values()]


def _imported_files(importer: Path, text: bytes, package: str) -> Iterator[Path]:
    """An installed plugin's own package counts, as no other installed one does."""
    for level, name in imports_in(text):
        top, *rest = parts = name.split(".")
        if level:
            folder = importer.joinpath(*[".."] * level)
            yield from (folder.resolve() / "__init__.py", *_files_below([str(folder.resolve())], parts))
        elif top not in _NOT_THE_USERS and (spec := _top_level(top)):
            folders = list(spec.submodule_search_locations or ())
            files = [*_file_of(spec), *_files_below(folders, rest)]
            yield from (x for x in files if top == package or _INSTALLED.isdisjoint(x.parts))


def _top_level(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    return importlib.util.find_spec(name)


def _file_of(spec: ModuleSpec) -> list[Path]:
    return [Path(spec.origin)] if spec.origin else []


def _files_below(folders: Sequence[str], parts: Sequence[str]) -> Iterator[Path]:
    """The modules along a dotted name, for as long as its parts are modules."""
    for part in parts:
        if spec := PathFinder.find_spec(part, folders):
            yield from _file_of(spec)
        # Not the spec's folders: those of a package without __init__.py are looked up on Python's path.
        folders = [str(Path(folder, part)) for folder in folders if Path(folder, part).is_dir()]


@lru_cache(maxsize=256)
def imports_in(text: bytes) -> list[tuple[int, str]]:
    """What a module may import, in its functions too: the number of leading dots, and the name."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return []  # importing it says so, if it is ever imported
    found: list[tuple[int, str]] = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                found += [(0, x.name) for x in names]
            case ast.ImportFrom(module=module, names=names, level=level):
                found += [(level, f"{module}.{x.name}" if module else x.name) for x in names]
            case ast.Call(
                func=ast.Attribute(attr="import_module") | ast.Name(id="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ) if name.strip("."):
                found.append((len(name) - len(name.lstrip(".")), name.lstrip(".")))
    return found
