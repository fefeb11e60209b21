"""Inputs from files, and outputs to NumPy's."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opserve.base.arrays import FLOAT32, STRING, Array, DType, as_dtype, is_text
from opserve.base.bare import fitted
from opserve.base.errors import InvalidInput, excerpt
from opserve.base.files import replacing
from opserve.base.specs import Spec
from opserve_service.cli.images import ENDINGS, Preparation


def read_inputs(items: Sequence[str], wanted: Mapping[str, Any], images: Preparation) -> dict[str, Array]:
    """`wanted` has the shape and dtype of each of the model's inputs, where those are known."""
    inputs: dict[str, Array] = {}

    def chosen(name: str, path: str) -> str:
        if not name and len(wanted) != 1:
            raise InvalidInput(f"say which input {path} is, as NAME={path}; there are {', '.join(wanted)}")
        return name or next(iter(wanted))

    def spec(name: str) -> Spec:
        x = wanted.get(name, Spec(None, None))
        return Spec(x.shape, None if x.dtype is None else as_dtype(x.dtype))

    for item in items:
        name, _, path = ("", "", item) if "=" not in item or Path(item).exists() else item.partition("=")
        if path.lower().endswith(ENDINGS):
            shape, dtype = spec(name := chosen(name, path))
            found = {name: images.read(path, shape, FLOAT32 if dtype is None else dtype)}
        else:
            found = _arrays(path)
            if list(found) == ["arr_0"] or (name and len(found) == 1):
                found = {chosen(name, path): found.popitem()[1]}
            elif name:
                raise InvalidInput(f"{path} has {len(found)} arrays, so it can't be the input {name!r}")
        for name, array in found.items():
            if name in inputs:
                raise InvalidInput(f"input {excerpt(name)} is given twice")
            try:
                inputs[name] = _converted(array, spec(name).dtype)
            except InvalidInput as error:
                raise error.at(f"{path}, as input {excerpt(name)}") from None
    return inputs


def _arrays(path: str) -> dict[str, Array]:
    """By name. An array that has none is called what `np.savez` calls it."""
    try:
        loaded = np.load(path, allow_pickle=False)
        found = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        found = {}
    if not found or not all(isinstance(array, np.ndarray) for array in found.values()):
        raise InvalidInput(f"{path} is not a whole .npy or .npz file without pickles, nor a .jpg or .png")
    return found


def _converted(array: Array, dtype: DType | None) -> Array:
    """NumPy saves float64 and int64 unless it is told otherwise, so a file's dtype says little."""
    if dtype is None or is_text(dtype) or array.dtype.kind not in "biuf" + dtype.kind:
        return array
    converted = fitted(array, dtype)
    if array.dtype.kind in "iu" and dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            rounded = array[converted.astype(array.dtype) != array]
        if rounded.size:
            raise InvalidInput(f"{dtype} would round {rounded[0]}; save the array as floats to allow that")
    return converted


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    if not (path.suffix == ".npz" or (path.suffix == ".npy" and len(outputs) == 1)):
        raise InvalidInput(
            f"{len(outputs)} output(s) can't be saved as {path.name}; use .npz, or .npy for one"
        )
    arrays = {name: _without_objects(name, array) for name, array in outputs.items()}
    with replacing(path) as (draft,):
        if path.suffix == ".npy":
            np.save(draft, *arrays.values())
            return
        with zipfile.ZipFile(draft, "w") as archive:  # np.savez can't save an array named "file"
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _without_objects(name: str, array: Array) -> Array:
    """Text in NumPy's dtypes of fixed width. Any other would be pickled, which `np.load` refuses."""
    if not is_text(array.dtype):
        return array
    items = array.ravel().tolist()
    fixed = np.array(items, "U" if array.dtype == STRING else "S")
    if fixed.tolist() != items:
        raise InvalidInput(f"output {excerpt(name)} has trailing zero bytes, which .npy drops; use --json")
    return fixed.reshape(array.shape)
