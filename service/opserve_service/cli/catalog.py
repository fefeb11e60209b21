"""`opserve ops` and `passes`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from opserve_service.cli.loading import load_plugins
from opserve_service.cli.options import Json, Plugins, Url
from opserve_service.cli.output import print_json, print_table, printable

if TYPE_CHECKING:
    from opserve_service.handlers.catalog import Catalog


def _local_catalog(plugins: list[str] | None) -> "Catalog":
    from opserve_service.handlers.catalog import Catalog

    load_plugins(plugins)
    return Catalog.of_this_process()


def _kwarg_text(kwarg: Any) -> str:
    return f"{kwarg.name}: {kwarg.type}" + ("" if kwarg.required else f" = {kwarg.default!r}")


def _tier_text(info: Any, url: str | None) -> str:
    from opserve.operators.call import Call
    from opserve.operators.registry import registry
    from opserve.testing.tiers import Tier, tier_at
    from opserve_client import Client

    if any(kwarg.required for kwarg in info.kwargs):
        return ""  # `opserve check` takes them
    told = Client(url).op(info.name).describe() if url else tier_at(Call(registry.find(info.name), {}))
    return "" if told is None or told.compiled is None else f" ({Tier(told.compiled, told.reason)})"


def ops(
    name: Annotated[str | None, typer.Argument(help="Show this one's documentation and kwargs.")] = None,
    plugin: Plugins = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """List the operators, or show one, and for a traced one whether it is compiled."""
    from opserve.base.errors import NotFound, unknown_name
    from opserve.wire.messages import OpSummary
    from opserve_client import Client
    from opserve_service.handlers.catalog import summary

    found: Any
    if url:
        found = Client(url).op(name).info() if name else Client(url).list_ops()
    else:
        infos = _local_catalog(plugin).ops
        if name and name not in infos:
            raise NotFound(unknown_name("operator", name, infos))
        summaries = [
            OpSummary(name=key, summary=summary(info.doc))
            for key, info in sorted(infos.items())
            if "::" not in key or info.origin
        ]
        found = infos[name] if name else summaries
    if json:
        print_json(found)
    elif name:
        kwargs = [_kwarg_text(kwarg) + (f"\n    {kwarg.doc}" if kwarg.doc else "") for kwarg in found.kwargs]
        tier = _tier_text(found, url) if found.origin == "plugin" else ""
        print(printable("\n".join([found.name + tier, "", found.doc, "", *kwargs]).rstrip()))
    else:
        print_table(["operator", "summary"], [(entry.name, entry.summary) for entry in found])


def passes(plugin: Plugins = None, url: Url = None, json: Json = False) -> None:
    """List the graph passes."""
    from opserve_client import Client

    found = Client(url).list_passes() if url else _local_catalog(plugin).passes
    if json:
        print_json(found)
    else:
        rows = [(entry.name, entry.summary, "; ".join(map(_kwarg_text, entry.options))) for entry in found]
        print_table(["pass", "summary", "options"], rows)
