"""`opserve new`."""

import keyword
import re
import shlex
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from opserve_service.cli.output import printable

# What suits a function, once its hyphens are underscores, and in lower case an image.
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)*")
_LONGEST_NAME = 64
_IMPORTED = ("np", "opserve")  # by the operator's file


def new(
    folder: Annotated[
        Path, typer.Argument(metavar="NAME", help="The folder to make, which also names the operator.")
    ],
) -> None:
    """Write a project to start from: a traced operator, its test, its requirements and its Dockerfile."""
    from opserve.base.errors import Conflict, InvalidInput, excerpt
    from opserve.base.files import replacing

    name, operator = folder.name, folder.name.replace("-", "_")
    if folder.exists():
        raise Conflict(f"{printable(folder)} already exists; choose another name")
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise InvalidInput(
            f"{excerpt(name)} can't name a project: use up to {_LONGEST_NAME} letters and digits, "
            "starting with a letter, and - or _ between words"
        )
    if keyword.iskeyword(operator) or operator in _IMPORTED:
        raise InvalidInput(f"{name!r} can't name a project, since Python code already uses that word")

    folder.parent.mkdir(parents=True, exist_ok=True)
    with replacing(folder) as (draft,):
        draft.mkdir()
        for source in Path(__file__).with_name("template").glob("*.in"):
            template = Template(source.read_text(encoding="utf-8"))
            text = template.safe_substitute(name=name, operator=operator, image=name.lower())
            (draft / source.stem).write_text(text, encoding="utf-8")
    place = printable(shlex.quote(str(folder)))
    print(f"Wrote the operator {operator} in {place}. Its README.md has the next steps, starting with:")
    print(f"  cd {place}\n  opserve serve --plugin ops.py --reload")
