"""What PyTorch and JAX share: an operator or a graph as a function of NumPy arrays, with its derivatives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from opserve.base.arrays import DTYPES, Array
from opserve.base.errors import InvalidInput
from opserve.base.specs import Spec
from opserve.base.text import as_text, first_item
from opserve.wire.calling import one_or_tuple
from opserve_client.graphs import RemoteGraph
from opserve_client.modes import Blocking
from opserve_client.operators import RemoteOp

Remote: TypeAlias = RemoteOp[Blocking] | RemoteGraph[Blocking]
Key: TypeAlias = Any  # of an input: its position for an operator, and its name for a graph

FIRST_ORDER_ONLY = "an opserve call has first derivatives only, and one of them was differentiated"
# The built-ins whose backward is that of a loss which they never compute.
LOSS_LAYERS = frozenset({
    "SoftmaxOutput", "Softmax", "LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput",
    "SVMOutput", "MakeLoss", "make_loss", "IdentityAttachKLSparseReg",
})  # fmt: skip

_without_loss_layers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by graph, what was last checked


@dataclass
class Receipt:
    """What the derivatives need of one forward run, apart from its tensors and its seed."""

    version: str  # differs if the operator does, or the graph, or one of its plugins
    is_random: bool
    needed: list[bool]  # whether backward reads each of the inputs, and then each of the outputs
    outputs: list[Spec]
    details: Any


class Call(ABC):
    """One call in a user's program, which a framework may run many times.

    Methods take the inputs of `keys`. The others, absent ones and text, are no tensors to a framework.
    """

    def __init__(self, remote: Any, is_train: bool, inputs: Mapping[Key, Any]) -> None:
        self.remote, self.is_train = remote, is_train
        self.keys = [key for key, x in inputs.items() if x is not None and not _is_text(x)]
        self._constants = {key: as_text(x) if _is_text(x) else None for key, x in inputs.items()}

    def __repr__(self) -> str:
        return str(self.remote.name)

    def _all(self, inputs: Sequence[Any]) -> dict[Key, Any]:
        return self._constants | dict(zip(self.keys, inputs, strict=True))

    @abstractmethod
    def infer(self, inputs: Sequence[Spec]) -> list[Spec]:
        """The outputs, as far as the shape rules tell."""

    @abstractmethod
    def forward(self, inputs: Sequence[Array], seed: int) -> tuple[list[Array], Receipt]: ...

    @abstractmethod
    def push(self, receipt: Receipt, seed: int, inputs: Sequence[Array], tangents: Sequence[Array]) -> Any:
        """A tangent per output, and None for one that isn't floating. An input's None is zero."""

    @abstractmethod
    def _pull(self, receipt: Receipt, seed: int, kept: Any, out_grads: Any, wrt: list[Key]) -> Any:
        """The gradients by key."""

    def pull(
        self,
        receipt: Receipt,
        seed: int,
        kept: Sequence[Array],
        out_grads: Sequence[Array],
        wanted: Sequence[bool],
    ) -> list[Array | None]:
        """A gradient or None per input. `kept` has the inputs and outputs, or at least those `needed`."""
        filled = [
            np.zeros(*spec) if grad is None and is_floating(spec) else grad
            for grad, spec in zip(out_grads, receipt.outputs, strict=True)
        ]
        wrt = list(compress(self.keys, wanted))
        return [*map(self._pull(receipt, seed, kept, filled, wrt).get, self.keys)]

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


class _OperatorCall(Call):
    def _listed(self, inputs: Sequence[Any]) -> list[Any]:
        return list(self._all(inputs).values())

    def infer(self, inputs: Sequence[Spec]) -> list[Spec]:
        given = [Spec(None, None) if x is None else x for x in self._listed(inputs)]
        found = self.remote.infer_shape(
            *(x.shape for x in given), dtypes=[x.dtype for x in given], is_train=self.is_train
        )
        return [*map(Spec, found.outputs, found.output_dtypes)]

    def forward(self, inputs: Sequence[Array], seed: int) -> tuple[list[Array], Receipt]:
        outputs, saved = Blocking.finish(
            self.remote.forward_saving(self._listed(inputs), self.is_train, seed)
        )
        needed = [
            isinstance(x, np.ndarray) for x in [*(saved.inputs[at] for at in self.keys), *saved.outputs]
        ]
        # The framework keeps the tensors, so that it can free them, and notice if one is changed in place.
        dropped = set(compress(self.keys, needed))
        rest = [None if at in dropped else x for at, x in enumerate(saved.inputs)]
        details = replace(saved, inputs=rest, outputs=[], aux=None)
        return outputs, Receipt(saved.version, saved.seed is not None, needed, specs_of(outputs), details)

    def push(self, receipt: Receipt, seed: int, inputs: Sequence[Array], tangents: Sequence[Array]) -> Any:
        by_key = dict(zip(self.keys, tangents, strict=True))
        same = {"is_train": self.is_train, "seed": seed, "version": receipt.version}
        request = self.remote.push_forward(self._listed(inputs), [*map(by_key.get, self._constants)], **same)
        return Blocking.finish(request)[1]

    def _pull(self, receipt: Receipt, seed: int, kept: Any, out_grads: Any, wrt: list[Key]) -> Any:
        sent = [x if is_needed else None for x, is_needed in zip(kept, receipt.needed, strict=True)]
        inputs = list(receipt.details.inputs)
        for at, x in zip(self.keys, sent, strict=False):
            inputs[at] = inputs[at] if x is None else x
        saved = replace(receipt.details, inputs=inputs, outputs=sent[len(self.keys) :], seed=seed)
        names = [name for at, name in enumerate(saved.description.arguments) if at in wrt]
        grads = Blocking.finish(self.remote.backward_from(saved, out_grads, names))
        reads = saved.description.backward_dependency
        # A flat function ignores its outputs' gradients too, but it reads nothing, and gives zeros.
        is_loss = reads and not reads.out_grads and (reads.inputs or reads.outputs or _any_nonzero(grads))
        if is_loss or self.remote.name in LOSS_LAYERS:
            raise self._loss_layer("it")
        return dict(enumerate(grads))


class _GraphCall(Call):
    _wide: Collection[str] = ()

    def widen_integers(self) -> None:
        self._wide = {entry.name for entry in self.remote.info().inputs if entry.dtype == "int64"}

    def _all(self, inputs: Sequence[Any]) -> dict[Key, Any]:
        named = {name: x for name, x in super()._all(inputs).items() if x is not None}
        for name, x in named.items():
            if name in self._wide and x.dtype == "int32":
                named[name] = Spec(x.shape, DTYPES["int64"]) if isinstance(x, Spec) else x.astype("int64")
        return named

    def _execute(self, inputs: Sequence[Array], **fields: Any) -> Any:
        return Blocking.finish(self.remote.execute(self._all(inputs), is_train=self.is_train, **fields))

    def infer(self, inputs: Sequence[Spec]) -> list[Spec]:
        named = self._all(inputs)
        specs = dict(zip(named, specs_of(named.values()), strict=True))
        return list(Blocking.finish(self.remote.output_specs(specs, self.is_train)))

    def forward(self, inputs: Sequence[Array], seed: int) -> tuple[list[Array], Receipt]:
        outcome = self._execute(inputs, seed=seed)
        outputs, pinned = outcome.outputs, outcome.pinned()
        is_random = pinned.pop("seed") is not None
        needed = [True] * len(inputs) + [False] * len(outputs)  # the server runs forward again
        return outputs, Receipt(repr(pinned), is_random, needed, specs_of(outputs), pinned)

    def push(self, receipt: Receipt, seed: int, inputs: Sequence[Array], tangents: Sequence[Array]) -> Any:
        moving = {name: x for name, x in zip(self.keys, tangents, strict=True) if x is not None}
        return self._execute(inputs, tangents=moving, seed=seed, **receipt.details).tangents

    def _pull(self, receipt: Receipt, seed: int, kept: Any, out_grads: Any, wrt: list[Key]) -> Any:
        def backward(grads: Sequence[Array]) -> Any:
            inputs = kept[: len(self.keys)]
            return self._execute(inputs, out_grads=grads, wrt=wrt, seed=seed, **receipt.details).grads

        if _without_loss_layers.get(self.remote) == (checked := (receipt.version, wrt)):
            return backward(out_grads)
        for node in _nodes_of(self.remote.info().symbol):
            if node["op"] in LOSS_LAYERS:
                raise self._loss_layer(f"the node {node['name']!r}")
        # A true gradient is zero when those of the outputs are.
        zeros = [None if x is None else np.zeros_like(x) for x in out_grads]
        if receipt.details.get("versions") and _any_nonzero(backward(zeros).values()):
            raise self._loss_layer("one of its plugins")
        grads, _without_loss_layers[self.remote] = backward(out_grads), checked
        return grads


def _nodes_of(symbol: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for node in symbol["nodes"]:
        yield node
        for subgraph in node.get("subgraphs", ()):
            yield from _nodes_of(subgraph)


def _any_nonzero(grads: Iterable[Array | None]) -> bool:
    return any(x is not None and (abs(x) > 0).any() for x in grads)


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
            call: Call = _OperatorCall(remote, is_train, inputs := dict(enumerate(by_position)))
        else:
            if by_position:
                raise TypeError(f"{remote.name} is a graph, which takes its inputs by name")
            call = _GraphCall(remote, is_train, inputs := by_name)
        return one_or_tuple(run(call, [inputs[key] for key in call.keys]))

    return function


def specs_of(tensors: Any) -> list[Spec]:
    return [Spec(tuple(x.shape), x.dtype) for x in tensors]


def is_floating(tensor: Any) -> bool:
    return tensor.dtype.kind in "fc"


def _is_text(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "USTO"
    return isinstance(first_item(value), str | bytes)
