"""A stand-in for CuPy that runs on the host, and refuses what CuPy refuses.

This module is the array namespace, and `ndarray` its array. Host arrays don't mix with it, nothing converts
to NumPy implicitly, and functions and options that CuPy 14 lacks are errors.
"""

import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_MISSING = frozenset(
    """block bmat ctypeslib emath errstate frompyfunc geomspace histogram_bin_edges insert ma matrix matvec
    nanpercentile nanquantile ndenumerate nditer polyder polydiv polyint seterr spacing unstack vecdot vecmat
    ctypes getfield resize setfield setflags to_device""".split()  # noqa: SIM905
)
_MISSING_OPTIONS = frozenset({"where", "initial", "stable", "subok", "like", "device", "mean"})
_MISSING_OPTIONS_OF = {"take": "mode", "put_along_axis": "mode", "cumsum": "include_initial"}
_GENERATOR_METHODS = frozenset({"random", "uniform", "standard_normal", "integers", "exponential", "gamma"})
# Functions that take lists of numbers, as shapes or as data to copy in. All others take arrays.
_FROM_HOST = frozenset({"array", "asarray", "ascontiguousarray"})
_ON_HOST = frozenset({"result_type", "promote_types", "can_cast", "issubdtype", "broadcast_shapes"})
_SCATTER_DTYPES = ("int32", "uint32", "uint64", "float16", "float32", "float64")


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
        if lacking := options.keys() & {*_MISSING_OPTIONS, _MISSING_OPTIONS_OF.get(name)}:
            raise TypeError(f"CuPy's {name} has no option {min(lacking)!r}")
        if name in _FROM_HOST and isinstance(arguments[0], np.ndarray):
            arguments = (ndarray(arguments[0].copy()), *arguments[1:])
        return _wrap(function(*_unwrap(arguments), **{key: _unwrap(value) for key, value in options.items()}))

    return call


class _Ufunc:
    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if any(isinstance(argument, list) for argument in arguments):
            raise TypeError(f"CuPy's {self._ufunc.__name__} takes no lists")
        return _on_device(self._ufunc, self._ufunc.__name__)(*arguments, **options)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        supported = {
            "at": ("add", "subtract", "maximum", "minimum"),
            "reduce": ("add", "multiply", "maximum", "minimum"),
            "accumulate": ("add", "multiply"),
            "reduceat": ("add",),
            "outer": (self._ufunc.__name__,),
        }
        if self._ufunc.__name__ not in supported.get(method, ()):
            raise AttributeError(f"CuPy has no {self._ufunc.__name__}.{method}")

        def call(*arguments: Any, **options: Any) -> Any:
            if method == "at" and arguments[0].dtype.name not in _SCATTER_DTYPES:
                raise TypeError(f"CuPy can't scatter into {arguments[0].dtype}")
            return _on_device(getattr(self._ufunc, method), method)(*arguments, **options)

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
        out[...] = self._host
        return out

    def set(self, host: Any) -> None:
        self._host[...] = host

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a device array isn't converted to NumPy implicitly; use to_host")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return (_Ufunc(ufunc) if method == "__call__" else getattr(_Ufunc(ufunc), method))(*inputs, **options)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        return _member(function, function.__name__)(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in _MISSING:
            raise AttributeError(f"CuPy's arrays have no {name}")
        member = getattr(self._host, name)
        if name in ("item", "tolist", "tobytes") or not callable(member):
            return _wrap(member)
        return _on_device(member, name)

    def __iter__(self) -> Iterator[Any]:
        return map(_wrap, self._host)

    def __repr__(self) -> str:
        return f"strict.{self._host!r}"


def _delegate(name: str) -> Callable[..., Any]:
    return lambda self, *operands: _wrap(getattr(self._host, name)(*_unwrap(operands)))


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OTHERS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "lshift", "rshift")
_PROTOCOLS = ("getitem", "setitem", "len", "bool", "int", "float")
for _name in (*(side + name for name in _ARITHMETIC for side in ("", "r", "i")), *_OTHERS, *_PROTOCOLS):
    setattr(ndarray, f"__{_name}__", _delegate(f"__{_name}__"))


class _Module:
    def __init__(self, source: Any, allowed: frozenset[str] | None = None) -> None:
        self._source, self._allowed = source, allowed

    def __getattr__(self, name: str) -> Any:
        if self._allowed is not None and name not in self._allowed:
            raise AttributeError(f"CuPy has no {name}")
        return _member(getattr(self._source, name), name)


def _member(member: Any, name: str) -> Any:
    if name in _MISSING:
        raise AttributeError(f"CuPy has no {name}")
    if isinstance(member, np.ufunc):
        return _Ufunc(member)
    if isinstance(member, types.ModuleType):
        return _Module(member)
    if name == "default_rng":
        return lambda seed: _Module(member(seed), _GENERATOR_METHODS)
    if callable(member) and not isinstance(member, type) and name not in _ON_HOST:
        return _on_device(member, name)
    return member


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if name == "special":
        import scipy.special

        return _Module(scipy.special)
    return _member(getattr(np, name), name)
