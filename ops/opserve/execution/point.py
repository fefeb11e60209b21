"""A graph or an operator at some inputs, and every derivative that can be asked for there."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opserve.base.arrays import Array, shown
from opserve.base.bare import settle_like
from opserve.base.errors import InvalidInput, ShapeMismatch, TooLarge, excerpt, unknown_name
from opserve.base.limits import limits
from opserve.base.progress import Progress, reporting
from opserve.base.specs import Spec, byte_count
from opserve.execution.runner import Profile, Reached, Request, Runner, Vet, accept, signature
from opserve.operators.differences import is_floating, parts_of
from opserve.operators.resources import MAX_SEED, choose_seed
from opserve.program.form import Program, Symbol
from opserve.transforms.chain import Chain, Jvp, Map, Pick, Vjp
from opserve.wire.calling import Outcome

_CHUNK_BYTES = 256 << 20  # of values, for the rows that are computed together
_ROWS_APART = 0x9E3779B97F4A7  # so that the rows of one seed aren't those of the next


class _Asked(NamedTuple):
    """A chain, the inputs that it adds, and the spec of one row of each of those."""

    chain: Chain
    added: dict[str, Array]
    specs: dict[str, Spec]


_Ask: TypeAlias = Callable[[Program], _Asked]


class Point:
    """With `mapped`, these inputs have a leading axis of rows, and so has every result. A tangent or an
    output's gradient may then have that axis too, or be the same for all rows."""

    def __init__(
        self,
        runner: Runner,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        mapped: Sequence[str] | None = None,
        vet: Vet = accept,
        profile: bool = False,
    ) -> None:
        self._runner, self.inputs, self._seed, self._vet = runner, runner.settled(inputs), seed, vet
        self._request = Request(None if outputs is None else tuple(outputs), is_train)
        self._mapped, self._tensors = (
            mapped and [*dict.fromkeys(mapped)],
            {**runner.parameters, **self.inputs},
        )
        self._profile: Profile = [] if profile else None
        self._output_names: list[str] = []
        for name in mapped or ():
            if name not in self.inputs:
                raise InvalidInput(f"mapped: {unknown_name('input', name, self.inputs)}")
            if not self.inputs[name].ndim:
                raise ShapeMismatch(
                    f"{excerpt(name)} is mapped, so it needs a first axis with a row for each call"
                )

    def forward(self) -> Outcome:
        if self._mapped is None:
            return self._runner.execute(
                self.inputs, *self._request[:2], self._seed, self._profile is not None, self._vet
            )
        return self._run((), False, lambda program: _Asked((), {}, {}))

    def grad(
        self, wrt: Sequence[str] | None, out_grads: Sequence[Any] | None, with_outputs: bool = True
    ) -> Outcome:
        """`grads` has those of `wrt`. Without `out_grads`, it needs one floating output, with no axes."""
        names = self._known(wrt, "wrt")

        def ask(program: Program) -> _Asked:
            asked, count = self._backward(program, names, out_grads), len(program.outputs)
            picked = Pick(range(0 if with_outputs else count, count + len(names)), with_states=True)
            return asked._replace(chain=(*asked.chain, picked))

        outcome = self._run(names, True, ask)
        count = len(outcome.outputs) - len(names)
        grads = dict(zip(names, outcome.outputs[count:], strict=True))
        return replace(outcome, outputs=outcome.outputs[:count], grads=grads)

    def vjp(self, wrt: Sequence[str]) -> tuple[Outcome, Callable[[Sequence[Any]], Outcome]]:
        """Forward, and a function for backward. Where it can, that goes on from what forward has left."""
        names, waiting = self._known(wrt, "wrt"), None
        try:
            reached = self._reach(self.inputs, names, True, self._seed)
            outputs = reached.planned.stage.whole.outputs
            usual = [y.spec if _needs_gradient(y) else None for y in outputs]
            link = Vjp(names, tuple(spec and f"\0seed{at}" for at, spec in enumerate(usual)))
            waiting = self._runner.pause(reached, link, self._seed)
        except InvalidInput:
            pass  # forward may still be possible, and it is for backward to say why there is no gradient
        forward, rest = waiting or (self.forward(), None)
        self._seed, unused = forward.seed, [rest] if rest else []  # backward overwrites what forward has left

        def backward(out_grads: Sequence[Any]) -> Outcome:
            if unused and [x if x is None else (x.shape, x.dtype) for x in out_grads] == usual:
                outcome = unused.pop()([x for x in out_grads if x is not None])
                return replace(outcome, grads=dict(zip(names, outcome.outputs, strict=True)))
            return self.grad(names, out_grads, with_outputs=False)

        return forward, backward

    def jvp(self, tangents: Mapping[str, Any]) -> Outcome:
        """`tangents` has one for each output, and None for one that isn't floating."""
        names = self._known([name for name, x in tangents.items() if x is not None], "tangents")
        outcome = self._run(names, False, lambda program: self._forward_mode(program, names, tangents))
        count = len(outcome.outputs) // 2
        pushed = [x if is_floating(x) else None for x in outcome.outputs[count:]]
        return replace(outcome, outputs=outcome.outputs[:count], tangents=pushed)

    def hvp(
        self, tangents: Mapping[str, Any], wrt: Sequence[str] | None, out_grads: Sequence[Any] | None
    ) -> Outcome:
        """The derivative of each gradient along the tangents."""
        names = self._known(wrt, "wrt")
        moving = self._known([name for name, x in tangents.items() if x is not None], "tangents")

        def ask(program: Program) -> _Asked:
            first, second = (
                self._gradients_alone(program, names, out_grads),
                self._along(program, moving, tangents),
            )
            chain = (*first.chain, *second.chain, Pick(range(len(names), 2 * len(names))))
            return _Asked(chain, first.added | second.added, first.specs | second.specs)

        outcome = self._run(tuple(dict.fromkeys(names + moving)), True, ask)
        return replace(outcome, outputs=[], hvp=dict(zip(names, outcome.outputs, strict=True)))

    def jacobian(self, wrt: Sequence[str] | None) -> Outcome:
        """By output, then by input. It is computed by rows or by columns, whichever are fewer."""
        names = self._floating(wrt)
        reached = self._reach(self.inputs, names, False, self._seed)
        program, labels = reached.planned.stage.whole, _distinct(reached.planned.stage.names)
        places = [at for at, y in enumerate(program.outputs) if is_floating(y)]
        ys, xs = [program.outputs[at] for at in places], [program.inputs[name] for name in names]
        blocks = self._blocks(ys, xs, program.outputs, "for its Jacobian")
        with reporting(None):  # what is reported is the rows or columns
            forward = self._runner.derive(reached, (), {}, self._seed)
        reached, count = reached._replace(seed=forward.seed), len(program.outputs)
        if _size(ys) <= _size(xs) and _suits_reverse_mode(program, [*ys, *xs]):
            seeds = tuple(f"\0seed{at}" if at in places else None for at in range(count))
            chain: Chain = (Vjp(names, seeds), Pick(range(count, count + len(names))))
            self._fill(
                blocks, reached, chain, {}, dict(zip(filter(None, seeds), ys, strict=True)), by_rows=True
            )
        else:
            self._check_phases(program, names)
            basis = {f"\0tangent{at}": x for at, x in enumerate(xs)}
            chain = (Jvp(names, tuple(basis)), Pick(tuple(count + at for at in places)))
            self._fill(blocks, reached, chain, {}, basis, by_rows=False)
        found = {
            labels[at]: dict(zip(names, row, strict=True)) for at, row in zip(places, blocks, strict=True)
        }
        return replace(forward, jacobian={label: found.get(label, {}) for label in labels})

    def hessian(self, wrt: Sequence[str] | None, out_grads: Sequence[Any] | None) -> Outcome:
        """`[a][b]` is the derivative of a's gradient by b."""
        names = self._floating(wrt)
        reached = self._reach(self.inputs, names, True, self._seed)
        program = reached.planned.stage.whole
        first, xs = self._gradients_alone(program, names, out_grads), [program.inputs[name] for name in names]
        blocks, basis = (
            self._blocks(xs, xs, [], "for its Hessian"),
            {f"\0tangent{at}": x for at, x in enumerate(xs)},
        )
        if reached.seed is None and program.is_random:
            reached = reached._replace(seed=choose_seed(self._seed))
        chain = (*first.chain, Jvp(names, tuple(basis)), Pick(range(len(names), 2 * len(names))))
        self._fill(blocks, reached, chain, first.added, basis, by_rows=False)
        found = {name: dict(zip(names, row, strict=True)) for name, row in zip(names, blocks, strict=True)}
        return Outcome([], reached.planned.stage.names, seed=reached.seed, hessian=found)

    def _known(self, names: Sequence[str] | None, what: str) -> tuple[str, ...]:
        """By default, the floating inputs."""
        if names is None:
            return tuple(name for name, x in self.inputs.items() if is_floating(x))
        for name in names:
            if name not in self._tensors:
                raise InvalidInput(f"{what}: {unknown_name('input or parameter', name, self._tensors)}")
        return tuple(dict.fromkeys(names))

    def _floating(self, wrt: Sequence[str] | None) -> tuple[str, ...]:
        return tuple(name for name in self._known(wrt, "wrt") if is_floating(self._tensors[name]))

    def _reach(
        self, inputs: Mapping[str, Array], wrt: tuple[str, ...], has_backward: bool, seed: int | None
    ) -> Reached:
        request = self._request._replace(wrt=wrt, has_backward=has_backward)
        reached = self._runner.reach(inputs, request, seed, self._profile)
        self._output_names = reached.planned.stage.names
        return reached

    def _backward(self, program: Program, wrt: tuple[str, ...], out_grads: Sequence[Any] | None) -> _Asked:
        outputs, names = program.outputs, self._output_names
        if out_grads is None:
            if [y.shape for y in outputs if is_floating(y)] != [()]:
                found = ", ".join(f"{name} {y.shape}" for name, y in zip(names[:20], outputs, strict=False))
                raise InvalidInput(
                    "it needs out_grads, a weight for each output, unless it has one output with no axes; "
                    f"it has {found}"
                )
            out_grads = [np.ones((), y.dtype) if is_floating(y) else None for y in outputs]
        if len(out_grads) != len(outputs):
            raise InvalidInput(f"out_grads needs one entry per output, {len(outputs)}; got {len(out_grads)}")
        asked, seeds = _Asked((), {}, {}), []
        for at, (y, grad) in enumerate(zip(outputs, settle_like(out_grads, outputs), strict=True)):
            if grad is None and _needs_gradient(y):
                raise InvalidInput(
                    f"out_grads lacks the gradient of {excerpt(names[at])}; only a loss head needs none"
                )
            seeds.append(None if grad is None or not is_floating(y) else f"\0seed{at}")
            if name := seeds[-1]:
                self._add(asked, name, grad, y, f"the gradient of {excerpt(names[at])}")
        return asked._replace(chain=(Vjp(wrt, tuple(seeds)),))

    def _gradients_alone(
        self, program: Program, wrt: tuple[str, ...], out_grads: Sequence[Any] | None
    ) -> _Asked:
        asked, count = self._backward(program, wrt, out_grads), len(program.outputs)
        return asked._replace(chain=(*asked.chain, Pick(range(count, count + len(wrt)))))

    def _along(self, program: Program, wrt: tuple[str, ...], tangents: Mapping[str, Any]) -> _Asked:
        asked, moving = _Asked((), {}, {}), tuple(name for name in wrt if is_floating(program.inputs[name]))
        for at, name in enumerate(moving):
            (tangent,) = settle_like([tangents[name]], [like := program.inputs[name]])
            self._add(asked, f"\0tangent{at}", tangent, like, f"the tangent of {name}")
        return asked._replace(chain=(Jvp(moving, tuple(asked.added)),))

    def _forward_mode(self, program: Program, wrt: tuple[str, ...], tangents: Mapping[str, Any]) -> _Asked:
        asked = self._along(program, wrt, tangents)
        self._check_phases(program, wrt)
        return asked

    def _add(self, asked: _Asked, name: str, tensor: Array, like: Symbol, what: str) -> None:
        if tensor.dtype != like.dtype:
            raise InvalidInput(f"{what} must be {shown(like.dtype)}, got {shown(tensor.dtype)}")
        has_rows = self._mapped is not None and tensor.ndim > len(like.shape)
        if tensor.shape[has_rows:] != like.shape:
            raise ShapeMismatch(
                f"{what} must have shape {like.shape}{' in each row' * has_rows}, got {tensor.shape}"
            )
        asked.added[name], asked.specs[name] = tensor, like.spec

    def _check_phases(self, program: Program, wrt: Sequence[str]) -> None:
        """Raises if the outputs depend on complex vectors' arbitrary phases, which only backward can tell."""
        steps = (step for step in program.steps if step.call.traits.arbitrary_phases)
        if wrt and any(spec.dtype.kind == "c" for step in steps for spec in step.specs):
            rng = np.random.default_rng(0)
            drawn = (
                sum(part * rng.standard_normal(y.shape) for part in parts_of(y)) for y in program.outputs
            )
            self.grad(wrt, [*map(np.asarray, drawn, (y.dtype for y in program.outputs))])

    def _run(self, wrt: tuple[str, ...], has_backward: bool, ask: _Ask) -> Outcome:
        if self._mapped is not None:
            return self._run_rows(wrt, has_backward, ask)
        reached = self._reach(self.inputs, wrt, has_backward, self._seed)
        asked = ask(reached.planned.stage.whole)
        return self._runner.derive(reached, asked.chain, asked.added, self._seed, self._profile, self._vet)

    def _run_rows(self, wrt: tuple[str, ...], has_backward: bool, ask: _Ask) -> Outcome:
        """At once where all rows have one program, and otherwise in turn."""
        rows, seed = {name: self.inputs[name] for name in self._mapped or ()}, choose_seed(self._seed)
        first = seed * _ROWS_APART % MAX_SEED

        def reach(row: int) -> tuple[Reached, _Asked, dict[str, Array]]:
            one = {
                name: x[row, ...] if len(x) else np.zeros(x.shape[1:], x.dtype) for name, x in rows.items()
            }
            reached = self._reach({**self.inputs, **one}, wrt, has_backward, (first + row) % MAX_SEED)
            asked = ask(reached.planned.stage.whole)
            return (
                reached,
                asked,
                {name: x for name, x in asked.added.items() if x.shape != asked.specs[name].shape},
            )

        _row_count(rows.values(), may_be_none=True)
        reached, asked, added = reach(0)
        count, stage = _row_count([*rows.values(), *added.values()]), reached.planned.stage

        def one_row(row: int, end: int) -> Outcome:
            at, own, more = reach(row) if row else (reached, asked, added)
            given = own.added | {name: x[row, ...] for name, x in more.items()}
            outcome = self._runner.derive(at, own.chain, given, (first + row) % MAX_SEED)
            stacked = {name: x[None] for name, x in outcome.aux.items()}
            return replace(outcome, outputs=[x[None] for x in outcome.outputs], aux=stacked)

        def many_rows(row: int, end: int) -> Outcome:
            given = asked.added | {name: x[row:end] for name, x in (rows | added).items()}
            chain = (*asked.chain, Map((*rows, *added), end - row))
            return self._runner.derive(reached, chain, given, (first + row) % MAX_SEED, self._profile)

        has_one_program = not stage.carried or not (rows or stage.whole.is_random)
        most = _rows_at_once(stage.whole, len(asked.chain)) if has_one_program or not count else 1
        whole, is_random = Outcome([], stage.names), False
        for row, end, part in _in_chunks(count, most, many_rows if has_one_program or not count else one_row):
            if not row:
                self._vet(specs := [Spec((count, *x.shape[1:]), x.dtype) for x in part.outputs])
                limits.check_memory(byte_count(specs), "for its rows' results")
                whole.outputs = part.outputs if end == count else [np.empty(*spec) for spec in specs]
            is_random |= part.seed is not None
            for name in part.aux.keys() - whole.aux.keys():
                before = self._tensors[name]
                whole.aux[name] = np.array(np.broadcast_to(before, (count, *part.aux[name].shape[1:])))
            stacks = [*whole.outputs, *(whole.aux[name] for name in part.aux)]
            for stack, result in zip(stacks, [*part.outputs, *part.aux.values()], strict=True):
                if signature([stack[row:end]]) != signature([result]):
                    problem = f"row {row} gives {shown(result.dtype)} {result.shape[1:]}"
                    raise ShapeMismatch(
                        f"{problem}, and row 0 {shown(stack.dtype)} {stack.shape[1:]}, so they don't stack"
                    )
                if stack is not result:
                    stack[row:end] = result
        return replace(whole, seed=seed if is_random else None, profile=self._profile)

    def _blocks(
        self, rows: Sequence[Symbol], columns: Sequence[Symbol], beside: Sequence[Symbol], purpose: str
    ) -> list[list[Array]]:
        specs = [
            [Spec((*y.shape, *x.shape), np.result_type(y.dtype, x.dtype)) for x in columns] for y in rows
        ]
        self._vet(everything := [*(x.spec for x in beside), *(spec for row in specs for spec in row)])
        limits.check_memory(size := byte_count(everything), purpose)
        try:
            return [[np.zeros(*spec) for spec in row] for row in specs]
        except (MemoryError, ValueError):
            raise TooLarge(f"needs {size:,} bytes {purpose}, which this machine doesn't have") from None

    def _fill(
        self,
        blocks: list[list[Array]],
        reached: Reached,
        chain: Chain,
        fixed: dict[str, Array],
        basis: Mapping[str, Symbol],
        by_rows: bool,
    ) -> None:
        """Map the chain over unit vectors, a few at a time. Each is one element of one input of `basis`."""
        sizes, progress = [math.prod(x.shape) for x in basis.values()], Progress()
        starts, total = np.cumsum([0, *sizes]).tolist(), sum(sizes)

        def derive(first: int, end: int) -> Outcome:
            units = {
                name: np.eye(end - first, size, first - start, x.dtype).reshape(end - first, *x.shape)
                for (name, x), size, start in zip(basis.items(), sizes, starts, strict=False)
            }
            with reporting(None):
                return self._runner.derive(
                    reached, (*chain, Map(tuple(units), end - first, True)), fixed | units, reached.seed
                )

        if not (total and any(block.size for row in blocks for block in row)):
            return
        for first, end, part in _in_chunks(
            total, _rows_at_once(reached.planned.stage.whole, len(chain)), derive
        ):
            for at, (size, start) in enumerate(zip(sizes, starts, strict=False)):
                low, high = max(first, start), min(end, start + size)
                for other, result in enumerate(part.outputs if low < high else ()):
                    block = blocks[at][other] if by_rows else blocks[other][at]
                    matrix = block.reshape(size, -1) if by_rows else block.reshape(-1, size).T
                    matrix[low - start : high - start] = result.reshape(end - first, -1)[
                        low - first : high - first
                    ]
            progress(end, total)


def _needs_gradient(output: Symbol) -> bool:
    """Whether its caller must bring one. A loss head makes its own, and a flat function needs none."""
    if not is_floating(output) or output.source is None:
        return is_floating(output)
    needed = output.source.call.dependency()
    return bool(needed and needed.out_grads)


def _suits_reverse_mode(program: Program, ends: Sequence[Symbol]) -> bool:
    """A loss head's backward isn't its output's derivative, and differences are taken an input at a time."""
    is_real = all(x.dtype is not None and x.dtype.kind == "f" for x in ends)
    return is_real and not any(step.call.is_approximate or step.call.is_loss_head for step in program.steps)


def _size(symbols: Sequence[Symbol]) -> int:
    return sum(math.prod(x.shape) for x in symbols)


def _distinct(names: Sequence[str]) -> list[str]:
    """As `Results` names outputs that share a name."""
    return [*Outcome([None] * len(names), [*names]).results()]


def _row_count(arrays: Any, may_be_none: bool = False) -> int:
    counts = sorted({len(x) for x in arrays})
    if len(counts) > 1:
        raise ShapeMismatch(
            f"what is mapped must have one number of rows, got {' and '.join(map(str, counts[:8]))}"
        )
    if not counts and not may_be_none:
        raise InvalidInput("nothing is mapped, so there are no rows")
    return counts[0] if counts else 0


def _rows_at_once(program: Program, transforms: int) -> int:
    if any(step.call.is_approximate for step in program.steps):
        return 1  # a row takes long, and each is reported
    size = byte_count([*(x for step in program.steps for x in step.outputs)]) * (1 + transforms)
    return max(1, min(_CHUNK_BYTES, limits.memory) // max(size, 1))


def _in_chunks(
    count: int, most: int, compute: Callable[[int, int], Outcome]
) -> Iterator[tuple[int, int, Outcome]]:
    """Chunks of about one size, which is halved for as long as one would pass the memory limit."""
    first, size = 0, -(-count // -(-count // most)) if count else 0
    while True:
        try:
            part = compute(first, end := min(first + size, count))
        except TooLarge:
            if size <= 1:
                raise
            size //= 2
            continue
        yield first, end, part
        if (first := end) == count:
            return
