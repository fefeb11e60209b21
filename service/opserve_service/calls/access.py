"""Who may call, and who may change the store."""

import hmac
import os
from dataclasses import dataclass
from typing import Self

from opserve.base.errors import Forbidden, Unauthorized
from opserve_service.settings import KEY_VARIABLES


@dataclass(frozen=True, repr=False)  # which would put the keys in a traceback's locals
class Access:
    key: bytes = b""
    write_key: bytes = b""  # if set, only this one may change the store

    @classmethod
    def of(cls, key: str | None = None, write_key: str | None = None) -> Self:
        """A key that isn't given comes from the environment."""
        keys = (
            os.environ.get(variable, "") if given is None else given
            for given, variable in zip((key, write_key), KEY_VARIABLES, strict=True)
        )
        return cls(*(os.fsencode(text.strip()) for text in keys))

    def check(self, given: bytes | None, writes: bool = False) -> None:
        if not self.key and not (writes and self.write_key):
            return
        reads, changes = (
            bool(key) and hmac.compare_digest(given or b"", key) for key in (self.key, self.write_key)
        )
        if given is None:
            raise Unauthorized("send the API key as `Authorization: Bearer KEY`")
        if self.key and not (reads or changes):
            raise Unauthorized("the API key is wrong")
        if writes and self.write_key and not changes:
            raise Forbidden("changing the store needs the write key")
