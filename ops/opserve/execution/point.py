"""A graph or an operator at some inputs, and every derivative that can be asked for there."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput, OpserveError, unknown_name
from opserve.execution import matrices
from opserve.execution.question import Question
from opserve.execution.recordings import Recordings
from opserve.execution.rows import Rows
from opserve.execution.runner import Profile, Request, Runner, Vet, accept
from opserve.operators.differences import is_floating
from opserve.operators.function import F
from opserve.wire.calling import Named, Names, Outcome


def _tried_again(method: F) -> F:
    @wraps(method)
    def call(point: Any, *arguments: Any, **options: Any) -> Any:
        action = partial(method, point, *arguments, **options)
        try:
            return action()
        except OpserveError as error:
            return point._runner.again(error, action)  # noqa: SLF001

    return call  # type: ignore[return-value]


def _recorded(method: F) -> F:
    @wraps(method)
    def call(point: Any, *arguments: Any, **options: Any) -> Any:
        with point._recordings:  # noqa: SLF001
            return method(point, *arguments, **options)

    return _tried_again(call)  # type: ignore[return-value]


class Point:
    """With `mapped`, these inputs have a leading axis of rows, and so has every result. A tangent or an
    output's gradient may then have that axis too, or be the same for all rows."""

    def __init__(
        self,
        runner: Runner,
        inputs: Named,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        mapped: Names = None,
        seeds: Sequence[int] | None = None,
        vet: Vet = accept,
        profile: bool = False,
    ) -> None:
        self._runner, self._inputs, self._seed, self._vet = runner, runner.settled(inputs), seed, vet
        self._outputs, self._is_train = None if outputs is None else tuple(outputs), is_train
        self._tensors = {**runner.parameters, **self._inputs}
        self._has_rows = mapped is not None or seeds is not None
        self._rows = Rows(self._inputs, mapped or (), seed, seeds) if self._has_rows else None
        self._profile: Profile = [] if profile else None
        self._recordings = Recordings()

    def forward(self) -> Outcome:
        if self._has_rows:
            return self._forward_on_rows()
        mode = self._outputs, self._is_train, self._seed, self._profile is not None
        return self._runner.execute(self._inputs, *mode, self._vet)

    @_tried_again
    def _forward_on_rows(self) -> Outcome:
        return self._answer((), False, lambda question: question)

    @_tried_again
    def grad(self, wrt: Names, out_grads: Sequence[Any] | None, with_outputs: bool = True) -> Outcome:
        """`grads` has those of `wrt`."""
        names = self._known(wrt)

        def ask(question: Question) -> Question:
            question.backward(names, out_grads, self._has_rows)
            return question if with_outputs else question.last(len(names), with_states=True)

        # A backward on its own comes after a forward that another request has run.
        with self._recordings if with_outputs or self._recordings.is_replaying else nullcontext():
            outcome = self._answer(names, True, ask)
        count = len(outcome.outputs) - len(names)
        outcome.grads = dict(zip(names, outcome.outputs[count:], strict=True))
        del outcome.outputs[count:]
        return outcome

    @_tried_again
    def vjp(self, wrt: Sequence[str]) -> tuple[Outcome, Callable[[Sequence[Any]], Outcome]]:
        """Forward, and a function for backward. Where it can, that goes on from what forward has left."""
        names = self._known(wrt)
        with self._recordings:
            pause = self._runner.pause(self._inputs, self._request(names, True), self._seed)
            forward = pause.forward if pause else self.forward()
        self._recordings.is_replaying = True
        self._seed, unused = forward.seed, [pause] if pause else []  # backward overwrites what is left

        def backward(out_grads: Sequence[Any]) -> Outcome:
            if (
                pause
                and unused
                and [x if x is None else (x.shape, x.dtype) for x in out_grads] == pause.specs
            ):
                with self._recordings:
                    outcome = unused.pop().resume([x for x in out_grads if x is not None])
                return replace(outcome, grads=dict(zip(names, outcome.outputs, strict=True)))
            return self.grad(names, out_grads, with_outputs=False)

        return forward, backward

    @_recorded
    def jvp(self, tangents: Named, second_tangents: Named | None = None) -> Outcome:
        """`tangents` has one for each output, and None for one that isn't floating.

        With `second_tangents`, they are the derivatives of those along these.
        """

        def ask(question: Question) -> Question:
            count = len(question.results)
            question.along(tangents, self._has_rows)
            if second_tangents is None:
                return question
            return question.along(second_tangents, self._has_rows).last(count, first=count)

        outcome = self._answer(self._known([*tangents, *(second_tangents or ())], "tangents"), False, ask)
        count = len(outcome.outputs) // 2
        outcome.tangents = [x if is_floating(x) else None for x in outcome.outputs[count:]]
        del outcome.outputs[count:]
        return outcome

    @_recorded
    def hvp(self, tangents: Named, wrt: Names, out_grads: Sequence[Any] | None) -> Outcome:
        """The derivative of each gradient along the tangents."""
        names = self._known(wrt)

        def ask(question: Question) -> Question:
            question.backward(names, out_grads, self._has_rows).last(len(names))
            return question.along(tangents, self._has_rows).last(len(names))

        outcome = self._answer(self._known([*names, *tangents], "tangents"), True, ask)
        return replace(outcome, outputs=[], hvp=dict(zip(names, outcome.outputs, strict=True)))

    @_recorded
    def jacobian(self, wrt: Names) -> Outcome:
        names = tuple(name for name in self._known(wrt) if is_floating(self._tensors[name]))
        return matrices.jacobian(self._question(names, False, {}, self._seed), names, self._vet)

    @_recorded
    def hessian(self, wrt: Names, out_grads: Sequence[Any] | None) -> Outcome:
        names = tuple(name for name in self._known(wrt) if is_floating(self._tensors[name]))
        return matrices.hessian(self._question(names, True, {}, self._seed), names, out_grads, self._vet)

    def _known(self, names: Names, what: str = "wrt") -> tuple[str, ...]:
        """By default, the floating inputs."""
        if names is None:
            return tuple(name for name, x in self._inputs.items() if is_floating(x))
        for name in names:
            if name not in self._tensors:
                raise InvalidInput(f"{what}: {unknown_name('input or parameter', name, self._tensors)}")
        return tuple(dict.fromkeys(names))

    def _request(self, wrt: tuple[str, ...], has_backward: bool) -> Request:
        return Request(self._outputs, self._is_train, wrt, has_backward)

    def _question(
        self, wrt: tuple[str, ...], has_backward: bool, row: Mapping[str, Array], seed: int | None
    ) -> Question:
        inputs, request = {**self._inputs, **row}, self._request(wrt, has_backward)
        return Question(self._runner, self._runner.reach(inputs, request, seed, self._profile), self._profile)

    def _answer(
        self, wrt: tuple[str, ...], has_backward: bool, ask: Callable[[Question], Question]
    ) -> Outcome:
        if self._rows:
            return self._rows.answer(
                lambda *row: ask(self._question(wrt, has_backward, *row)), self._tensors, self._vet
            )
        question = ask(self._question(wrt, has_backward, {}, self._seed))
        self._vet(question.results)
        return question.answer()
