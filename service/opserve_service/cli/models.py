"""`opserve inspect`, `run`, `optimize` and `push`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opserve_service.cli import options
from opserve_service.cli.catalog import load_plugins
from opserve_service.cli.options import Json, Model, Plugins, Shapes, Url
from opserve_service.cli.output import print_json, print_table, printable

if TYPE_CHECKING:
    from opserve.graph.graph import Graph


def _graph(model: str, url: str | None, plugins: list[str] | None) -> "Graph":
    from opserve.formats.model import load_checkpoint
    from opserve_client import Client

    load_plugins(plugins)
    return Client(url).graph(model).download() if url else load_checkpoint(model)


def inspect(
    model: Model, shape: Shapes = None, plugin: Plugins = None, url: Url = None, json: Json = False
) -> None:
    """Show a model's nodes with their shapes, parameters and floating-point operations."""
    from opserve.graph.summary import summarize
    from opserve.operators.shapes import show

    found = summarize(_graph(model, url, plugin), options.shapes(shape))
    if json:
        return print_json(found)
    rows = [
        (
            row.name,
            row.op,
            " ".join("?" if s is None else show(s) for s in row.shapes),
            row.parameters or None,
            row.flops or None,
        )
        for row in found.nodes
    ]
    print_table(
        ["node", "operator", "shape", "parameters", "FLOPs"],
        [*rows, ("total", "", "", found.parameters, found.flops)],
    )
    notes = {
        "inputs": found.inputs,
        "outputs": found.outputs,
        "constraints": found.constraints,
        "missing operators": found.missing_ops,
    }
    print(
        printable(
            "\n".join(["", *(f"{title}: {', '.join(items)}" for title, items in notes.items() if items)])
        )
    )
    return None


def run(
    model: Model,
    inputs: Annotated[
        list[str], typer.Argument(help="FILE.npy for the one input, NAME=FILE.npy, or FILE.npz.")
    ],
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Save to FILE.npy or FILE.npz.")] = None,
    output: Annotated[
        list[str] | None, typer.Option(help="An output to give in place of the model's own.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Show the time of each node.")] = False,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    plugin: Plugins = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Run a model on arrays from files."""
    import opserve
    from opserve.formats.tensors import to_numbers
    from opserve.graph.interface import required_inputs
    from opserve_client import Client
    from opserve_service.cli.arrays import read_inputs, write_outputs

    runner: Any
    if url:
        runner = Client(url).graph(model)
        names = [entry.name for entry in runner.info().inputs]
    else:
        graph = _graph(model, None, plugin)
        runner, names = opserve.compile(graph, device), list(required_inputs(graph))
    arrays = read_inputs(inputs, names)
    for _ in range(1 + profile):  # the first run plans, and warms the caches
        results = runner.run(arrays, outputs=output or None, profile=profile)
    if out:
        write_outputs(out, results)
    if json:
        data = {name: {} if out else {"data": to_numbers(x)} for name, x in results.items()}
        tensors = {
            name: {"dtype": x.dtype.name, "shape": x.shape, **data[name]} for name, x in results.items()
        }
        return print_json({"outputs": tensors} | ({"profile": results.profile} if profile else {}))
    if profile:
        rows = [(row["node"], row["op"], row["kind"], 1e3 * row["seconds"]) for row in results.profile]
        print_table(
            ["node", "operator", "ran as", "ms"], [*rows, ("total", "", "", sum(row[3] for row in rows))]
        )
        print()
    first = {name: " ".join(map(str, x.ravel()[:5])) + " ..." * (x.size > 5) for name, x in results.items()}
    return print_table(
        ["output", "dtype", "shape", "values"], [(n, x.dtype, x.shape, first[n]) for n, x in results.items()]
    )


def optimize(
    model: Model,
    out: Annotated[
        str, typer.Option("--out", "-o", help="The new checkpoint's prefix or, with --url, its name.")
    ],
    passes: Annotated[
        list[str] | None, typer.Option("--pass", help="A pass to apply in place of `optimize`.")
    ] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="PASS.NAME=VALUE", help="An option of a pass.")
    ] = None,
    shape: Shapes = None,
    verify: Annotated[bool, typer.Option("--verify", help="Compare the results on sample inputs.")] = False,
    plugin: Plugins = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Apply passes to a model, and save the result."""
    from opserve.formats.model import save
    from opserve.passes.driver import run_passes
    from opserve_client import Client

    chosen: dict[str, dict[str, str]] = {name: {} for name in passes or ["optimize"]}
    for key, value in options.pairs(option, "PASS.NAME=VALUE").items():
        owner, _, name = key.rpartition(".")
        if owner not in chosen:
            raise typer.BadParameter(f"{key!r} must start with one of the passes: {', '.join(chosen)}")
        chosen[owner][name] = value
    steps, shapes = [(name, chosen[name]) for name in passes or chosen], options.shapes(shape)
    if url:
        reports = (
            Client(url).graph(model).apply_passes(*steps, save_as=out, shapes=shapes, verify=verify).reports
        )
    else:
        graph, reports = run_passes(_graph(model, None, plugin), steps, shapes, verify)
        save(graph, f"{out}-symbol.json", f"{out}-0000.params")
    if json:
        return print_json(reports)
    for report in reports:
        before, after = report["before"], report["after"]
        line = f"{report['pass']}: " + ", ".join(
            f"{before[k]:,} -> {after[k]:,} {k}" for k in ("nodes", "parameters")
        )
        print(line + (f", largest difference {report['verify']['max_difference']:.3g}" if verify else ""))
        for skip in report["skipped"]:
            print(printable(f"  left {skip['node']}: {skip['reason']}"))
    return None


def push(
    name: Annotated[str, typer.Argument(help="The name to store it under.")],
    model: Annotated[str, typer.Argument(help="A checkpoint's prefix, or either of its files.")],
    url: Url = "http://127.0.0.1:8000",
    if_match: Annotated[
        str | None, typer.Option(metavar="DIGEST", help="Only in place of this version.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(help="Join up to this many calls into one run.")] = None,
    batch_wait: Annotated[float | None, typer.Option(help="Seconds to wait for them.")] = None,
    json: Json = False,
) -> None:
    """Store a model on a server."""
    from opserve_client import Client

    client, graph = Client(url or ""), _graph(model, None, None)
    stored = client.put_graph(name, graph, if_match=if_match, batch_size=batch_size, batch_wait=batch_wait)
    missing = stored.info().missing_ops
    if json:
        return print_json({"name": name, "digest": stored.digest, "missing_ops": missing})
    return print(
        printable(
            f"{name} {stored.digest}" + (f"\nmissing operators: {', '.join(missing)}" if missing else "")
        )
    )
