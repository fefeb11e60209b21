"""`opserve inspect`, `run`, `optimize`, `convert` and `push`."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

from opserve_service.cli import options
from opserve_service.cli.loading import load_graph, require_prefix_free
from opserve_service.cli.options import Json, Model, Plugins, Shapes, Url
from opserve_service.cli.output import print_json, printable

Samples = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE", help="The inputs of one call, as .npz, or .npy for the one input. Repeat it."
    ),
]
BatchSize = Annotated[int | None, typer.Option(help="Join up to this many calls into one run; 1 for none.")]
BatchWait = Annotated[float | None, typer.Option(help="Seconds to wait for them.")]
Precision = Annotated[str | None, typer.Option(help="float32; or bfloat16, to which products may round.")]
_LACKS = "the processor lacks {}, so the model runs in float32"


def inspect(
    model: Model, shape: Shapes = None, plugin: Plugins = None, url: Url = None, json: Json = False
) -> None:
    """Show a model's nodes with their shapes, parameters and floating-point operations."""
    from opserve.graph.summary import summarize
    from opserve_client import Client
    from opserve_service.cli.reports import print_summary

    summary = summarize(load_graph(model, plugin, url), options.shapes(shape))
    if url:  # the server may have plugins that this process lacks
        summary.missing_ops = Client(url).graph(model).info().missing_ops
    if json:
        print_json(summary)
    else:
        print_summary(summary)


def run(
    model: Model,
    inputs: Annotated[
        list[str], typer.Argument(help="A .npy, .jpg or .png for the one input; NAME=FILE; or a .npz.")
    ],
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Save to FILE.npy or FILE.npz.")] = None,
    output: Annotated[
        list[str] | None, typer.Option(help="An output to give in place of the model's own.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Show the time of each node.")] = False,
    size: Annotated[
        str | None, typer.Option(metavar="H,W", help="Resize an image; by default, to fit.")
    ] = None,
    mean: Annotated[
        str | None,
        typer.Option(
            metavar="X,Y,Z", help="Subtract from pixels of 0 to 255, in the model's order of channels."
        ),
    ] = None,
    scale: Annotated[str | None, typer.Option(metavar="X,Y,Z", help="Then multiply, as by 1/255.")] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="Put an image's blue channel first.")] = False,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    precision: Precision = None,
    plugin: Plugins = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Run a model on arrays or images from files."""
    import opserve
    from opserve.base.progress import reporting
    from opserve.wire.tensors import dtype_name, to_numbers
    from opserve_client import Client
    from opserve_client.progress import Bar, is_terminal
    from opserve_service.cli.arrays import read_inputs, write_outputs
    from opserve_service.cli.images import Preparation
    from opserve_service.cli.reports import print_results

    if url and precision:
        raise typer.BadParameter("a stored graph runs in the precision that it was pushed with")
    graph: Any = Client(url).graph(model) if url else load_graph(model, plugin)
    runner = graph if url else opserve.compile(graph, device, precision=cast(Any, precision or "float32"))
    if precision and runner.precision != precision:
        typer.echo(_LACKS.format(precision), err=True)
    images = Preparation(
        [*map(int, options.numbers(size))], options.numbers(mean), options.numbers(scale), bgr
    )
    arrays = read_inputs(inputs, _wanted(graph), images)
    for _ in range(1 + profile):  # the first run plans, and warms the caches
        with Bar(model) as bar, reporting(bar if is_terminal() else None):  # a client shows its own
            results = runner.run(arrays, outputs=output or None, profile=profile)
    if out:
        write_outputs(out, results)
    if json:
        tensors = {
            name: {"dtype": dtype_name(x.dtype), "shape": x.shape} | ({} if out else {"data": to_numbers(x)})
            for name, x in results.items()
        }
        print_json({"outputs": tensors} | ({"profile": results.profile} if profile else {}))
    else:
        print_results(results)


def _wanted(graph: Any) -> dict[str, Any]:
    """The shape and dtype of each input of a local or a stored graph, where it tells them."""
    from opserve.base.specs import Spec
    from opserve.graph.graph import Graph
    from opserve.graph.interface import input_dtypes, required_inputs

    if not isinstance(graph, Graph):
        return {x.name: Spec(x.shape, None if x.dtype_assumed else x.dtype) for x in graph.info().inputs}
    dtypes = input_dtypes(graph)
    return {name: Spec(x.shape, dtypes[name]) for name, x in required_inputs(graph).items()}


def _samples(files: list[str] | None, graph: Any) -> list[dict[str, Any]] | None:
    from opserve_service.cli.arrays import read_inputs
    from opserve_service.cli.images import Preparation

    if not files:
        return None
    specs = _wanted(graph)
    return [read_inputs([file], specs, Preparation()) for file in files]


def _steps(passes: list[str], settings: list[str] | None) -> list[tuple[str, dict[str, str]]]:
    """Each pass with its options, from texts such as PASS.NAME=VALUE."""
    chosen: dict[str, dict[str, str]] = {name: {} for name in passes}
    for key, value in options.pairs(settings, "PASS.NAME=VALUE").items():
        owner, _, name = key.rpartition(".")
        if owner not in chosen:
            raise typer.BadParameter(f"{key!r} must start with one of the passes: {', '.join(chosen)}")
        chosen[owner][name] = value
    return [(name, chosen[name]) for name in passes]


def optimize(
    model: Model,
    out: Annotated[
        str, typer.Option("--out", "-o", help="FILE.onnx, a checkpoint's prefix or, with --url, a name.")
    ],
    passes: Annotated[
        list[str] | None, typer.Option("--pass", help="A pass to apply in place of `optimize`.")
    ] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="PASS.NAME=VALUE", help="An option of a pass.")
    ] = None,
    shape: Shapes = None,
    verify: Annotated[bool, typer.Option("--verify", help="Compare the results on sample inputs.")] = False,
    tolerance: Annotated[
        float | None, typer.Option(help="Verify, and fail past this share of the largest output.", min=0)
    ] = None,
    samples: Samples = None,
    batch_size: BatchSize = None,
    batch_wait: BatchWait = None,
    precision: Precision = None,
    plugin: Plugins = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Apply passes to a model, and save the result."""
    from opserve.api.models import save
    from opserve.passes.driver import run_passes
    from opserve_client import Client
    from opserve_service.cli.reports import print_pass_report

    steps, shapes = _steps(passes or ["optimize"], option), options.shapes(shape)
    check = verify if tolerance is None else tolerance
    if url:
        source = Client(url).graph(model)
        calls = _samples(samples, source)
        stored = source.apply_passes(
            *steps,
            save_as=out,
            shapes=shapes,
            verify=check,
            samples=calls,
            batch_size=batch_size,
            batch_wait=batch_wait,
            precision=cast(Any, precision),
        )
        reports = stored.reports
    elif batch_size is not None or batch_wait is not None:
        raise typer.BadParameter("batching belongs to a stored graph, so it needs --url")
    elif precision:
        raise typer.BadParameter("a precision belongs to a stored graph, so it needs --url")
    else:
        require_prefix_free(out)
        original = load_graph(model, plugin)
        calls = _samples(samples, original)
        graph, reports = run_passes(original, steps, shapes, check, calls)
        if out.lower().endswith(".onnx"):
            save(graph, out, shapes=shapes if "model" not in graph.metadata else None)
        else:
            save(graph, f"{out}-symbol.json", f"{out}-0000.params")
    if json:
        print_json(reports)
    else:
        for report in reports:
            print_pass_report(report)


def convert(
    model: Model,
    out: Annotated[Path, typer.Argument(help="The ONNX file to write.")],
    shape: Shapes = None,
    dtype: Annotated[list[str] | None, typer.Option(metavar="NAME=int32", help="An input's dtype.")] = None,
    plugin: Plugins = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Write a model as ONNX, and compare the two on sample inputs."""
    from opserve.api.models import load, save
    from opserve.base.arrays import DTYPES
    from opserve.base.errors import OpserveError
    from opserve.passes.verify import compare_with_file
    from opserve_service.cli.reports import print_comparison

    shapes, dtypes = options.shapes(shape), options.pairs(dtype, "data=int32")
    if out.suffix.lower() != ".onnx" or not set(dtypes.values()) <= set(DTYPES):
        raise typer.BadParameter(f"the file must end in .onnx, and a dtype be one of {', '.join(DTYPES)}")
    graph = load_graph(model, plugin, url)
    save(graph, out, shapes=shapes, dtypes=dtypes)
    try:
        comparison = compare_with_file(graph, load(out), shapes)
    except OpserveError as error:
        comparison = {"not_compared": str(error)}
    if json:
        print_json({"file": out, **comparison})
    else:
        print_comparison(out, comparison)


def push(
    name: Annotated[str, typer.Argument(help="The name to store it under.")],
    model: Annotated[str, typer.Argument(help="An ONNX file, an MXNet checkpoint, or an archive.")],
    url: Url = "http://127.0.0.1:8000",
    if_match: Annotated[
        str | None, typer.Option(metavar="DIGEST", help="Only in place of this version.")
    ] = None,
    batch_size: BatchSize = None,
    batch_wait: BatchWait = None,
    pad: Annotated[
        list[str] | None,
        typer.Option(metavar="INPUT=VALUE", help="Lets calls of unequal lengths share a batch."),
    ] = None,
    precision: Precision = None,
    samples: Samples = None,
    json: Json = False,
) -> None:
    """Store a model on a server. Settings that aren't given stay as the name has them."""
    from opserve_client import Client
    from opserve_service.store.models import require_weights_kept

    client, graph = Client(url or ""), load_graph(model)
    require_weights_kept(name, graph, client.graph(name).download)
    calls = _samples(samples, graph)
    stored = client.put_graph(
        name,
        graph,
        if_match=if_match,
        batch_size=batch_size,
        batch_wait=batch_wait,
        pad=_padding(pad) if pad else None,
        samples=calls,
        precision=cast(Any, precision),
    )
    info = stored.info()
    missing = info.missing_ops
    if json:
        settings = {
            key: getattr(info, key) for key in ("batch_size", "batch_wait", "batch_checked", "precision")
        }
        print_json({"name": name, "digest": stored.digest, "missing_ops": missing, **settings})
    else:
        print(f"{name} {stored.digest}")
        if missing:
            print(printable(f"missing operators: {', '.join(missing)}"))
        if info.precision_asked:
            print(_LACKS.format(info.precision_asked))
        if info.batch_size > 1:
            state = "checked" if info.batch_checked else "not checked; --samples may help"
            print(f"batches of up to {info.batch_size}, {state}")


def _padding(flags: list[str]) -> dict[str, int | float]:
    texts = options.pairs([*filter(None, flags)], "INPUT=VALUE")
    try:
        return {name: int(x) if x.lstrip("-").isdecimal() else float(x) for name, x in texts.items()}
    except ValueError as error:
        raise typer.BadParameter(f"--pad takes numbers: {error}") from None
