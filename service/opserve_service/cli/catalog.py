"""`opserve ops`, `passes` and `check`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from opserve_service.cli import options
from opserve_service.cli.options import Json, Plugins, Url
from opserve_service.cli.output import print_json, print_table, printable

if TYPE_CHECKING:
    from opserve_service.catalog import Catalog


def load_plugins(plugins: list[str] | None) -> None:
    from opserve.errors import PluginFailed
    from opserve.operators.plugins import load_plugins

    try:
        load_plugins(plugins or ())
    except Exception as error:
        raise PluginFailed(f"a plugin can't be loaded: {type(error).__name__}: {error}") from error


def _local_catalog(plugins: list[str] | None) -> "Catalog":
    from opserve_service.catalog import Catalog

    load_plugins(plugins)
    return Catalog.of_this_process()


def _kwarg_text(kwarg: Any) -> str:
    return f"{kwarg.name}: {kwarg.type}" + ("" if kwarg.required else f" = {kwarg.default!r}")


def ops(
    name: Annotated[str | None, typer.Argument(help="Show this one's documentation and kwargs.")] = None,
    plugin: Plugins = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """List the operators, or show one."""
    from opserve.errors import NotFound, unknown_name
    from opserve.formats.messages import OpSummary
    from opserve_client import Client
    from opserve_service.catalog import summary

    found: Any
    if url:
        found = Client(url).op(name).info() if name else Client(url).list_ops()
    else:
        infos = _local_catalog(plugin).ops
        if name and name not in infos:
            raise NotFound(unknown_name("operator", name, infos))
        found = (
            infos[name]
            if name
            else [OpSummary(name=k, summary=summary(v.doc)) for k, v in sorted(infos.items())]
        )
    if json:
        print_json(found)
    elif name:
        print(printable("\n".join([found.name, "", found.doc, "", *map(_kwarg_text, found.kwargs)]).rstrip()))
    else:
        print_table(["operator", "summary"], [(entry.name, entry.summary) for entry in found])


def passes(plugin: Plugins = None, url: Url = None, json: Json = False) -> None:
    """List the graph passes."""
    from opserve_client import Client

    found = Client(url).list_passes() if url else _local_catalog(plugin).passes
    rows = [(entry.name, entry.summary, "; ".join(map(_kwarg_text, entry.options))) for entry in found]
    print_json(found) if json else print_table(["pass", "summary", "options"], rows)


def check(
    plugin: Annotated[str, typer.Argument(help="A Python file, folder or module.")],
    op: Annotated[list[str] | None, typer.Option(help="Check only this operator.")] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="2,3", help="Each input's shape, in order.")
    ] = None,
    kwarg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A kwarg to call with.")
    ] = None,
    json: Json = False,
) -> None:
    """Check a plugin's operators: shape rules, declared dependencies, and gradients by finite differences.

    Calls are made up from each operator's signature, unless --shape and --kwarg give one.
    """
    from opserve.errors import NotFound, OpserveError, unknown_name
    from opserve.operators.registry import registry
    from opserve.testing.guess import check_with_guesses

    load_plugins([plugin])
    for name in op or ([] if registry.plugins else [plugin]):
        if name not in registry.plugins:
            raise NotFound(
                unknown_name("operator", name, registry.plugins) if op else f"{plugin} defines no operator"
            )
    shapes, kwargs = [options.dims(text) for text in shape or ()], options.pairs(kwarg, "units=4")
    results = []
    for name in op or registry.plugins:
        try:
            results.append(
                {"op": name, "ok": True, "detail": check_with_guesses(registry.plugins[name], shapes, kwargs)}
            )
        except (AssertionError, OpserveError) as error:
            results.append({"op": name, "ok": False, "detail": str(error)})
    rows = [(result["op"], "ok" if result["ok"] else "FAILED", result["detail"]) for result in results]
    print_json(results) if json else print_table(["operator", "result", "detail"], rows)
    raise typer.Exit(0 if all(result["ok"] for result in results) else 1)
