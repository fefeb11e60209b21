"""The addresses of compiled routines: those that SciPy's Cython modules publish, and NumPy's gufuncs'."""

import ctypes
import importlib
import re
from typing import Any

_NAME = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_POINTER = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
SPECIAL_PREFIX, GUFUNC_PREFIX = "special.", "gufunc."


class _Ufunc(ctypes.Structure):
    """The start of `PyUFuncObject`, as NumPy's C API has it."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
        ("data", ctypes.POINTER(ctypes.c_void_p)),
    )


def numpys_gufunc(name: str) -> Any:
    module = "numpy.fft._pocketfft_umath" if "fft" in name else "numpy.linalg._umath_linalg"
    return getattr(importlib.import_module(module), name, None)


def gufunc_loop(name: str, char: str) -> dict[str, int] | None:
    """The C `function` for a first input of this dtype, and the `data` that it is called with."""
    gufunc = numpys_gufunc(name)
    for at in (at for at, types in enumerate(gufunc.types if gufunc else ()) if types[0] == char):
        fields = _Ufunc.from_address(id(gufunc))
        return {"function": fields.functions[at], "data": (fields.data and fields.data[at]) or 0}
    return None


def special_capsule(name: str, operands: int | None = None) -> Any:
    """Its form on doubles, if it has one. That takes an integer too, which it ignores."""
    count = f"{{{operands}}}" if operands else "+"
    signature = rf"double \((double, ){count}int __pyx_skip_dispatch\)"
    capsules = importlib.import_module("scipy.special.cython_special").__pyx_capi__
    forms = (x for key, x in capsules.items() if re.fullmatch(rf"(__pyx_fuse_[\d_]+)?{name}", key))
    return next((x for x in forms if re.fullmatch(signature, _NAME(x).decode())), None)


def address_of(routine: str) -> int:
    if routine.startswith(GUFUNC_PREFIX):
        _, name, char, part = routine.split(".")
        return gufunc_loop(name, char)[part]  # type: ignore[index]
    if routine.startswith(SPECIAL_PREFIX):
        capsule = special_capsule(routine.removeprefix(SPECIAL_PREFIX))
    else:
        module = importlib.import_module("scipy.linalg.cython_" + ("blas" if "gemm" in routine else "lapack"))
        capsule = module.__pyx_capi__[routine]
    return int(_POINTER(capsule, _NAME(capsule)))
