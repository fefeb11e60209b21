"""Whose code something is: the user's, an installed package's, Python's or our own."""

import sys
import sysconfig
import traceback
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

USER, OWN, STANDARD = "", "opserve", "python"
NEVER_FOLLOWED = (OWN, STANDARD, "numpy", "scipy")

_MADE_AT_RUN_TIME = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_TRACING = ("trace_users_code", "_recorded")  # code that is further out has only asked for the trace
_STANDARD_FOLDER = Path(sysconfig.get_path("stdlib"))
# After `pip install --target`, these aren't in site-packages.
_FOLDERS = {
    spec.name: Path(spec.origin).parent
    for spec in map(find_spec, (OWN, "numpy", "scipy"))
    if spec and spec.origin
}


@lru_cache(maxsize=1024)
def owner_of_file(filename: str) -> str:
    """One of the three above, or the name of an installed package."""
    path = Path(filename)
    for name in (name for name, folder in _FOLDERS.items() if path.is_relative_to(folder)):
        return name
    for folder in {"site-packages", "dist-packages"}.intersection(path.parts[:-1]):
        return path.parts[path.parts.index(folder) + 1].removesuffix(".py")
    return STANDARD if filename.startswith("<frozen") or path.is_relative_to(_STANDARD_FOLDER) else USER


def owner_of_class(cls: type) -> str:
    module = sys.modules.get(name := str(cls.__module__))  # for Cython 3.1's own classes, it isn't text
    if filename := getattr(module, "__file__", None):
        return owner_of_file(filename)
    # A class of `exec`'s says that it is a builtin.
    is_of_python = hasattr(cls.__init__, "__code__")  # type: ignore[misc]
    is_standard = (name in sys.builtin_module_names or "_cython" in name) and not is_of_python
    # One of C's, as that of scipy.fft's functions, may name a module that doesn't exist.
    return STANDARD if is_standard or not cls.__flags__ & _MADE_AT_RUN_TIME else USER


def module_of(function: Any) -> str:
    """Where something that can be called says it is from. A method of C's is from where its class is."""
    holder = getattr(function, "__self__", function)
    return getattr(function, "__module__", None) or str(type(holder).__module__)


def definition_of(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno} in {code.co_name}" if code else repr(function)


def users_line(error: BaseException | None = None) -> traceback.FrameSummary | None:
    """The innermost line of the user's that is running, or that the error has passed."""
    here = sys._getframe()  # noqa: SLF001
    frames = [*traceback.walk_tb(error.__traceback__)][::-1] if error else traceback.walk_stack(here)
    for frame, number in frames:
        if frame.f_code.co_name in _TRACING and owner_of_file(frame.f_code.co_filename) == OWN:
            break
        if owner_of_file(frame.f_code.co_filename) not in NEVER_FOLLOWED:
            name = frame.f_code.co_name
            return traceback.FrameSummary(frame.f_code.co_filename, number, name, lookup_line=False)
    return None


def shown(line: traceback.FrameSummary | None) -> str:
    if line is None:
        return "a traced function"
    return f"{line.filename}:{line.lineno} in {line.name}" + (f", `{line.line}`" if line.line else "")
