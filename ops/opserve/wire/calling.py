"""What calls take and give in Python, alike in this process and through a client."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from opserve.base.arrays import Array
from opserve.base.bare import as_tensor
from opserve.base.errors import InvalidInput, unknown_name
from opserve.operators.solver import PartialShape

Names: TypeAlias = Sequence[str] | None
Named: TypeAlias = Mapping[str, Any]
Blocks: TypeAlias = dict[str, dict[str, Array]]  # of a Jacobian or a Hessian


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
    jacobian: Blocks | None = None
    hessian: Blocks | None = None

    def pinned(self) -> dict[str, Any]:
        """The fields that make a later request repeat this run, or fail."""
        return {"seed": self.seed, "digest": self.digest, "versions": self.versions}

    def results(self) -> Results:
        results = Results(zip(distinct(self.output_names), self.outputs, strict=True))
        results.aux, results.seed, results.digest = self.aux, self.seed, self.digest
        results.profile = self.profile
        return results


def distinct(names: Sequence[str]) -> list[str]:
    """Nodes may share a name, and so may outputs. A later one gets its place too."""
    found: dict[str, None] = {}
    for place, name in enumerate(names):
        found[f"{name}#{place}" if name in found else name] = None
    return [*found]


def one_or_tuple(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def named_tensors(named: Named) -> dict[str, Any]:
    return {name: as_tensor(value) for name, value in named.items()}


def all_but(names: Sequence[str], shared: Sequence[str]) -> list[str]:
    """The inputs that `map` gives rows."""
    for name in shared:
        if name not in names:
            raise InvalidInput(f"shared: {unknown_name('input', name, names)}")
    return [name for name in names if name not in shared]
