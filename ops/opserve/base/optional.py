"""Imports of the packages that `opserve` depends on and the light `opserve-client` doesn't."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def full_install(purpose: str) -> Iterator[None]:
    """Around such an import, so that its failure says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        raise ModuleNotFoundError(
            f"{purpose} needs {package}, which opserve-client leaves out. "
            "Install the full opserve: run `pip install .` in a clone of its repository",
            name=package,
        ) from None
