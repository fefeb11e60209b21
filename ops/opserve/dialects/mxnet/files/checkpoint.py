"""Which files a checkpoint's name stands for. Where two would do, neither is taken."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from opserve.base.errors import InvalidGraph, TooLarge

_SYMBOL = re.compile(r"(.*?)(?:(?:^|-)symbol)?\.json", re.IGNORECASE)
_PARAMS = re.compile(r"((.*?)(?:-([0-9]+))?)\.params", re.IGNORECASE)
_NODES = re.compile(rb'"nodes"\s*:\s*\[')
_HEAD_SIZE = 1 << 16
MAX_FILES = 10_000


class Checkpoint(NamedTuple):
    symbol: Path
    params: Path | None

    def __str__(self) -> str:
        if is_onnx(self.symbol):
            return str(self.symbol)
        return f"{self.symbol} and {self.params or 'no .params file'}"


def find_checkpoint(path: Path) -> Checkpoint:
    """From a prefix, either file, or a folder with one model. Where no epoch is named, the last is taken."""
    if path.is_file() and not _PARAMS.fullmatch(path.name):
        return Checkpoint(path, _Folder(path.parent).params_of(path))
    beside = _Folder(path.parent)
    symbols = beside.symbols_of(path) if path.is_file() else beside.symbols_with(path.name)
    if not symbols and path.is_dir():
        symbols = _Folder(path).models() or models_in(path) or models_under(path)
    if not symbols:
        is_prefix = path.suffix.lower() not in (".json", ".params", ".onnx") and not path.is_dir()
        lacking = f"{path}-symbol.json doesn't exist" if is_prefix else "no symbol file belongs to it"
        if path.is_dir():
            lacking = "it holds no symbol file and no .onnx file"
        raise FileNotFoundError(
            f"there is no model at {path}: {lacking if path.exists() or is_prefix else 'no such file'}"
        )
    symbol = only(symbols, f"the symbol of {path}")
    return Checkpoint(symbol, path if path.is_file() else _Folder(symbol.parent).params_of(symbol))


def models_in(folder: Path) -> list[Path]:
    """Its symbol files and ONNX files."""
    onnx_files = (file for file in sorted(folder.iterdir()) if is_onnx(file) and file.name[:2] != "._")
    return [*_Folder(folder).models(), *onnx_files]


def models_under(folder: Path) -> list[Path]:
    """Those at any depth. Hidden folders are left out, since they hold drafts, caches and older copies."""
    models, seen, count = [], set(), 0
    for inner, folders, files in os.walk(folder, followlinks=True):
        if (count := count + len(folders) + len(files)) > MAX_FILES:
            raise TooLarge(f"{folder} holds more than {MAX_FILES:,} files; name the model's own file")
        if (real := os.path.realpath(inner)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        models += models_in(Path(inner))
    return models


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def epochs_of(symbol: Path) -> dict[Path, int | None]:
    """The params files that belong to a symbol file by their names, whether or not it exists yet."""
    return _Folder(symbol.parent).epochs(symbol)


def only(files: list[Path], role: str) -> Path:
    if len(files) > 1:
        common = os.path.commonpath([file.parent for file in files])
        names = ", ".join(str(file.relative_to(common)) for file in files[:10])
        raise InvalidGraph(f"each of {names} could be {role}; name the file that you mean")
    return files[0]


def _prefix(symbol: Path) -> str:
    return found[1] if (found := _SYMBOL.fullmatch(symbol.name)) else symbol.name


def _graphs_among(files: Iterable[Path]) -> list[Path]:
    """Models come with other JSON too, such as a config or a vocabulary."""

    def has_nodes(file: Path) -> bool:
        with file.open("rb") as opened:
            return bool(_NODES.search(opened.read(_HEAD_SIZE).replace(b"\0", b"")))

    return [file for file in files if file.stem.lower().endswith("symbol") or has_nodes(file)]


class _Folder:
    def __init__(self, path: Path) -> None:
        files = sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else []
        files = [file for file in files if not file.name.startswith("._")]  # macOS's companions
        self._jsons = [file for file in files if _SYMBOL.fullmatch(file.name)]
        self._params = {file: found for file in files if (found := _PARAMS.fullmatch(file.name))}

    def models(self) -> list[Path]:
        return _graphs_among(self._jsons)

    def symbols_with(self, prefix: str) -> list[Path]:
        found = _graphs_among(file for file in self._jsons if _prefix(file) == prefix)
        return [file for file in found if file.stem != prefix] or found

    def _owners(self, params: Path) -> list[Path]:
        """net-2.params is the model net-2's if there is one, and otherwise epoch 2 of net."""
        whole, prefix, _ = self._params[params].groups()
        return self.symbols_with(whole) or self.symbols_with(prefix)

    def symbols_of(self, params: Path) -> list[Path]:
        return self._owners(params) or [file for file in self.models() if not self.epochs(file)]

    def epochs(self, symbol: Path) -> dict[Path, int | None]:
        prefix = _prefix(symbol)
        epochs: dict[Path, int | None] = {}
        for file, found in self._params.items():
            if prefix == found[1]:
                epochs[file] = None
            elif prefix == found[2] and not self.symbols_with(found[1]):
                epochs[file] = int(found[3])
        return epochs

    def params_of(self, symbol: Path) -> Path | None:
        if is_onnx(symbol):
            return None
        epochs = self.epochs(symbol)
        files = list(epochs)
        if not files and self.models() == [symbol]:  # the folder's one model, whose files have other names
            files = list(self._params)
        elif None not in epochs.values():
            last = max((epoch or 0 for epoch in epochs.values()), default=0)
            files = [file for file in files if epochs[file] == last]
        return only(files, f"the weights of {symbol}") if files else None
