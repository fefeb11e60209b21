"""What handlers work with, in a worker or in the HTTP process."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from opserve.base.arrays import Array, Precision, is_text
from opserve.base.bare import Bare, settle
from opserve.base.errors import DigestMismatch, InvalidInput, OpserveError, TooLarge, excerpt
from opserve.base.limits import limits
from opserve.base.specs import Spec, byte_count
from opserve.graph.graph import Graph
from opserve.graph.nodes import with_inner
from opserve.graph.runner import GraphRunner
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.wire.encoding import JSON
from opserve.wire.messages import Env, Kwargs
from opserve.wire.tensors import to_array
from opserve_service.handlers.catalog import Catalog
from opserve_service.handlers.jobs import Job
from opserve_service.handlers.live import Sessions
from opserve_service.handlers.padding import Padding, paddings
from opserve_service.handlers.usage import Model, Usage
from opserve_service.settings import Settings
from opserve_service.store import Store
from opserve_service.store.graphs import Record

if TYPE_CHECKING:
    from opserve.runtime.device import Device

_CALLS_KEPT, GRAPHS_KEPT = 256, 16
_LEAST_PATIENCE = 5  # seconds of waiting for the store's lock, however short --timeout is
_JSON_GROWTH = 4  # roughly, how many times larger numbers are as text


@dataclass
class Loaded:
    record: Record
    graph: Graph
    runner: GraphRunner
    operators: list[Any]  # what its custom names stood for when it was read
    batch_shapes: dict[Any, Any] = field(default_factory=dict)  # a cache of `GraphCall`'s

    @cached_property
    def versions(self) -> dict[str, str]:
        found = zip(self.record.custom_ops, self.operators, strict=True)
        return {name: str(operator.version) for name, operator in found if operator is not None}

    @cached_property
    def paddings(self) -> dict[str, Padding]:
        return paddings(self.graph, dict(self.record.pad))

    @cached_property
    def own_timeouts(self) -> float:
        """The sum over the nodes whose operators have a time-out of their own."""
        calls = (node.call for node in with_inner(self.graph.nodes) if node.op == "Custom")
        return sum(call.operator.call_timeout or 0 for call in calls if call is not None)

    def require(self, name: str, digest: str | None, versions: Mapping[str, str] | None) -> None:
        """Refuse a call that was meant for another graph, or for other versions of its plugins."""
        self.record.require_digest(name, digest)
        for op, wanted in (versions or {}).items():
            _require_version(op, self.versions.get(op), wanted)


class Context:
    def __init__(self, settings: Settings, device: str | None = None) -> None:
        """Without a device, this is the HTTP process, which loads no plugin and no graph."""
        self.settings, self.device_name = settings, device
        self.store = Store(settings.store, max(settings.timeout, _LEAST_PATIENCE))
        self.catalog = Catalog()
        budget = settings.max_session_bytes
        self.sessions = Sessions(settings.max_memory_bytes // 4 if budget is None else budget)
        self.usage: dict[Model, Usage] = {}  # in the HTTP process
        self.set_timeout: Callable[[float], None] = lambda seconds: None  # a worker's, for the current call
        self.always_fits = settings.max_call_bytes // _JSON_GROWTH  # bytes of results, in either media type
        self.may_shift = False  # whether the current job's body may be changed in place
        self.ran_out_of_memory = False
        self._calls: dict[Any, Call] = {}
        self._graphs: OrderedDict[str, Loaded] = OrderedDict()

    @cached_property
    def device(self) -> "Device":
        return self.open_device()

    def open_device(self, precision: Precision = "float32") -> "Device":
        from opserve.runtime.device import open_device  # loads LLVM, which the HTTP process does without

        assert self.device_name is not None
        return open_device(self.device_name, self.settings.threads, precision)

    def call(self, name: str, env: Env, input_count: int | None = None) -> Call:
        kwargs: Mapping[str, Any] = as_map(env.kwargs) if env.kwargs else {}
        if env.scalar is not None:
            if "scalar" in kwargs:
                raise InvalidInput("scalar is given twice, as a field and as a kwarg")
            kwargs = {**kwargs, "scalar": env.scalar}
        operator, kwargs = registry.unwrap(registry.find(name), kwargs)
        if env.version is not None:
            _require_version(operator.name, str(operator.version), env.version)
        if operator.call_timeout is not None:
            self.set_timeout(operator.call_timeout)
        key = (operator, repr(kwargs), env.is_train, input_count)
        if (call := self._calls.get(key)) is None:
            call = Call(operator, kwargs, is_train=bool(env.is_train), input_count=input_count)
            if len(self._calls) >= _CALLS_KEPT:
                self._calls.clear()
            if len(key[1]) < 4096:
                self._calls[key] = call
        return call

    def graph(self, name: str) -> Loaded:
        """The stored graph as it is now, whichever server wrote it."""
        record, loaded = self.store.graphs.record(name), self._graphs.get(name)
        if loaded is None or (loaded.record, loaded.operators) != (record, _operators(record)):
            del loaded
            self.forget_stale_graphs(name)
            record, graph = self.store.graphs.load(name)
            self._graphs[name] = Loaded(
                record, graph, self.runner(graph, record.precision, lambda: record.digest), _operators(record)
            )
            while len(self._graphs) > 1 and self._holds_too_many_graphs():
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(name)
        if more := self._graphs[name].own_timeouts:
            self.set_timeout(self.settings.timeout + more)
        return self._graphs[name]

    def runner(self, graph: Graph, precision: Precision, digest: Callable[[], str]) -> GraphRunner:
        return GraphRunner(graph, self.open_device(precision), digest=digest)

    def _holds_too_many_graphs(self) -> bool:
        weights = [array for loaded in self._graphs.values() for array in loaded.graph.parameters().values()]
        return len(self._graphs) > GRAPHS_KEPT or byte_count(weights) > limits.memory

    def forget_stale_graphs(self, *also: str) -> None:
        for name, loaded in list(self._graphs.items()):
            if name in also or self.store.graphs.intact(name) != loaded.record:
                del self._graphs[name]

    def _array(self, tensor: Any, what: str, key: int | str, needs_data: bool = True) -> Array:
        if tensor is None:
            return None
        try:
            array = to_array(tensor, self.may_shift)
            if type(array) is Bare:
                settle(array)  # so that a fault in it is told with its place
        except OpserveError as error:
            raise error.at(f"{what}[{excerpt(key)}]") from None
        if needs_data and type(array) is Spec:
            raise InvalidInput(f"{what}[{excerpt(key)}] has no data")
        return array

    def arrays(self, tensors: Sequence[Any], what: str, needs_data: bool = True) -> list[Array | Bare]:
        return [self._array(tensor, what, index, needs_data) for index, tensor in enumerate(tensors)]

    def parameters(self, tensors: Mapping[str, Any] | None, what: str) -> dict[str, Array]:
        return {name: settle(array) for name, array in self.named_arrays(tensors, what).items()}

    def named_arrays(self, tensors: Mapping[str, Any] | None, what: str) -> dict[str, Array | Bare]:
        return {name: self._array(tensor, what, name) for name, tensor in (tensors or {}).items()}

    def check_result(self, job: Job, results: Sequence[Any], carries_graph: bool = False) -> None:
        """Refuse tensors, or specs of them, that would make too large a reply."""
        limit = self.settings.max_graph_bytes if carries_graph else self.settings.max_call_bytes
        size = byte_count(results)
        if job.accept == JSON:
            size += (_JSON_GROWTH - 1) * byte_count(
                [x for x in results if x is not None and not is_text(x.dtype)]
            )
        if size > limit:
            raise TooLarge(
                f"the reply would have about {size:,} bytes as {job.accept}; the limit is {limit:,}"
            )


def _require_version(op: str, found: str | None, wanted: str) -> None:
    if found != wanted:
        raise DigestMismatch(
            f"operator {excerpt(op)} has the version {found} here, not {excerpt(wanted)}; run forward again"
        )


def _operators(record: Record) -> list[Any]:
    return [registry.custom(name) for name in record.custom_ops]


def as_map(kwargs: Kwargs) -> dict[str, Any]:
    if isinstance(kwargs, list) and len(dict(kwargs)) < len(kwargs):
        raise InvalidInput("a kwarg is given twice")
    return dict(kwargs or ())
