"""A stand-in for CuPy that runs on the host, and refuses what CuPy refuses.

This module is the array namespace, and `ndarray` its array. Host arrays don't mix with it, nothing converts
to NumPy implicitly, and a function or keyword that `cupy_names.txt` doesn't list is an error. Where CuPy
computes less exactly than NumPy, so does this.
"""

import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

_LINES = Path(__file__).with_name("cupy_names.txt").read_text().splitlines()[1:]
_KEYWORDS = {name: frozenset(keywords) for name, *keywords in map(str.split, _LINES)}
_KEYWORDS |= {
    "lib.stride_tricks": frozenset(),
    "lib.stride_tricks.as_strided": frozenset({"x", "shape", "strides"}),
    "ufunc.at": frozenset({"a", "indices", "b"}),
    "ufunc.outer": _KEYWORDS["add"],
    "ufunc.reduce": frozenset({"axis", "dtype", "out", "keepdims"}),
    "ufunc.accumulate": frozenset({"axis", "dtype", "out"}),
    "ufunc.reduceat": frozenset({"indices", "axis", "dtype", "out"}),
}
_FROM_HOST = frozenset({"array", "asarray", "asanyarray", "ascontiguousarray"})
_ON_HOST = frozenset({"result_type", "promote_types", "can_cast", "issubdtype", "broadcast_shapes"})
# Functions whose first argument is a number, a shape or a sequence. For the others it must be an array.
_NO_ARRAY_FIRST = _FROM_HOST | frozenset(
    """arange bartlett blackman column_stack concat concatenate dstack einsum empty eye fft.fftfreq
    fft.rfftfreq full hamming hanning hstack identity indices isscalar kaiser linspace logspace ndim ones
    ravel_multi_index shape size stack tri tril_indices triu_indices vstack zeros""".split()  # noqa: SIM905
)
_WIDE_INTEGERS = ("int32", "int64", "uint32", "uint64")
_SCATTER_DTYPES = {
    "add": (*_WIDE_INTEGERS, "float16", "float32", "float64"),
    "subtract": ("int32", "uint32"),
    **dict.fromkeys(["maximum", "minimum"], (*_WIDE_INTEGERS, "float32", "float64")),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], _WIDE_INTEGERS),
}
_UFUNCS_WITH = {
    "at": tuple(_SCATTER_DTYPES),
    "reduce": ("add", "multiply"),
    "accumulate": ("add", "multiply"),
    "reduceat": ("add",),
}


def _fmod(x: Any, y: Any, **options: Any) -> Any:
    """Integers go through float64."""
    result = np.fmod(x, y, **options)
    if result.dtype.kind == "f":
        return result
    return np.where(y == 0, 0, np.fmod(x, y, dtype="float64")).astype(result.dtype)


def _floor_divide(x: Any, y: Any, **options: Any) -> Any:
    """Floats are floored after their quotient has been rounded."""
    return (
        np.floor(x / y, **options) if np.result_type(x, y).kind == "f" else np.floor_divide(x, y, **options)
    )


def _remainder(x: Any, y: Any, **options: Any) -> Any:
    if np.result_type(x, y).kind != "f":
        return np.remainder(x, y, **options)
    return np.subtract(x, _floor_divide(x, y) * y, **options)


def _add_reduceat(array: Any, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
    """Differences of running sums, in which a large element spoils all that follow."""
    array, stops = np.moveaxis(array, axis, -1), np.append(indices[1:], array.shape[axis])
    running = np.insert(array.cumsum(-1, dtype), 0, 0, axis=-1)
    sums = np.where(indices >= stops, array[..., indices], running[..., stops] - running[..., indices])
    return np.positive(np.moveaxis(sums, -1, axis), out=out)


_INEXACT: dict[str, Callable[..., Any]] = {
    "fmod": _fmod,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
}


def _unwrap(value: Any) -> Any:
    if isinstance(value, ndarray):
        return value._host
    if isinstance(value, np.ndarray):
        raise TypeError("a host array can't be mixed with device arrays; use xp.asarray")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    return value


def _wrap(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):  # on a device, even a reduction gives an array
        return ndarray(np.asarray(value))
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_wrap, value))
    return value


def _on_device(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        if "**" not in _KEYWORDS[name] and (lacking := options.keys() - _KEYWORDS[name]):
            raise TypeError(f"CuPy's {name} has no option {min(lacking)!r}")
        if options.get("kind", "stable") not in ("stable", None):
            raise ValueError(f"CuPy's {name} has only the kind 'stable'")
        if name in _FROM_HOST and isinstance(arguments[0], np.ndarray):
            arguments = (ndarray(arguments[0].copy()), *arguments[1:])
        return _wrap(function(*_unwrap(arguments), **{key: _unwrap(value) for key, value in options.items()}))

    return call


def _on_an_array(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        if arguments and isinstance(arguments[0], list | tuple | int | float):
            raise TypeError(f"CuPy's {name} takes an array first, got {type(arguments[0]).__name__}")
        return _on_device(function, name)(*arguments, **options)

    return call


def _refuse_lists(name: str, operands: tuple[Any, ...]) -> None:
    if any(isinstance(operand, list | tuple) for operand in operands):
        raise TypeError(f"CuPy's {name} takes no lists")


class _Ufunc:
    def __init__(self, ufunc: np.ufunc, name: str) -> None:
        self._ufunc, self._name = ufunc, name

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        _refuse_lists(self._name, arguments)
        return _on_device(self._compute, self._name)(*arguments, **options)

    def _compute(self, *arguments: Any, **options: Any) -> Any:
        return _INEXACT.get(self._ufunc.__name__, self._ufunc)(*arguments, **options)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        name = self._ufunc.__name__
        if method != "outer" and name not in _UFUNCS_WITH.get(method, ()):
            raise AttributeError(f"CuPy has no {name}.{method}")

        def call(*arguments: Any, **options: Any) -> Any:
            if method == "at" and arguments[0].dtype.name not in _SCATTER_DTYPES[name]:
                raise TypeError(f"CuPy's {name}.at can't scatter into {arguments[0].dtype}")
            function = _add_reduceat if method == "reduceat" else getattr(self._ufunc, method)
            return _on_an_array(function, f"ufunc.{method}")(*arguments, **options)

        return call


class ndarray:
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, host: Any) -> None:
        self._host = host

    @property
    def data(self) -> Any:
        return types.SimpleNamespace(ptr=self._host.ctypes.data)

    def get(self, out: Any = None) -> Any:
        out = np.empty(self.shape, self.dtype) if out is None else out
        self._require_alike(out)
        out[...] = self._host
        return out

    def set(self, host: Any) -> None:
        self._require_alike(host)
        if not self._host.flags.forc:
            raise RuntimeError("CuPy can't set an array that isn't contiguous")
        self._host[...] = host

    def _require_alike(self, host: Any) -> None:
        if not isinstance(host, np.ndarray) or (host.shape, host.dtype) != (self.shape, self.dtype):
            raise TypeError("CuPy copies only to and from a NumPy array of the same shape and dtype")

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a device array isn't converted to NumPy implicitly; use to_host")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if ufunc in _COMPARISONS.values():  # NumPy turns a scalar on the left into an array
            inputs = tuple(x.item() if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs)
        mirror = _member(ufunc, name if hasattr(np, name) else f"special.{name}")
        return (mirror if method == "__call__" else getattr(mirror, method))(*inputs, **options)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        name = ".".join([*function.__module__.split(".")[1:], function.__name__])
        return _member(function, name)(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if f"ndarray.{name}" not in _KEYWORDS:
            raise AttributeError(f"CuPy's arrays have no {name}")
        member = getattr(self._host, name)
        if name in ("item", "tolist", "tobytes") or not callable(member):
            return _wrap(member)
        return _on_device(member, f"ndarray.{name}")

    def __setitem__(self, index: Any, value: Any) -> None:
        _refuse_lists("assignment", (value,))
        self._host[_unwrap(index)] = _unwrap(value)

    def __iter__(self) -> Iterator[Any]:
        return map(_wrap, self._host)

    def __repr__(self) -> str:
        return f"strict.{self._host!r}"


def _delegate(name: str) -> Callable[..., Any]:
    return lambda self, *operands: _wrap(getattr(self._host, name)(*_unwrap(operands)))


def _operator(ufunc: np.ufunc, side: str = "") -> Callable[..., Any]:
    """`side` is the prefix in the operator's name: "r" if it is reflected, and "i" if it is in place."""

    def apply(self: ndarray, other: Any) -> Any:
        operands = (other, self) if side == "r" else (self, other)
        return _Ufunc(ufunc, ufunc.__name__)(*operands, out=self if side == "i" else None)

    return apply


# fmt: off
_ARITHMETIC: dict[str, np.ufunc] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "matmul": np.matmul, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift,
}
_COMPARISONS: dict[str, np.ufunc] = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal,
}
# fmt: on
for _name, _ufunc in (_ARITHMETIC | _COMPARISONS).items():
    for _side in ("", "r", "i") if _name in _ARITHMETIC else ("",):
        setattr(ndarray, f"__{_side}{_name}__", _operator(_ufunc, _side))
for _name in "neg", "pos", "abs", "invert", "getitem", "len", "bool", "int", "float":
    setattr(ndarray, f"__{_name}__", _delegate(f"__{_name}__"))


class _Module:
    def __init__(self, source: Any, name: str) -> None:
        self._source, self._name = source, name

    def __getattr__(self, name: str) -> Any:
        return _member(getattr(self._source, name), f"{self._name}.{name}")


def _member(member: Any, name: str) -> Any:
    if name not in _KEYWORDS:
        raise AttributeError(f"CuPy has no {name}")
    if isinstance(member, np.ufunc):
        return _Ufunc(member, name)
    if isinstance(member, types.ModuleType):
        return _Module(member, name)
    if name == "random.default_rng":
        return lambda seed: _Module(member(seed), "Generator")
    if isinstance(member, type) or not callable(member) or name in _ON_HOST:
        return member
    takes_numbers = name in _NO_ARRAY_FIRST or name.startswith(("random.", "Generator.", "special."))
    return (_on_device if takes_numbers else _on_an_array)(member, name)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if name == "special":
        import scipy.special

        return _Module(scipy.special, "special")
    return _member(getattr(np, name), name)
