"""Inputs from, and outputs to, NumPy's files."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opserve.arrays import Array
from opserve.errors import InvalidInput


def read_inputs(items: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """`names` are the model's inputs, for a file that doesn't name its own."""
    arrays: dict[str, Array] = {}
    for item in items:
        name, _, path = ("", "", item) if "=" not in item or Path(item).exists() else item.partition("=")
        try:
            loaded = np.load(path, allow_pickle=False)
            found = {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile):
            raise InvalidInput(f"{path} is not a whole .npy or .npz file of numbers") from None
        if list(found) in ([""], ["arr_0"]):
            if not name and len(names) != 1:
                raise InvalidInput(f"say which input {path} is, as NAME={path}; there are {', '.join(names)}")
            found = {name or names[0]: found.popitem()[1]}
        arrays |= found
    return arrays


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    if path.suffix == ".npz":
        np.savez(path, **outputs)
    elif path.suffix == ".npy" and len(outputs) == 1:
        np.save(path, *outputs.values())
    else:
        raise InvalidInput(
            f"{len(outputs)} output(s) can't be saved as {path.name}; use .npz, or .npy for one"
        )
