"""Bounds on the work that one call may ask for. A server tightens `memory` in its workers."""

import sys
from dataclasses import dataclass

from opserve.base.errors import InvalidGraph, TooLarge

MAX_NESTING = 16


@dataclass
class Limits:
    memory: int = sys.maxsize
    nodes: int = 100_000
    rank: int = 32

    @property
    def is_memory_limited(self) -> bool:
        return self.memory < sys.maxsize

    def check_memory(self, needed: int, purpose: str = "") -> None:
        if needed > self.memory:
            problem = f"needs {needed:,} bytes of working memory {purpose}".rstrip()
            raise TooLarge(f"{problem}; the limit is {self.memory:,}")

    def check_rank(self, rank: int) -> None:
        if rank > self.rank:
            raise TooLarge(f"a shape has {rank:,} dimensions; the limit is {self.rank}")

    def check_nesting(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise InvalidGraph(f"graphs are nested more than {MAX_NESTING} deep, which is the limit")

    def check_count(self, count: int, what: str) -> None:
        if count > self.nodes:
            raise TooLarge(f"{count:,} {what}; the limit is {self.nodes:,}")


limits = Limits()
