"""Sums of products over labelled axes, as products of matrices."""

import itertools
import math
import operator
import string
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opserve.base.errors import ShapeMismatch
from opserve.operators.shapes import product, same, show
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions.creation import arange
from opserve.tracing.stand_in import View, as_stand_in, detached

Label: TypeAlias = int  # those under an ellipsis count back from -1

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_NAMED_SIZE = 1000  # what a size without a value counts as, in choosing an order


class Term(NamedTuple):
    """A tensor with a label for each axis."""

    value: Tensor
    labels: Sequence[Label]

    @property
    def sizes(self) -> dict[Label, Any]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def arranged(self, labels: Sequence[Label]) -> Tensor:
        """A view with these axes. Those that it lacks have size 1."""
        moved = self.value.transpose([self.labels.index(x) for x in labels if x in self.labels])
        return np.expand_dims(moved, [place for place, x in enumerate(labels) if x not in self.labels])

    def as_matrices(self, batch: list[Label], rows: list[Label], columns: list[Label]) -> Tensor:
        sizes = [product(self.sizes[x] for x in group) for group in (*zip(batch), rows, columns)]
        return self.arranged([*batch, *rows, *columns]).reshape(sizes)

    def summed(self, kept: Collection[Label]) -> "Term":
        axes = tuple(place for place, x in enumerate(self.labels) if x not in kept)
        value = self.value.sum(axes, self.value.dtype) if axes else self.value
        return Term(value, [x for x in self.labels if x in kept])


def contracted(left: Term, right: Term, kept: Collection[Label]) -> Term:
    """The product, summed over the labels that aren't kept."""
    left, right = left.summed({*kept, *right.labels}), right.summed({*kept, *left.labels})
    shared, sizes = [x for x in left.labels if x in right.labels], right.sizes | left.sizes
    for label in shared:
        both = f"the matched axes of {show(left.value.shape)} and {show(right.value.shape)}"
        same(left.sizes[label], right.sizes[label], both)
    batch, inner = [x for x in shared if x in kept], [x for x in shared if x not in kept]
    rows, columns = ([x for x in term.labels if x not in shared] for term in (left, right))
    if not inner:
        labels = [*left.labels, *columns]
        return Term(left.arranged(labels) * right.arranged(labels), labels)
    if batch and not rows and not columns:  # a stack of dot products is quicker as a sum, and fuses
        return Term(left.value * right.arranged(left.labels), left.labels).summed(kept)
    labels = [*batch, *rows, *columns]
    matrices = left.as_matrices(batch, rows, inner) @ right.as_matrices(batch, inner, columns)
    return Term(matrices.reshape([sizes[x] for x in labels]), labels)


def contracted_all(terms: list[Term], output: Sequence[Label]) -> Tensor:
    """Two at a time: those that share a label first, and of them the pair that shrinks most."""
    sizes = {x: n if isinstance(n, int) else _NAMED_SIZE for term in terms for x, n in term.sizes.items()}

    def needed(pair: tuple[int, int]) -> set[Label]:
        return {*output, *(x for place, term in enumerate(terms) if place not in pair for x in term.labels)}

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        left, right = (set(terms[place].labels) for place in pair)
        counts = [math.prod(map(sizes.__getitem__, x)) for x in ((left | right) & needed(pair), left, right)]
        return left.isdisjoint(right), counts[0] - counts[1] - counts[2]

    while len(terms) > 1:
        first, second = pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
        terms[first] = contracted(terms[first], terms[second], needed(pair))
        del terms[second]
    return terms[0].summed(output).arranged(output)


def _read(text: str) -> list[Any]:
    """Subscripts as the sublist that means the same."""
    marks = text.replace("...", "…", 1)
    if wrong := set(marks) - {*_LETTERS, "…"}:
        raise ValueError(f"einsum's subscripts must be letters or one ellipsis, got {min(wrong)!r}")
    return [... if mark == "…" else _LETTERS.index(mark) for mark in marks]


def _spelled(sublist: Sequence[Any], spare: int) -> list[Label]:
    return [x for item in sublist for x in (range(-spare, 0) if item is ... else [operator.index(item)])]


def _parsed(operands: Sequence[Any]) -> tuple[list[Term], list[Label]]:
    if isinstance(operands[0], str):
        inputs, arrow, result = operands[0].replace(" ", "").partition("->")
        arrays, sublists = operands[1:], [*map(_read, inputs.split(","))]
        wanted = _read(result) if arrow else None
    else:
        arrays, sublists = operands[:-1:2], list(operands[1::2])
        wanted = operands[-1] if len(operands) % 2 else None
    if len(arrays) != len(sublists):
        raise ValueError(f"einsum has subscripts for {len(sublists)} operand(s), and got {len(arrays)}")
    terms = []
    for array, sublist in zip(map(as_stand_in, arrays), sublists, strict=True):
        terms.append(Term(array, _spelled(sublist, array.ndim - len(sublist) + 1)))
        if len(terms[-1].labels) != array.ndim:
            raise ShapeMismatch(f"einsum's subscripts don't fit operand {len(terms)}, of {show(array.shape)}")
    counts = Counter(x for term in terms for x in term.labels)
    spare = sum(x < 0 for x in counts)
    once = sorted(x for x in counts if x >= 0 and counts[x] == 1)
    output = _spelled([..., *once] if wanted is None else wanted, spare)
    if len(counts.keys() & output) < len(output) or sum(x < 0 for x in output) < spare:
        raise ValueError("einsum's output must have the operands' ellipsis, and only their labels, once each")
    return terms, output


def _on_diagonals(term: Term) -> Term:
    """A view in which no label is repeated."""
    labels = list(dict.fromkeys(term.labels))
    if len(labels) == len(term.labels):
        return term
    for label, size in zip(term.labels, term.value.shape, strict=True):
        same(size, term.sizes[label], f"the axes of {show(term.value.shape)} that have one label")
    key = tuple(Term(arange(term.sizes[x]), [x]).arranged(labels) for x in term.labels)

    def put(base: Tensor, new: Tensor) -> Tensor:
        base[key] = new
        return base

    return Term(term.value.viewed(View(lambda base: base[key], put)), labels)


def _without_stretched(term: Term, longer: Collection[Label]) -> Term:
    axes = [place for place, x in enumerate(term.labels) if x in longer and term.sizes[x] == 1]
    return Term(term.value.squeeze(axes), [x for place, x in enumerate(term.labels) if place not in axes])


@implements(np.einsum, view=True)
def einsum(*operands: Any, optimize: Any = False, dtype: Any = None, casting: Any = "safe") -> Tensor:
    """The order is always chosen here, whatever `optimize` says."""
    terms, output = _parsed(operands)
    dtype = np.result_type(*(term.value.dtype for term in terms)) if dtype is None else dtype
    if not all(np.can_cast(term.value.dtype, dtype, casting) for term in terms):
        raise TypeError(f"einsum can't cast its operands to {np.dtype(dtype)} under the rule {casting!r}")
    terms = [_on_diagonals(Term(term.value.astype(dtype, copy=False), term.labels)) for term in terms]
    longer = {x for term in terms for x, size in term.sizes.items() if size != 1}
    result = contracted_all([_without_stretched(term, longer) for term in terms], output)
    return result if len(terms) == 1 and output else detached(result)
