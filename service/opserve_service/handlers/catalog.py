"""What the registries hold, as workers publish it, so that listings need neither a worker nor a plugin."""

from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from opserve.help.notes import documented, meaning
from opserve.operators.base import Operator
from opserve.operators.kwargs import REQUIRED, Kwarg, to_native
from opserve.operators.registry import registry
from opserve.passes.custom import passes
from opserve.wire.messages import KwargInfo, OpInfo, PassInfo


class Catalog(msgspec.Struct):
    ops: dict[str, OpInfo] = {}
    passes: list[PassInfo] = []

    @classmethod
    def of_this_process(cls) -> "Catalog":
        return cls(
            {name: op_info(operator) for name, operator in (registry.builtins | registry.plugins).items()},
            [
                PassInfo(
                    name=name,
                    summary=summary(found.doc),
                    options=_kwarg_infos(found.options, documented(found.doc).get),
                )
                for name, found in sorted(passes.items())
            ],
        )


def op_info(operator: Operator) -> OpInfo:
    is_builtin, is_plugin = (x.get(operator.name) is operator for x in (registry.builtins, registry.plugins))
    return OpInfo(
        name=operator.name,
        doc=operator.doc,
        version=str(operator.version),
        approximate_gradient=operator.finite_differences or None,
        kwargs=_kwarg_infos(operator.list_kwargs() or (), partial(meaning, operator)),
        origin=None if is_builtin else "plugin" if is_plugin else "formula",
    )


def _kwarg_infos(kwargs: Sequence[Kwarg], explain: Callable[[str], str | None]) -> list[KwargInfo]:
    return [
        KwargInfo(
            name=kwarg.name,
            type=kwarg.type,
            required=kwarg.default is REQUIRED,
            default=None if kwarg.default is REQUIRED else to_native(kwarg.default),
            doc=explain(kwarg.name),
        )
        for kwarg in kwargs
    ]


def summary(doc: str) -> str:
    """The first paragraph, on one line."""
    return " ".join(doc.split("\n\n")[0].split())
