"""The part of a program that doesn't depend on its inputs' values, computed while planning."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary, finalize

import numpy as np

from opserve.base.arrays import Array, Namespace, placeholder
from opserve.base.keeping import LARGE, in_shared_files
from opserve.base.specs import byte_count
from opserve.operators.call import Context
from opserve.program.folding import folded
from opserve.program.form import Program, Step, Symbol, needed
from opserve.program.routines import Routine
from opserve.tracing.trace import digest_of

T = TypeVar("T")

# A float32 copy, its packed form, and room for Winograd's larger one in some layers.
_DERIVED_BYTES_PER_WEIGHT = 16


@dataclass(eq=False)
class Held:
    """Something that plans share. It lives as long as one of them holds it."""

    content: Any
    charged: list[Array]  # those of its arrays that count against the budget


_Store: TypeAlias = WeakValueDictionary[Hashable, Held]
_by_device: dict[Hashable, _Store] = defaultdict(WeakValueDictionary)


class Shared:
    """What one graph's plans have made of constants.

    What comes of its parameters is part of the model, and up to an allowance isn't charged to the budget: a
    model larger than that would be packed again for every call. The rest is shared by all graphs.
    """

    def __init__(self, device: Hashable) -> None:
        self._stores = {True: _Store(), False: _by_device[device]}
        self._is_on_host = device == "cpu"
        self._weights: dict[str, int] = {}
        self._allowance, self._spent = 0, [0]

    def allow_for(self, parameters: Mapping[str, Array]) -> None:
        self._weights.update((name, array.size) for name, array in parameters.items())
        self._allowance = _DERIVED_BYTES_PER_WEIGHT * sum(self._weights.values())

    def get(self, key: Hashable, is_the_models: bool) -> Held | None:
        return self._stores[is_the_models].get(key)

    def add(self, key: Hashable, is_the_models: bool, content: Any) -> Held:
        if is_the_models and self._is_on_host and any(x.nbytes >= LARGE for x in _arrays_in(content)):
            content = in_shared_files(content)
        held = Held(content, [*_arrays_in(content)])
        size = sum(array.nbytes for array in held.charged)
        if is_the_models and self._spent[0] + size <= self._allowance:
            held.charged = []
            _spend(self._spent, size)
            finalize(held, _spend, self._spent, -size)
        return self._stores[is_the_models].setdefault(key, held)


def _spend(total: list[int], size: int) -> None:
    total[0] += size


def _arrays_in(content: Any) -> Iterator[Array]:
    """The arrays that own the memory of an array, or of packed weights."""
    if hasattr(content, "nbytes") and not isinstance(content, np.generic):
        yield content.base if hasattr(content.base, "nbytes") else content
    elif is_dataclass(content):
        yield from _arrays_in([getattr(content, field.name) for field in fields(content)])
    elif isinstance(content, list | tuple):
        for item in content:
            yield from _arrays_in(item)


class Constants(dict[Symbol, Array]):
    """The values that are known before a run. Each has a key for how it is made, by which plans share it."""

    def __init__(
        self,
        program: Program,
        parameters: Mapping[str, Array],
        shared: Shared,
        upload: Callable[[Array], Array] = np.asarray,
    ) -> None:
        named = {name: value for name, value in program.inputs.items() if name in parameters}
        super().__init__({value: parameters[name] for name, value in named.items()})
        self._keys: dict[Symbol, Hashable] = {x: digest_of(self[x]) or name for name, x in named.items()}
        self._of_model = {value for value, key in self._keys.items() if isinstance(key, str)}
        self._shared = shared
        shared.allow_for({name: self[value] for name, value in named.items() if value in self._of_model})
        self.held: list[Held] = []
        self.folded_bytes = 0  # of what this plan was the first to compute, and keeps
        for value in program.constants:
            self[value] = self.derive(value.digest, (), partial(upload, value.contents))
            self._keys[value] = value.digest

    def derive(self, key: Hashable, sources: Collection[Symbol], make: Callable[[], T]) -> T:
        """Something made from constants, such as packed weights. `key` and `sources` determine it."""
        if not all(value in self._keys for value in sources):
            return make()
        place = (key, *(self._keys[value] for value in sources)), not self._of_model.isdisjoint(sources)
        self.held.append(held := self._shared.get(*place) or self._shared.add(*place, make()))
        return held.content  # type: ignore[no-any-return]

    def let_go(self, value: Symbol) -> None:
        """Of a constant that is needed only as what has been derived from it."""
        self.held[:] = [held for held in self.held if held.content is not self[value]]

    def fold(self, program: Program, xp: Namespace = np) -> list[Step]:
        """Compute the steps that can be, and give those that the results still need."""
        foldable, others = list[Step](), list[Step]()
        for step in (self._with_shapes_alone(step, xp) for step in program.steps):
            (foldable if self._can_fold(step) else others).append(step)
        left, read = needed(others, program.results)
        for value in (value for step in foldable for value in step.outputs):
            if held := self._shared.get(self._keys[value], value in self._of_model):
                self[value] = held.content
                self.held.append(held)
        lacking = [x for step in foldable for x in step.outputs if x in read and x not in self]
        results = folded(foldable, lacking, self, Context(None, xp))
        self.folded_bytes += byte_count(results)
        for value, result in zip(lacking, results, strict=True):
            self.held.append(held := self._shared.add(self._keys[value], value in self._of_model, result))
            self[value] = held.content
        return left

    def _with_shapes_alone(self, step: Step, xp: Namespace) -> Step:
        """The step, with a constant for each input of which it reads only the shape."""
        if (first := step.call.traits.shapes_only_from) is None or not step.is_static:
            return step
        likes = [x and Symbol(*x.spec) for x in step.inputs[first:]]
        for like in filter(None, likes):
            self[like], self._keys[like] = placeholder(*like.spec, xp), like.spec
        return replace(step, inputs=[*step.inputs[:first], *likes])

    def _can_fold(self, step: Step) -> bool:
        """If so, its outputs get their keys."""
        if not step.is_pure or isinstance(step.call, Routine) or not all(x in self._keys for x in step.reads):
            return False
        if step.expressions:
            return False
        call, sources = step.call, [value and self._keys[value] for value in step.inputs]
        digest = hashlib.sha256(
            repr((id(call.operator), *call.key[1:], step.specs, sources)).encode()
        ).digest()
        self._keys.update((value, (digest, index)) for index, value in enumerate(step.outputs))
        if not self._of_model.isdisjoint(step.reads):
            self._of_model.update(step.outputs)
        return True
