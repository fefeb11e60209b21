"""The requests of a framework's call, alike for an operator and for a graph. Tensors go by position."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from opserve.base.arrays import DTYPES, Array
from opserve.base.errors import DigestMismatch, InvalidInput
from opserve.base.specs import Spec
from opserve.base.text import as_text, first_item
from opserve.wire import messages as m
from opserve.wire.modes import Blocking
from opserve.wire.tensors import dtype_name
from opserve_client.values import received

Key: TypeAlias = Any  # of an input: its position for an operator, and its name for a graph
ByPlace: TypeAlias = dict[int, Any]  # some of the inputs or of the outputs; the others are zero

# The built-ins whose backward is that of a loss which they never compute.
LOSS_LAYERS = frozenset({
    "SoftmaxOutput", "Softmax", "LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput",
    "SVMOutput", "MakeLoss", "make_loss", "IdentityAttachKLSparseReg",
})  # fmt: skip

_without_loss_layers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by graph, what was last checked


@dataclass
class Receipt:
    """What the derivatives need of one forward run, apart from its tensors and its seed."""

    pinned: dict[str, Any]  # the fields that make a request fail if it reaches another version
    is_random: bool
    outputs: list[Spec]  # of one row
    reads: Collection[int] = ()  # the outputs that backward reads


class At(NamedTuple):
    """Where a request is evaluated."""

    inputs: Sequence[Array]
    draws: dict[str, Any]  # the field `seed`, or `seeds`
    mapped: Sequence[int] | None  # the inputs that have rows; None if the request has no rows at all


class Call(ABC):
    """One call in a user's program, which a framework may run many times.

    Methods take the inputs of `keys`. The others, absent ones and text, are no tensors to a framework.
    """

    def __init__(self, remote: Any, is_train: bool, inputs: Mapping[Key, Any]) -> None:
        self.remote, self.is_train = remote, is_train
        self.keys = [key for key, x in inputs.items() if x is not None and not _is_text(x)]
        self.receipts: dict[int, Receipt] = {}  # by ticket
        self._inferred: dict[tuple[Spec, ...], list[Spec]] = {}
        self._constants = {key: as_text(x) if _is_text(x) else None for key, x in inputs.items()}

    def __repr__(self) -> str:
        return str(self.remote.name)

    def _all(self, inputs: Sequence[Any]) -> dict[Key, Any]:
        return self._constants | dict(zip(self.keys, inputs, strict=True))

    @property
    def is_random(self) -> bool:
        """It is known once it has run."""
        return any(receipt.is_random for receipt in self.receipts.values())

    def inferred(self, inputs: tuple[Spec, ...]) -> list[Spec]:
        """The outputs, as far as the shape rules tell."""
        if inputs not in self._inferred:
            self._inferred[inputs] = self._infer(inputs)
        return self._inferred[inputs]

    @abstractmethod
    def _infer(self, inputs: Sequence[Spec]) -> list[Spec]: ...

    @abstractmethod
    def forward(self, at: At) -> tuple[list[Array], Receipt]: ...

    @abstractmethod
    def _tangents(self, tangents: ByPlace) -> Any:
        """As the wire has them."""

    @abstractmethod
    def _send(self, action: str, at: At, **fields: Any) -> Any: ...

    def push(self, at: At, receipt: Receipt, directions: Sequence[ByPlace]) -> Any:
        """Each output's derivative along one direction or two, and None for one that isn't floating."""
        fields = dict(zip(("tangents", "second_tangents"), map(self._tangents, directions), strict=False))
        return self._send("jvp", at, **fields, **receipt.pinned).tangents

    @abstractmethod
    def pull(
        self,
        at: At,
        receipt: Receipt,
        outputs: Any,
        out_grads: Any,
        wrt: Sequence[int],
        along: ByPlace | None,
    ) -> list[Array | None]:
        """The gradients of the inputs `wrt`, or their derivatives `along` some tangents."""

    def unread_inputs(self) -> Collection[int]:
        """Those that a plain backward does without."""
        return ()

    def _loss_layer(self, what: str) -> InvalidInput:
        return InvalidInput(
            f"{self}: {what} is a loss layer, whose backward isn't the gradient of its output. Put its "
            "activation in its place, as the pass strip_training does, and compute the loss yourself; "
            "or get the layer's own gradient from the client's vjp"
        )

    def widen_integers(self) -> None:  # noqa: B027
        """From now on, send int32 as int64 where that is declared. An operator declares no input's dtype."""

    def check_inputs(self, dtypes: Sequence[str]) -> None:
        for key, dtype in zip(self.keys, dtypes, strict=True):
            if dtype not in DTYPES:
                raise InvalidInput(
                    f"{self}: input {key!r} is {dtype}, which opserve doesn't take; convert it to float32"
                )

    def check_outputs(self, outputs: Sequence[Any]) -> None:
        for place, output in enumerate(outputs):
            if output.dtype.name not in DTYPES:
                raise InvalidInput(f"{self}: output {place} is text, which only the client itself can return")


_MESSAGES = {
    "forward": (m.OpForward, m.OpOutputs),
    "backward": (m.OpBackward, m.OpGrads),
    "jvp": (m.OpJvp, m.OpTangents),
    "hvp": (m.OpHvp, m.OpHessianProduct),
}
_NOTHING = m.BackwardDependency(out_grads=[], inputs=[], outputs=[])


class OperatorCall(Call):
    def _listed(self, inputs: Sequence[Any]) -> list[Any]:
        return list(self._all(inputs).values())

    def _described(self, version: str | None = None) -> m.Description:
        return Blocking.finish(self.remote._describe(self.is_train, len(self._constants), version))  # type: ignore[no-any-return]  # noqa: SLF001

    def _names(self, places: Iterable[int], version: str | None) -> list[str]:
        described = self._described(version)
        names = described.arguments + described.aux  # if there are too few, the server says so
        return [names[key] for key in map(self.keys.__getitem__, places) if key < len(names)]

    def _send(self, action: str, at: At, **fields: Any) -> Any:
        mapped = at.mapped and self._names(at.mapped, fields["version"])
        fields |= {"inputs": self._listed(at.inputs), "mapped": mapped, **at.draws}
        sending = self.remote._compute(action, *_MESSAGES[action], None, is_train=self.is_train, **fields)  # noqa: SLF001
        reply = Blocking.finish(sending)
        for field in {"outputs", "tangents", "in_grads", "hvp"}.intersection(reply.__struct_fields__):
            setattr(reply, field, [*map(received, getattr(reply, field))])
        return reply

    def _tangents(self, tangents: ByPlace) -> list[Array | None]:
        return [*map({self.keys[place]: x for place, x in tangents.items()}.get, self._constants)]

    def _infer(self, inputs: Sequence[Spec]) -> list[Spec]:
        given = [Spec(None, None) if x is None else x for x in self._listed(inputs)]
        found = self.remote.infer_shape(
            *(x.shape for x in given), dtypes=[x.dtype for x in given], is_train=self.is_train
        )
        return [*map(Spec, found.outputs, found.output_dtypes)]

    def unread_inputs(self, version: str | None = None) -> Collection[int]:
        described = self._described(version)
        read = (described.backward_dependency or _NOTHING).inputs
        unread = {key for key, name in enumerate(described.arguments) if name not in read}
        return [place for place, key in enumerate(self.keys) if key in unread]

    def forward(self, at: At) -> tuple[list[Array], Receipt]:
        # `mapped` goes by names, which may have other places in another version.
        version = self._described().version if at.mapped else None
        try:
            reply = self._send("forward", at, version=version)
        except DigestMismatch:
            self.remote._descriptions.clear()  # noqa: SLF001
            reply = self._send("forward", at, version=self._described().version)
        outputs, described = reply.outputs, self._described(reply.version)
        read = (described.backward_dependency or _NOTHING).outputs
        reads = [place for place, name in enumerate(described.outputs) if name in read]
        return outputs, Receipt({"version": reply.version}, reply.seed is not None, _row(outputs, at), reads)

    def pull(
        self,
        at: At,
        receipt: Receipt,
        outputs: Any,
        out_grads: Any,
        wrt: Sequence[int],
        along: ByPlace | None,
    ) -> list[Array | None]:
        described = self._described(version := receipt.pinned["version"])
        reads, names = described.backward_dependency, self._names(wrt, version)
        fields = {
            "out_grads": out_grads,
            "wrt": [x for x in names if x in described.arguments],
            "version": version,
        }
        if along is not None:
            found = self._send("hvp", at, tangents=self._tangents(along), **fields).hvp
        else:
            if at.mapped is None:  # the server doesn't run forward again, so only what backward reads is sent
                at = at._replace(inputs=_without_data(at.inputs, self.unread_inputs(version)))
                pairs = zip(described.outputs, out_grads, strict=True)
                fields["out_grads"] = [
                    x if name in (reads or _NOTHING).out_grads else None for name, x in pairs
                ]
                fields["outputs"] = [  # JAX may have narrowed the integers
                    outputs[place].astype(spec.dtype, copy=False) if place in receipt.reads else None
                    for place, spec in enumerate(receipt.outputs)
                ]
            found = (reply := self._send("backward", at, **fields)).in_grads
            if reply.has_loss_layer:
                raise self._loss_layer("an operator that it calls")
        grads = dict(zip(described.arguments, found, strict=False))
        # A flat function ignores its outputs' gradients too, but it reads nothing, and gives zeros.
        is_loss = reads and not reads.out_grads and (reads.inputs or reads.outputs or _any_nonzero(grads))
        if is_loss or self.remote.name in LOSS_LAYERS:
            raise self._loss_layer("it")
        return [*map(grads.get, names)]


class GraphCall(Call):
    _wide: Collection[str] = ()

    def widen_integers(self) -> None:
        self._wide = {entry.name for entry in self.remote.info().inputs if entry.dtype == "int64"}

    def _all(self, inputs: Sequence[Any]) -> dict[Key, Any]:
        named = {name: x for name, x in super()._all(inputs).items() if x is not None}
        for name, x in named.items():
            if name in self._wide and x.dtype == "int32":
                named[name] = Spec(x.shape, DTYPES["int64"]) if isinstance(x, Spec) else x.astype("int64")
        return named

    def _send(self, action: str, at: At, **fields: Any) -> Any:
        fields |= {"mapped": at.mapped and [self.keys[place] for place in at.mapped], **at.draws}
        sending = self.remote.execute(self._all(at.inputs), None, action, is_train=self.is_train, **fields)
        return Blocking.finish(sending)

    def _tangents(self, tangents: ByPlace) -> dict[str, Array]:
        return {self.keys[place]: x for place, x in tangents.items()}

    def _infer(self, inputs: Sequence[Spec]) -> list[Spec]:
        specs = {name: Spec(x.shape, x.dtype) for name, x in self._all(inputs).items()}
        return list(Blocking.finish(self.remote.output_specs(specs, self.is_train)))

    def forward(self, at: At) -> tuple[list[Array], Receipt]:
        outcome = self._send("forward", at)
        pinned = outcome.pinned()
        is_random = pinned.pop("seed") is not None
        return outcome.outputs, Receipt(pinned, is_random, _row(outcome.outputs, at))

    def pull(
        self,
        at: At,
        receipt: Receipt,
        outputs: Any,
        out_grads: Any,
        wrt: Sequence[int],
        along: ByPlace | None,
    ) -> list[Array | None]:
        names = [self.keys[place] for place in wrt]
        fields = {"wrt": names, **receipt.pinned}
        if _without_loss_layers.get(self.remote) != fields:
            self._refuse_loss_layers(at, out_grads, fields)
        if along is None:
            grads = self._send("backward", at, out_grads=out_grads, **fields).grads
        else:
            grads = self._send("hvp", at, out_grads=out_grads, tangents=self._tangents(along), **fields).hvp
        _without_loss_layers[self.remote] = fields  # only now is it sure that this version was checked
        return [*map(grads.get, names)]

    def _refuse_loss_layers(self, at: At, out_grads: Sequence[Array | None], fields: dict[str, Any]) -> None:
        for node in _nodes_of(self.remote.info().symbol):
            if node["op"] in LOSS_LAYERS:
                raise self._loss_layer(f"the node {node['name']!r}")
        # A true gradient is zero when those of the outputs are.
        zeros = [None if x is None else np.zeros_like(x) for x in out_grads]
        if fields["versions"] and _any_nonzero(self._send("backward", at, out_grads=zeros, **fields).grads):
            raise self._loss_layer("one of its plugins")


def _row(outputs: Sequence[Array], at: At) -> list[Spec]:
    return [Spec(x.shape[at.mapped is not None :], x.dtype) for x in outputs]


def _without_data(inputs: Sequence[Array], places: Collection[int]) -> list[Any]:
    return [
        {"dtype": dtype_name(x.dtype), "shape": x.shape} if place in places else x
        for place, x in enumerate(inputs)
    ]


def _nodes_of(symbol: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for node in symbol["nodes"]:
        yield node
        for subgraph in node.get("subgraphs", ()):
            yield from _nodes_of(subgraph)


def _any_nonzero(grads: Mapping[str, Array | None]) -> bool:
    return any(x is not None and (abs(x) > 0).any() for x in grads.values())


def _is_text(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "USTO"
    return isinstance(first_item(value), str | bytes)
