"""A request's stages as jobs for the cache of plans: which of their numbers are sizes."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import islice, zip_longest
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.specs import Spec
from opserve.execution.plan_cache import Job
from opserve.expr.sizes import has_names, is_given
from opserve.operators.purposes import is_second_try, meant_to
from opserve.operators.shapes import Dim
from opserve.program.form import Symbol

_MOST_SIZES = 16  # in one tensor


class FirstStage(Job[Any]):
    def __init__(self, runner: Any, inputs: Mapping[str, Array], request: Any, vet: Any) -> None:
        self._runner, self._request, self._vet = runner, request, vet
        tensors = sorted(inputs.items()) if len(inputs) > 1 else inputs.items()
        self._inputs = tuple([(name, x.ndim, x.dtype) for name, x in tensors])
        super().__init__((request, self._inputs), tuple([size for _, x in tensors for size in x.shape]))

    def make(self, dims: Sequence[Dim]) -> Any:
        sizes, runner, request = iter(dims), self._runner, self._request
        specs = {name: Spec(tuple(islice(sizes, rank)), dtype) for name, rank, dtype in self._inputs}
        with meant_to("derive" if request.wrt else "run"):
            return runner.planned_for(runner.first_stage(specs, request), specs, request, self._vet)

    def expected(self) -> Iterable[int]:
        """A derivative waits to see its sizes change, since it earns no plan of its own later."""
        axes = [(name, axis) for name, rank, _ in self._inputs for axis in range(rank)]
        return [
            at for at, x in enumerate(axes) if self._request.wrt is None and x in self._runner.varying_axes
        ]

    def may_tune(self, made: Any) -> bool:
        return made.stage.is_last and self._request.wrt is None and not is_second_try.get()

    def shelf(self) -> Any:
        return self._runner.shelf(None, self._request, self._inputs)


class NextStage(Job[Any]):
    """Its new sizes are those that only the results tell, and the integers in those that are wanted."""

    def __init__(self, runner: Any, before: Any, results: list[Array], *rest: Any) -> None:
        """The rest are the request's inputs, the request, and what vets its results."""
        self._runner, self._stage, self._rest = runner, before.stage, rest
        self._rows = [*zip(self._stage.handed_on.values(), results, self._stage.wanted, strict=True)]
        self._told, numbers = list[Hashable](), list[int]()
        for symbol, result, is_wanted in self._rows:
            if is_wanted and _holds_sizes(result):
                self._told.append((result.shape, result.dtype))
                numbers += result.ravel().tolist()
            elif is_wanted:
                self._told.append((result.shape, result.dtype, result.tobytes()))
            elif not symbol.is_sized:
                self._told.append((result.ndim, result.dtype))
                numbers += result.shape
        super().__init__((self._stage, *self._told), tuple(numbers), before.sizes)

    def make(self, dims: Sequence[Dim]) -> Any:
        sizes, symbols = iter(dims), []
        for symbol, result, is_wanted in self._rows:
            if is_wanted:
                items = tuple(islice(sizes, result.size if _holds_sizes(result) else 0))
                contents = (
                    np.array(items, object).reshape(result.shape) if has_names(items) else result.copy()
                )
                symbols.append(Symbol(result.shape, result.dtype, None, contents))
            elif symbol.is_sized:
                symbols.append(symbol)
            else:
                told = zip_longest(islice(sizes, result.ndim), symbol.shape or ())
                symbols.append(Symbol(tuple(x if is_given(x) else new for new, x in told), result.dtype))
        with meant_to("derive" if self._rest[1].wrt else "run"):
            return self._runner.planned_for(self._stage.after(symbols), *self._rest)

    def expected(self) -> Iterable[int]:
        return range(len(self.numbers))

    def shelf(self) -> Any:
        return self._stage.identity and self._runner.shelf(self._stage.identity, self._rest[1], self._told)


def _holds_sizes(array: Array) -> bool:
    return array.dtype.kind in "iu" and array.size <= _MOST_SIZES
