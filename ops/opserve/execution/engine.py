"""The runners of what operators hold or expand to, on one device."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from opserve.base.budget import Cache, Cost
from opserve.execution.runner import Backend, CallRunner, Runner
from opserve.operators.call import Call

_CALLS_KEPT = 4096


class Engine:
    """Each runner has a back end of its own."""

    def __init__(self, new_backend: Callable[[], Backend]) -> None:
        self._new_backend = new_backend
        self._of_graphs: WeakKeyDictionary[Any, Runner] = WeakKeyDictionary()
        self._of_calls = Cache[CallRunner](lambda runner: Cost(runner.call.own_bytes), _CALLS_KEPT)

    def for_graph(self, graph: Any, make: Callable[[Any, Backend], Runner]) -> Runner:
        return self._of_graphs.get(graph) or self._of_graphs.setdefault(
            graph, make(graph, self._new_backend())
        )

    def for_call(self, call: Call, expands: bool) -> CallRunner:
        key = (call.key, expands)
        return self._of_calls.get(key) or self._of_calls.put(
            key, CallRunner(call, self._new_backend(), expands)
        )
