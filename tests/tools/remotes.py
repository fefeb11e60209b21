"""For the tests of PyTorch and JAX, which treat operators and stored graphs alike."""

from contextlib import contextmanager, suppress

import opserve
from opserve.api.models import read_model


class Remotes:
    """Makes a function of one tensor from an operator, alone or as a stored graph."""

    def __init__(self, client, as_function, kind):
        self.client, self.as_function, self.kind = client, as_function, kind

    def __call__(self, op, kwargs=None, **options):
        kwargs = kwargs or {}
        if self.kind == "operator":
            return self.as_function(self.client.op(op, **kwargs), **options)
        attrs = {key: str(value) for key, value in kwargs.items()}
        nodes = [{"op": "null", "name": "x"}, {"op": op, "name": "y", "attrs": attrs, "inputs": [[0, 0]]}]
        graph = self.client.put_graph("one-node", read_model({"nodes": nodes, "heads": [[1, 0]]}))
        function = self.as_function(graph, **options)
        return lambda x: function(x=x)

    def roll_out(self, formula):
        """Each call replaces the version that earlier ones' functions reach."""
        self.clear()
        self.client.define_op("rolled_out", ["x"], formula)
        return self("rolled_out")

    def clear(self):
        with suppress(opserve.NotFound):
            self.client.delete_graph("one-node")
        with suppress(opserve.NotFound):
            self.client.delete_op("rolled_out")


@contextmanager
def computing(client):
    """A list of the actions of the requests that compute something, as they are sent."""
    actions, hooks = [], client._transport.http.event_hooks["request"]

    def note(request):
        if (action := request.url.path.rpartition("/")[2]) in ("forward", "backward", "jvp", "hvp"):
            actions.append(action)

    hooks.append(note)
    try:
        yield actions
    finally:
        hooks.remove(note)
