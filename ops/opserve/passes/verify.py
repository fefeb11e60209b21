"""Checking a pass's work: both graphs on the same inputs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from opserve.base.arrays import Array, is_text
from opserve.base.errors import InvalidGraph, InvalidInput, MissingOp, OpserveError, excerpt
from opserve.composites.subgraphs import draws
from opserve.execution.interpreter import Interpreter
from opserve.graph.graph import Graph
from opserve.graph.interface import listed
from opserve.graph.nodes import Value, upstream
from opserve.graph.runner import GraphRunner
from opserve.operators.shapes import show
from opserve.passes.trials import Trial, trials

_LARGEST = float(np.finfo("float64").max)
_MASKED = -1e8  # a score below this is a mask's filling, and no measure of the others
_NUDGE, _NUDGES, _NOISE_MARGIN = 4, 3, 8
_ORDINARY_TRIALS = 3  # the first, whose values are of the usual size
_BRANCHES = {True: "then_branch", False: "else_branch"}


def verify_pass(
    before: Graph,
    after: Graph,
    shapes: Mapping[str, Any],
    samples: Sequence[Mapping[str, Array]],
    tolerance: float | None,
    is_lossy: bool = False,
) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """How far the new outputs are from the old values of their names, and report lines on what was unseen."""
    comparison = _Comparison(before, after)
    chosen = trials(before, after, shapes, samples)
    # Rounding shows on any input. Random ones would only leave the range that samples have calibrated.
    comparison.run(islice(chosen, len(samples) or _ORDINARY_TRIALS) if is_lossy else chosen)
    summary, blank = comparison.summary(), comparison.blank_outputs()
    difference, magnitude = summary["max_difference"], summary["max_magnitude"]
    if tolerance is not None and (difference > tolerance * magnitude or difference == _LARGEST):
        amount = f"by {difference:.3g}, where the largest is {magnitude:.3g}"
        how = "in shape, dtype or text, or to or from NaN" if difference == _LARGEST else amount
        raise InvalidGraph(
            f"it changes {excerpt(summary['output'])} {how}, on {comparison.worst_inputs()}; "
            f"that is past the tolerance of {tolerance:g}"
        )
    if blank and (len(blank) == len(comparison.names) or (tolerance is not None and not samples)):
        raise InvalidInput(
            f"it can't be verified: {_are_blank(blank)}; give `samples` for which that isn't so"
        )
    dropped = [name for name in before.output_names if name not in after.output_names]
    unseen = [(name, "verify saw only zeros, NaN or nothing in this output") for name in blank]
    unseen += [(name, "the result lacks this output, so verify left it out") for name in dropped]
    return summary, unseen + comparison.unreached()


def compare_with_file(graph: Graph, written: Graph, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """A graph against what was read back from its ONNX file, which knows the inputs' dtypes."""
    if draws(graph, is_train=False):
        raise InvalidInput("the model draws random numbers")
    comparison = _Comparison(graph, written, by_position=True)
    comparison.run(trials(written, written, shapes, ()))
    if len(blank := comparison.blank_outputs()) == len(comparison.names):
        raise InvalidInput(_are_blank(blank))
    return comparison.summary()


def _are_blank(names: Sequence[str]) -> str:
    return f"on every input that was tried, {listed(names)} came out as zeros, NaN or empty"


class _Comparison:
    def __init__(self, before: Graph, after: Graph, by_position: bool = False) -> None:
        old, new = before.copy(), after.copy()
        if not by_position and new.output_names != old.output_names:
            known = {value.name for node in old.nodes for value in node.outputs}
            new.outputs = [value for value in new.outputs if value.name in known]
            if not new.outputs:
                raise InvalidInput(
                    "it can't be verified: none of its outputs has the name of an earlier value"
                )
            old.outputs = old.find(new.output_names)
        self.names = old.output_names
        self._is_computed = [_depends_on_inputs(old, value) for value in old.outputs]
        self._branches = {node: set[bool]() for node in old.nodes if node.op == "onnx::If" and node.call}
        old.outputs = [*old.outputs, *(node.inputs[0] for node in self._branches)]
        self._old, self._new = GraphRunner(old, Interpreter()), GraphRunner(new, Interpreter())
        self._takes = {node.name for node in new.nodes if node.is_variable}
        self._shapes: list[dict[str, tuple[int, ...]]] = []  # of each run
        # By output and kind of trial: the largest value, and the largest difference with the run that had it.
        self._magnitudes: dict[tuple[int, object], float] = defaultdict(float)
        self._differences: dict[tuple[int, object], tuple[float, int]] = {}

    def run(self, chosen: Iterable[Trial]) -> None:
        refusal = None
        for number, trial in enumerate(chosen):
            for inputs in trial.inputs, trial.fallback or trial.inputs:
                try:
                    old = self._before(inputs)
                except MissingOp:
                    raise
                except OpserveError as error:
                    if trial.fallback is None:
                        raise error.at(f"it can't be verified on samples[{number}]") from None
                    refusal = refusal or error
                else:
                    self._compare(trial._replace(inputs=inputs), old)
                    break
        if refusal and not self._shapes:
            raise refusal.at("it can't be verified without `samples`, since the model refuses random inputs")

    def summary(self) -> dict[str, Any]:
        """The difference and the magnitude are those of the output whose difference is the largest share."""
        worst = self._worst()
        return {
            "max_difference": self._differences[worst][0],
            "max_magnitude": self._magnitudes[worst],
            "output": self.names[worst[0]],
            "shapes": self._shapes[0],
            "runs": len(self._shapes),
        }

    def worst_inputs(self) -> str:
        (_, kind), shapes = self._worst(), self._shapes[self._differences[self._worst()][1]]
        inputs = ", ".join(f"{excerpt(name)} {show(shape)}" for name, shape in list(shapes.items())[:4])
        return f"{'a sample with' if kind == 'sample' else 'random'} {inputs or 'inputs'}"

    def blank_outputs(self) -> list[str]:
        """Those that show nothing of what the graphs do."""
        seen = {key[0] for key, size in self._magnitudes.items() if size or self._differences[key][0]}
        return [
            name for place, name in enumerate(self.names) if place not in seen and self._is_computed[place]
        ]

    def unreached(self) -> list[tuple[str, str]]:
        return [
            (node.name, f"verify never reached its {branch}; `samples` may")
            for node, taken in self._branches.items()
            for side, branch in _BRANCHES.items()
            if side not in taken
        ]

    def _worst(self) -> tuple[int, object]:
        def share(key: tuple[int, object]) -> float:
            difference, magnitude = self._differences[key][0], self._magnitudes[key]
            return difference / magnitude if magnitude else np.inf if difference else -1

        return max(self._differences, key=share)

    def _before(self, inputs: Mapping[str, Array]) -> list[Array]:
        return self._old.execute(inputs, seed=0).outputs

    def _compare(self, trial: Trial, outputs: list[Array]) -> None:
        old, conditions = outputs[: len(self.names)], outputs[len(self.names) :]
        try:
            new = self._new.execute(
                {k: x for k, x in trial.inputs.items() if k in self._takes}, seed=0
            ).outputs
        except OpserveError as error:
            raise InvalidGraph(
                f"it left a graph that fails on inputs that the original takes: {error}"
            ) from error
        for taken, condition in zip(self._branches.values(), conditions, strict=True):
            taken.add(bool(condition.item()))
        differences = [_difference(a, b, trial.is_extreme) for a, b in zip(old, new, strict=True)]
        if trial.is_extreme:
            differences = self._beyond_rounding(trial.inputs, old, differences)
        for place, difference in enumerate(differences):
            key = (place, trial.kind)
            self._magnitudes[key] = max(self._magnitudes[key], _magnitude(old[place], new[place]))
            if key not in self._differences or difference > self._differences[key][0]:
                self._differences[key] = (difference, len(self._shapes))
        self._shapes.append({name: array.shape for name, array in trial.inputs.items()})

    def _beyond_rounding(
        self, inputs: Mapping[str, Array], old: list[Array], differences: list[float]
    ) -> list[float]:
        """Large inputs magnify rounding. What a change in their last digits does too is no pass's fault."""
        rng = np.random.default_rng(0)
        for _ in range(_NUDGES):
            if not any(differences):
                break
            with suppress(OpserveError):
                nudged = self._before({name: _nudged(x, rng) for name, x in inputs.items()})
                noises = [_difference(a, b, is_extreme=True) for a, b in zip(old, nudged, strict=False)]
                pairs = zip(differences, noises, strict=True)
                differences = [0.0 if x / _NOISE_MARGIN <= noise else x for x, noise in pairs]
        return differences


def _depends_on_inputs(graph: Graph, value: Value) -> bool:
    return any(node.is_variable and graph.constant(node.outputs[0]) is None for node in upstream([value]))


def _nudged(array: Array, rng: np.random.Generator) -> Array:
    if array.dtype.kind not in "fc" or np.array_equal(array, array.round()):  # whole numbers may be indices
        return array
    steps = rng.uniform(-_NUDGE, _NUDGE, array.shape) * float(np.finfo(array.dtype).eps)
    return np.asarray(array * (1 + steps), array.dtype)


def _magnitude(old: Array, new: Array) -> float:
    if is_text(old.dtype):
        return float(any(old.ravel().tolist()))
    values = old[np.isfinite(old)]
    if old.dtype.kind == "f" and (old.shape, old.dtype) == (new.shape, new.dtype):
        values = old[np.isfinite(old) & ((old > np.float64(_MASKED)) | (old != new))]
    return float(np.abs(values.astype(np.result_type(old, "float64"))).max(initial=0))


def _difference(old: Array, new: Array, is_extreme: bool) -> float:
    """The largest absolute one. A change of shape, dtype or text, or to or from NaN, is the largest float."""
    if is_text(old.dtype) or is_text(new.dtype):
        return 0.0 if (old.shape, old.tolist()) == (new.shape, new.tolist()) else _LARGEST
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return _LARGEST
    differs = (old != new) & ~(np.isnan(old) & np.isnan(new))
    if is_extreme:  # where the original overflows, any answer is as good
        differs &= np.isfinite(old)
    with np.errstate(all="ignore"):
        gaps = np.abs(old[differs].astype(np.result_type(old, "float64")) - new[differs])
    gaps = np.maximum(gaps, 1) if old.dtype.kind in "iu" else gaps  # float64 doesn't hold every int64
    return float(np.nan_to_num(gaps, nan=_LARGEST).max(initial=0))
