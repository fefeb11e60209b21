"""What an operator is being expanded for, which decides how much of it is worth tracing."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, TypeAlias

Purpose: TypeAlias = Literal["infer", "run", "derive", "export"]

purpose: ContextVar[Purpose] = ContextVar("purpose", default="infer")
# While a request is run again, because a compiled step has failed. Its traced functions then run by value.
is_second_try: ContextVar[bool] = ContextVar("is_second_try", default=False)


@contextmanager
def meant_to(use: Purpose) -> Iterator[None]:
    token = purpose.set(use)
    try:
        yield
    finally:
        purpose.reset(token)
