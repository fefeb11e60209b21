"""How graphs are called from Python, alike in this process and through a client."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opserve.base.arrays import Array
from opserve.base.bare import as_tensor, settle_like
from opserve.base.errors import InvalidInput, unknown_name
from opserve.operators.solver import PartialShape


class Results(dict[str, Array]):
    """A graph's outputs by name, and what else the call has to tell."""

    aux: dict[str, Array]  # the auxiliary states that changed
    seed: int | None  # if one was used
    digest: str | None  # of the stored graph that answered
    profile: list[dict[str, Any]] | None  # if asked for: {"node", "op", "kind", "seconds"} per node


@dataclass
class GraphShapes:
    arguments: dict[str, PartialShape | None]
    aux: dict[str, PartialShape | None]
    outputs: list[PartialShape | None]
    constraints: list[str]


@dataclass
class Outcome:
    """All that one run of a graph gives."""

    outputs: list[Array]
    output_names: list[str]
    aux: dict[str, Array] = field(default_factory=dict)
    grads: dict[str, Array] | None = None
    seed: int | None = None
    digest: str | None = None
    profile: list[dict[str, Any]] | None = None
    versions: dict[str, str] | None = None  # of a stored graph's plugins
    tangents: list[Array | None] | None = None  # of the outputs, in forward mode
    hvp: dict[str, Array] | None = None
    jacobian: dict[str, dict[str, Array]] | None = None
    hessian: dict[str, dict[str, Array]] | None = None

    def pinned(self) -> dict[str, Any]:
        """The fields that make a later request repeat this run, or fail."""
        return {"seed": self.seed, "digest": self.digest, "versions": self.versions}

    def results(self) -> Results:
        results = Results()
        for place, (name, output) in enumerate(zip(self.output_names, self.outputs, strict=True)):
            results[f"{name}#{place}" if name in results else name] = output  # nodes may share a name
        results.aux, results.seed, results.digest = self.aux, self.seed, self.digest
        results.profile = self.profile
        return results


class BackwardFunction:
    """What `vjp` gives beside the output. `aux` has the states that forward and the latest call changed."""

    def __init__(self, function: Callable[..., Any], aux: Any) -> None:
        self._function, self.aux = function, aux

    def __call__(self, *out_grads: Any) -> Any:
        return self._function(*out_grads)


def one_or_tuple(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def named_tensors(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: as_tensor(value) for name, value in named.items()}


def named_tangents(tangents: Any) -> dict[str, Any]:
    if not isinstance(tangents, Mapping):
        raise InvalidInput(f"a graph's tangents must be a dict by name, got {type(tangents).__name__}")
    return {name: as_tensor(x) for name, x in tangents.items() if x is not None}


def tensor_list(tensors: Any, what: str) -> list[Any]:
    """Tangents or outputs' gradients, of which any may be None."""
    if not isinstance(tensors, list | tuple):
        raise InvalidInput(f"it takes a list of {what}, as in [x]; got {type(tensors).__name__}")
    return [None if x is None else as_tensor(x) for x in tensors]


def optional_grads(out_grads: Any) -> list[Any] | None:
    return None if out_grads is None else tensor_list(out_grads, "out_grads")


def all_but(names: Sequence[str], shared: Sequence[str]) -> list[str]:
    """The inputs that `map` gives rows."""
    for name in shared:
        if name not in names:
            raise InvalidInput(f"shared: {unknown_name('input', name, names)}")
    return [name for name in names if name not in shared]


def spread_grads(out_grads: Sequence[Any], outputs: Sequence[Any]) -> list[Array | None]:
    """A gradient per output, whether given as separate arguments or as one sequence."""
    count = len(outputs)
    if count > 1 and len(out_grads) == 1 and isinstance(out_grads[0], tuple | list):
        out_grads = out_grads[0]
    return settle_like([None if x is None else as_tensor(x) for x in out_grads or [None] * count], outputs)
