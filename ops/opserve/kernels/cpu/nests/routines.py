"""SciPy's compiled routines, at the addresses that its Cython modules publish."""

import ctypes
import importlib
import re
from typing import Any

_NAME = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_POINTER = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
SPECIAL_PREFIX = "special."


def special_capsule(name: str, operands: int | None = None) -> Any:
    """Its form on doubles, if it has one. That takes an integer too, which it ignores."""
    count = f"{{{operands}}}" if operands else "+"
    signature = rf"double \((double, ){count}int __pyx_skip_dispatch\)"
    capsules = importlib.import_module("scipy.special.cython_special").__pyx_capi__
    forms = (x for key, x in capsules.items() if re.fullmatch(rf"(__pyx_fuse_[\d_]+)?{name}", key))
    return next((x for x in forms if re.fullmatch(signature, _NAME(x).decode())), None)


def address_of(routine: str) -> int:
    if routine.startswith(SPECIAL_PREFIX):
        capsule = special_capsule(routine.removeprefix(SPECIAL_PREFIX))
    else:
        module = importlib.import_module("scipy.linalg.cython_" + ("blas" if "gemm" in routine else "lapack"))
        capsule = module.__pyx_capi__[routine]
    return int(_POINTER(capsule, _NAME(capsule)))
