"""What PyTorch and JAX share: a remote function f as a family of tasks that is closed under their transforms.

Every derivative is the number <u, D^k f(x)[t1, ..., tk]>, which is linear in each of its *sides* u, t1, ...,
tk. A task is given all sides but one, and finds that one:

    given     finds
              u        forward
    t1        u        jvp
    u         t1       backward
    u, t1     t2       hvp
    t1, t2    u        jvp of jvp

So a derivative by x adds a side, reverse mode changes which side is found, and `vmap` adds a leading axis.
A framework only has to make a task one of its own operations, and to call these rules.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput
from opserve.operators.resources import MAX_SEED
from opserve.wire.calling import one_or_tuple
from opserve.wire.modes import Blocking
from opserve_client.calls import At, ByPlace, Call, GraphCall, Key, OperatorCall
from opserve_client.graphs import RemoteGraph
from opserve_client.operators import RemoteOp

Remote: TypeAlias = RemoteOp[Blocking] | RemoteGraph[Blocking]
Apply: TypeAlias = Callable[["Task", Sequence[Any]], Sequence[Any]]  # runs a task on a framework's tensors


class Side(NamedTuple):
    """Tensors like some of the outputs, or like some of the inputs. Those for the others are zero."""

    is_output: bool
    places: tuple[int, ...]


@dataclass(frozen=True)
class Task:
    """Forward takes a seed and the inputs, and gives a ticket and the outputs.

    A derivative takes all of those, and then the tensors of `given`. The ticket names the run's receipt. It
    flows as data, since compiled code may outlive a version, and run on several threads.
    """

    call: Call
    depth: int = 0  # each vmap gives every operand a leading axis, of size 1 if its rows share it
    given: tuple[Side, ...] = ()
    finds: Side | None = None  # None for forward

    def __repr__(self) -> str:
        return str(self.call) + "'" * len(self.given)

    @property
    def inputs(self) -> range:
        """Their places among the operands."""
        return range(1, 1 + len(self.call.keys))

    def levels(self, operands: Sequence[Any]) -> tuple[int, ...]:
        """The leading axes of the results."""
        return np.broadcast_shapes(*(x.shape[: self.depth] for x in operands if x is not None))

    def likes(self, operands: Sequence[Any]) -> list[Any]:
        """For each of a derivative's results, the operand of which it is a tangent or a gradient."""
        assert self.finds is not None
        start = self.inputs.stop + 1 if self.finds.is_output else self.inputs.start
        return [operands[start + place] for place in self.finds.places]

    def third_derivative(self) -> RuntimeError:
        return RuntimeError(f"{self.call}: an opserve call has first and second derivatives, and no third")

    def vmap(self, operands: Sequence[Any], axes: Sequence[Any], move: Any) -> tuple[Self, list[Any]]:
        """The task for all rows, and its operands. `move` is the framework's `moveaxis`."""
        pairs = zip(operands, axes, strict=True)
        moved = [x if x is None else x[None] if axis is None else move(x, axis, 0) for x, axis in pairs]
        return replace(self, depth=self.depth + 1), moved

    def jvp(
        self, apply: Apply, operands: Sequence[Any], results: Sequence[Any], tangents: Sequence[Any]
    ) -> list[Any]:
        """For each result, the terms that its tangent is the sum of. An operand's None is zero."""
        point, given, finds, where = self._parts(operands, results)
        terms: list[list[Any]] = [[] for _ in results or where]  # only forward's results need be given
        for others, is_output, positions in self._factors(given, len(point)):
            if moving := _present({place: tangents[at] for place, at in positions.items()}):
                found = self._derive(apply, point, [*others, (is_output, moving)], finds)
                for at, term in zip(where, found, strict=True):
                    terms[at] += [] if term is None else [term]
        return terms

    def vjp(
        self,
        apply: Apply,
        operands: Sequence[Any],
        results: Sequence[Any],
        grads: Sequence[Any],
        wanted: Sequence[bool],
    ) -> list[Any]:
        """A gradient or None for each operand. It has all rows, even if the operand is shared."""
        point, given, finds, where = self._parts(operands, results)
        weights = _present({place: grads[at] for place, at in zip(finds.places, where, strict=True)})
        found: dict[int, Any] = {}
        for others, is_output, positions in self._factors(given, len(point)) if weights else ():
            if asked := {place: at for place, at in positions.items() if wanted[at]}:
                sides = [*others, (finds.is_output, weights)]
                shares = self._derive(apply, point, sides, Side(is_output, tuple(asked)))
                found.update(zip(asked.values(), shares, strict=True))
        return [*map(found.get, range(len(operands)))]

    def _split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], list[tuple[bool, ByPlace]]]:
        """A derivative's operands, as those that forward took and gave, and the sides."""
        start = len(operands) - sum(len(side.places) for side in self.given)
        rest = iter(operands[start:])
        sides = [(side.is_output, {at: next(rest) for at in side.places}) for side in self.given]
        return operands[:start], sides

    def _parts(self, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, Any, Side, Sequence[int]]:
        """As `_split`, then the side that is found, and its places among the results."""
        if self.finds is not None:
            return *self._split(operands), self.finds, range(len(self.finds.places))
        # An output that PyTorch hasn't kept may be floating.
        floating = tuple(at for at, y in enumerate(results[1:]) if y is None or is_floating(y))
        return [*operands, *results], [], Side(True, floating), [1 + at for at in floating]

    def _factors(self, given: list[Any], start: int) -> Iterator[tuple[list[Any], bool, dict[int, int]]]:
        """The product rule. For the inputs and then each side: the sides that stay, and where it lies."""
        yield given, False, dict(enumerate(self.inputs))
        for at, side in enumerate(self.given):
            positions = {place: start + offset for offset, place in enumerate(side.places)}
            yield given[:at] + given[at + 1 :], side.is_output, positions
            start += len(side.places)

    def _derive(self, apply: Apply, point: Sequence[Any], sides: list[Any], finds: Side) -> Sequence[Any]:
        if len(sides) > 2:
            raise self.third_derivative()
        given = tuple(Side(is_output, tuple(tensors)) for is_output, tensors in sides)
        operands = [*point, *(x for _, tensors in sides for x in tensors.values())]
        return apply(replace(self, given=given, finds=finds), operands) if finds.places else []

    def compute(self, operands: Sequence[Array]) -> list[Array | None]:
        """The results, from NumPy arrays. None is zeros. All the levels' rows go in one request."""
        if not self.depth:
            return self._request(operands)
        levels = self.levels(operands)
        has_rows = [x is not None and x.shape[: self.depth] != (1,) * self.depth for x in operands]
        flat = [_flat(x, levels, is_mapped) for x, is_mapped in zip(operands, has_rows, strict=True)]
        if self.finds is None:
            ticket, *outputs = self._request(flat, has_rows, math.prod(levels))
            return [np.full(levels, ticket), *(x.reshape(levels + x.shape[1:]) for x in outputs)]
        # Under JAX's `cond`, a row that took another branch has no ticket.
        stacks, tickets = dict[int, Array](), np.broadcast_to(operands[self.inputs.stop], levels).ravel()
        for ticket in [*self.call.receipts]:
            if len(rows := np.flatnonzero(tickets == ticket)) or not len(tickets):
                taken = [x[rows] if is_mapped else x for x, is_mapped in zip(flat, has_rows, strict=True)]
                taken[self.inputs.stop] = ticket
                for at, x in enumerate(self._request(taken, has_rows, len(rows))):
                    if x is not None:
                        stacks.setdefault(at, np.zeros((len(tickets), *x.shape[1:]), x.dtype))[rows] = x
        shaped = {at: x.reshape(levels + x.shape[1:]) for at, x in stacks.items()}
        return [*map(shaped.get, range(len(self.finds.places)))]

    def _request(self, operands: Sequence[Any], has_rows: Sequence[bool] = (), count: int = 0) -> list[Any]:
        call, end = self.call, self.inputs.stop
        mapped = [place for place, at in enumerate(self.inputs) if has_rows[at]] if has_rows else None
        # A seed comes as words, since JAX may have no 64-bit integers.
        seed = reduce(lambda high, low: high << 32 | low, operands[0].T.astype("uint64")) % MAX_SEED
        # With a seed for each, a row draws the same in any request. A Jacobian's rows are faster with one.
        has_one_seed = not has_rows or (call.is_random and count > 1 and not any(has_rows[:end]))
        draws = {"seed": int(seed)} if has_one_seed else {"seeds": np.broadcast_to(seed, count).tolist()}
        at = At(operands[1:end], draws, mapped)
        if self.finds is None:
            outputs, receipt = call.forward(at)
            call.check_outputs(outputs)
            ticket = zlib.crc32(repr(receipt.pinned).encode()) >> 1 or 1
            call.receipts[ticket] = receipt
            return [np.array(ticket, "int32"), *outputs]
        if not operands[end]:  # a branch of JAX's `cond` that wasn't taken
            return [None] * len(self.finds.places)
        receipt, (point, sides) = call.receipts[int(operands[end])], self._split(operands)
        tangents = [tensors for is_output, tensors in sides if not is_output]
        if self.finds.is_output:
            pushed = call.push(at, receipt, tangents)
            return [pushed[place] for place in self.finds.places]
        (weights,) = (tensors for is_output, tensors in sides if is_output)
        out_grads = [
            np.zeros(*y) if place not in weights and is_floating(y) else weights.get(place)
            for place, y in enumerate(receipt.outputs)
        ]
        along = tangents[0] if tangents else None
        return call.pull(at, receipt, point[end + 1 :], out_grads, self.finds.places, along)


def _flat(array: Array | None, levels: tuple[int, ...], is_mapped: bool) -> Any:
    """With one leading axis for all the levels, or with none."""
    if array is None:
        return None
    shape = array.shape[len(levels) :]
    if not is_mapped:
        return array.reshape(shape)
    return np.broadcast_to(array, levels + shape).reshape(math.prod(levels), *shape)


def _present(tensors: ByPlace) -> ByPlace:
    return {place: x for place, x in tensors.items() if x is not None and is_floating(x)}


def is_floating(tensor: Any) -> bool:
    """By its dtype's name, which is all that the frameworks' dtypes have in common."""
    return str(tensor.dtype).removeprefix("torch.").startswith(("float", "complex"))


def function_of(
    remote: Remote, is_train: bool, run: Callable[[Call, list[Any]], Sequence[Any]]
) -> Callable[..., Any]:
    """What `as_function` returns. `run` is the framework's part: from a call and its tensors to outputs."""
    if not isinstance(remote.mode, Blocking):
        raise InvalidInput("as_function needs an operator or a graph of a Client, not of an AsyncClient")

    def function(*by_position: Any, **by_name: Any) -> Any:
        inputs: Mapping[Key, Any]
        if isinstance(remote, RemoteOp):
            if by_name:
                raise TypeError(f"{remote.name} takes its inputs by position, and its kwargs in client.op()")
            call: Call = OperatorCall(remote, is_train, inputs := dict(enumerate(by_position)))
        else:
            if by_position:
                raise TypeError(f"{remote.name} is a graph, which takes its inputs by name")
            call = GraphCall(remote, is_train, inputs := by_name)
        return one_or_tuple(run(call, [inputs[key] for key in call.keys]))

    return function
