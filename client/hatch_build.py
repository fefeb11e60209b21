"""Adds what the client needs from the rest of the repository. A source distribution has its own copies."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface  # type: ignore[import-not-found]

# The full opserve has these two packages too, and pip would let each distribution overwrite and uninstall the
# other's files. So ours lie in a folder of their own, which opserve_light.pth puts later on Python's path.
_FOLDER = "opserve_light"
_BORROWED = ("ops/opserve", "LICENSE")


class Hook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        repository = here if (here / "PKG-INFO").exists() else here.parent
        files = {repository / name: name for name in _BORROWED}
        if self.target_name == "wheel":
            files = {file: f"{_FOLDER}/{file.name}" for file in [*files, here / "opserve_client"]}
        build_data["force_include"].update({str(file): place for file, place in files.items()})
