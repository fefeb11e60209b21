"""What an operator may ask for besides tensors: random numbers, scratch memory and a progress report."""

import math
import secrets
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from opserve.base.arrays import Array, Namespace
from opserve.base.errors import InvalidInput
from opserve.base.limits import limits
from opserve.base.progress import Progress
from opserve.operators.base import EnvArguments

MAX_SEED = 2**53  # JSON numbers are exact below this

Random = np.random.Generator


class TempSpace:
    """Scratch memory that is reused from call to call. Its contents don't persist."""

    def __init__(self, xp: Namespace = np) -> None:
        self._xp = xp
        self._blocks: list[Array] = []
        self._taken = 0

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Array:
        """An uninitialized array, valid until the call returns. Arrays of one call don't overlap."""
        size = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
        limits.check_memory(size)
        slot, self._taken = self._taken, self._taken + 1
        if slot == len(self._blocks) or self._blocks[slot].size < size:
            self._blocks[slot : slot + 1] = [self._xp.empty(size, "uint8")]
        return self._blocks[slot][:size].view(dtype).reshape(shape)


RESOURCE_NAMES: dict[type, str] = {Random: "random", TempSpace: "temp_space", Progress: "progress"}

_thread = threading.local()


def choose_seed(seed: int | None) -> int:
    if seed is None:
        return secrets.randbelow(MAX_SEED)
    if not 0 <= seed < MAX_SEED:
        raise InvalidInput(f"a seed must be from 0 to 2**53 - 1, got {seed}")
    return seed


def inner_seed(env: EnvArguments) -> int | None:
    """The seed for a program that an operator runs. Backward gets the same one as forward did."""
    return next((int(x.integers(MAX_SEED)) for x in env.resource if isinstance(x, Random)), None)


def acquire(kind: type, xp: Namespace, seed: int | None, stream: int) -> Any:
    """A resource for one call. Nodes of a graph share its seed, and each draws from its own stream."""
    if kind is Random:
        entropy = np.random.SeedSequence(seed, spawn_key=[stream] if stream else [])
        return xp.random.default_rng(entropy if xp is np else int(entropy.generate_state(1)[0]))
    if kind is Progress:
        return Progress()
    # An operator that calls another finds the space taken, and gets one of its own.
    return vars(_thread).pop(xp.__name__, None) or TempSpace(xp)


def release(resources: Sequence[Any]) -> None:
    for space in resources:
        if isinstance(space, TempSpace):
            space._taken = 0
            vars(_thread)[space._xp.__name__] = space
