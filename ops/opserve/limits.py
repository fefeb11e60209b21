"""Bounds on the work that one call may ask for. A server tightens `memory` in its workers."""

import sys
from dataclasses import dataclass

from opserve.errors import TooLarge

MAX_RANK = 32


@dataclass
class Limits:
    memory: int = sys.maxsize
    nodes: int = 100_000

    def check_memory(self, needed: int) -> None:
        if needed > self.memory:
            raise TooLarge(f"needs {needed:,} bytes of working memory; the limit is {self.memory:,}")

    def check_count(self, count: int, what: str) -> None:
        if count > self.nodes:
            raise TooLarge(f"{count:,} {what}; the limit is {self.nodes:,}")


limits = Limits()
