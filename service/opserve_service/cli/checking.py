"""`opserve check`."""

from typing import Annotated

import typer

from opserve_service.cli import options
from opserve_service.cli.loading import load_plugins
from opserve_service.cli.options import Json
from opserve_service.cli.output import print_json, print_table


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

    Calls are made up from each operator's signature, unless --shape and --kwarg give one. It also says
    whether a traced function is compiled or runs by value, and which other functions could be traced.
    """
    from opserve.base.errors import NotFound, OpserveError, unknown_name
    from opserve.operators.registry import registry
    from opserve.testing.guess import check_with_guesses

    load_plugins([plugin])
    for name in op or ():
        if name not in registry.plugins:
            raise NotFound(unknown_name("operator", name, registry.plugins))
    if not registry.plugins:
        raise NotFound(f"{plugin} defines no operator")
    shapes, kwargs = [options.dims(text) for text in shape or ()], options.pairs(kwarg, "units=4")
    results = []
    for name in op or registry.plugins:
        try:
            ok, (detail, tier) = True, check_with_guesses(registry.plugins[name], shapes, kwargs)
        except (AssertionError, OpserveError) as error:
            ok, detail, tier = False, str(error), None
        results.append({"op": name, "ok": ok, "detail": detail, **(tier._asdict() if tier else {})})
    if json:
        print_json(results)
    else:
        rows = [(result["op"], "ok" if result["ok"] else "FAILED", result["detail"]) for result in results]
        print_table(["operator", "result", "detail"], rows)
    raise typer.Exit(0 if all(result["ok"] for result in results) else 1)
