"""The manual's code runs, and the public surface stays."""

import ast
import contextlib
import doctest
import importlib.util
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opserve
import opserve.mxnet
import opserve.testing
import opserve_client
from opserve.api.authoring import OpOptions
from opserve.api.compiled import CompiledGraph
from opserve.operators.function import FunctionOperator
from opserve_client.graphs import RemoteGraph
from opserve_client.operators import RemoteOp
from opserve_client.sessions import RemoteSession
from opserve_service import create_app
from scripts.operator_page import page
from scripts.support_tables import pages
from tests.graphs import scaled
from tests.servers import OPSERVE, ROOT, Server

MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(?:# Save as (\S+)\n)?(.*?)^```", re.S | re.M)
SHOWN_OUTPUT = re.compile(r"^(?:.*\bprint\b.*  )?#(.*)", re.M)
PRELUDE = f"""
opserve() {{ {shlex.join(OPSERVE)} "$@"; }}
pytest() {{ {shlex.quote(sys.executable)} -m pytest "$@"; }}
curl() {{ command curl -sS --fail-with-body "$@"; echo; }}
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """What `make serve` starts, in a folder that has the example model."""
    folder = tmp_path_factory.mktemp("docs")
    subprocess.run([sys.executable, ROOT / "examples/make_model.py", folder / "build/example"], check=True)
    with Server(
        folder, "--plugin", ROOT / "examples/plugins", "--model", f"stripes={folder}/build/example/stripes"
    ) as server:
        yield folder, server


def steps(page):
    """Its files, its shell blocks and, in the place of the first, all its other Python blocks as one."""
    blocks = BLOCK.findall(page.read_text())
    program = [block for block in blocks if block[:2] == ("python", "")]
    for block in blocks:
        if block not in program:
            yield block
        elif block is program[0]:
            yield "python", "", "\n".join(code for *_, code in program)


def assert_prints_what_it_shows(code, printed):
    shown, checker = "\n".join(SHOWN_OUTPUT.findall(code)), doctest.OutputChecker()
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    matches = checker.check_output(shown, printed, flags)
    assert matches, f"the page shows\n{shown}\nbut it prints\n{printed}"


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem in ("tutorial", "frameworks")))
        for page in MANUAL
        if BLOCK.search(page.read_text())
    ],
)
def test_a_pages_code_prints_what_the_page_shows(served, page, tmp_path):
    """CONTRIBUTING.md has the conventions."""
    for module in re.findall(r"^import (tritonclient|torch|jax)", page.read_text(), re.M):
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    folder, server = served
    shutil.copytree(folder / "build", tmp_path / "build")
    with contextlib.ExitStack() as servers:
        for language, file, code in steps(page):
            code = code.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
            if file:
                (tmp_path / file).write_text(code)
            elif code.startswith("opserve serve"):
                server = servers.enter_context(Server(tmp_path, *shlex.split(code)[2:], cwd=tmp_path))
            elif language == "python" or shutil.which("curl"):
                (script := tmp_path / "page").write_text(code if language == "python" else PRELUDE + code)
                command = [sys.executable, script] if language == "python" else ["bash", "-e", script]
                assert_prints_what_it_shows(code, subprocess.check_output(command, cwd=tmp_path, text=True))


def links(page):
    """The file and the anchor of each link within the repository."""
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.S | re.M)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / (target or page.name)).resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_lead_somewhere_and_the_readme_has_every_page():
    dead = [
        f"{page.name}: {target.name}#{anchor}"
        for page in MANUAL
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert dead == []
    assert {page.resolve() for page in MANUAL[1:]} <= {target for target, _ in links(MANUAL[0])}


def test_the_generated_pages_are_current():
    for path, text in (ROOT / "docs" / "operators.md", page()), *pages():
        assert path.read_text() == text, "run `make docs`"


def things_with_fields(server):
    graph = scaled(2)
    model, value = opserve.compile(graph), graph.outputs[0]
    yield from (graph, value, value.node, next(opserve.Pattern("broadcast_mul").find(graph)))
    yield from (model.run({"data": [1]}), model.infer_shape({"data": (1,)}))
    yield from (opserve.expr.Var("N"), opserve.expr.IntImm(1), opserve.expr.FloatImm(1))
    with server.client() as client:
        yield from (client.op("relu").run([1]), client.op("relu").infer_shape((1,)))


def public_members(thing):
    inherited = dir(dict) if isinstance(thing, dict) else ()
    return [name for name in dir(thing) if not name.startswith("_") and name not in inherited]


def framework_function(framework):
    """Read from its source, so that the surface is the same whether or not the framework is installed."""
    module = ast.parse((ROOT / "client" / "opserve_client" / f"{framework}.py").read_text())
    (function,) = (node for node in module.body if getattr(node, "name", None) == "as_function")
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"opserve_client.{framework}.as_function({ast.unparse(function.args)})"


def surface(server):
    def described(name, thing):
        if inspect.isfunction(thing):
            signature = inspect.signature(thing)
            bare = [
                parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()
            ]
            name += re.sub(
                r"<[^>]*>|, _\w+=\(\)",
                "",
                str(signature.replace(parameters=bare, return_annotation=signature.empty)),
            )
        yield name
        if (
            inspect.isclass(thing)
            and thing.__module__.startswith("opserve")
            and not issubclass(thing, Exception)
        ):
            for member in {*dir(thing)} & {*getattr(thing, "__all__", dir(thing)), "__init__", "__call__"}:
                if not member.startswith("_") or (
                    member in ("__init__", "__call__") and inspect.isfunction(getattr(thing, member))
                ):
                    yield from described(f"{name}.{member}", getattr(thing, member))

    for module in (
        opserve,
        opserve.expr,
        opserve.testing,
        opserve.mxnet,
        opserve.mxnet.nd,
        opserve.mxnet.operator,
        opserve_client,
    ):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    yield from described("opserve_service.create_app", create_app)
    yield from map(framework_function, ("torch", "jax"))
    for handed_out in CompiledGraph, RemoteOp, RemoteGraph, RemoteSession:
        yield from (line for line in described(handed_out.__name__, handed_out) if "__init__" not in line)
    for thing in things_with_fields(server):
        yield f"{type(thing).__name__} has {' '.join(sorted(public_members(thing)))}"
    yield from (
        f"@op {name}"
        for name in [
            *OpOptions.__annotations__,
            *(n for n in vars(FunctionOperator) if n.startswith("register")),
        ]
    )
    document = server.http.get("/openapi.json").json()
    yield from (
        f"{method.upper()} {path}" for path, methods in document["paths"].items() for method in methods
    )
    yield from (
        f"{name}: {' '.join(schema['properties'])}"
        for name, schema in sorted(document["components"]["schemas"].items())
    )
    for command in "serve", "ops", "passes", "inspect", "run", "optimize", "convert", "push", "check", "new":
        flags = re.findall(
            r"^  (?:-\w, )?(--[\w-]+)",
            subprocess.check_output([*OPSERVE, command, "--help"], text=True),
            re.M,
        )
        yield f"opserve {command} {' '.join(flags)}"


def test_the_public_surface_is_the_pinned_one(server):
    """A line of surface.txt may gain optional parts, and new lines may come. Nothing in it may go."""
    pinned, found = Path(__file__).with_name("surface.txt"), sorted(surface(server))
    if os.environ.get("OPSERVE_PIN_SURFACE"):
        pinned.write_text("".join(f"{line}\n" for line in found))
    assert found == pinned.read_text().splitlines()
