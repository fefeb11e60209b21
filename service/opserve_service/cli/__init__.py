"""The `opserve` command. Commands import what they need when they run, so that help appears at once."""

import sys

import typer

from opserve_service.cli import catalog, checking, models, projects, serving

app = typer.Typer(
    help="Serve tensor operators, their gradients and ONNX and MXNet models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    projects.new,
    serving.serve,
    catalog.ops,
    catalog.passes,
    models.inspect,
    models.run,
    models.optimize,
    models.convert,
    models.push,
    checking.check,
):
    app.command()(_command)


def main() -> None:
    try:
        app(prog_name="opserve")
    except Exception as error:
        from opserve.base.errors import OpserveError

        if not isinstance(error, OpserveError | OSError):
            raise
        sys.exit(f"opserve: {' '.join(str(error).splitlines())}")
