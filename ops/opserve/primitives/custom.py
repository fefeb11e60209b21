"""`Custom`: how a graph names a plugin or a formula operator."""

from collections.abc import Sequence

from opserve.operators.base import Operator
from opserve.operators.kwargs import Kwarg
from opserve.operators.registry import registry


class Custom(Operator):
    """Run the plugin or formula operator named by `op_type`, with the other kwargs.

    The registry puts that operator in this one's place, so it has no behaviour of its own.
    """

    name = "Custom"

    def list_kwargs(self) -> Sequence[Kwarg]:
        return [Kwarg.of("op_type", str)]


registry.add_builtin(Custom())
