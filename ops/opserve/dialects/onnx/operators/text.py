"""How operators handle text: by its positions, which are numbers like any others."""

from collections.abc import Callable
from typing import Any

from opserve.base.arrays import is_text
from opserve.base.tables import Table
from opserve.operators.function import as_list
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.creation import arange
from opserve.tracing.stand_in import apply, is_stand_in


def holds_text(x: Tensor) -> bool:
    return is_stand_in(x) and is_text(x.symbol.dtype)


def on_positions(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that rearranges numbers, made to rearrange text too."""

    def moved(*inputs: Tensor, **attributes: Any) -> Any:
        texts, numbered, count = [], [], 0
        for x in inputs:
            if holds_text(x):
                texts.append(x)
                x, count = arange(count, count + x.size).reshape(x.shape), count + x.size
            numbered.append(x)
        results = function(*numbered, **attributes)
        return [apply("np::take_text", x, *texts) for x in as_list(results)] if texts else results

    return moved


def texts_at(positions: Tensor, texts: Table) -> Tensor:
    return apply("np::take_text", positions, apply("np::text", items=texts))
