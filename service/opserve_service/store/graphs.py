"""Stored graphs: a record per name, which points to a manifest and to the weights."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np

from opserve.api.models import read_model
from opserve.base.arrays import TENSOR_DTYPES, Array, Precision, is_text
from opserve.base.errors import Conflict, DigestMismatch, NotFound, StoreFailed, excerpt, unknown_name
from opserve.base.text import from_items
from opserve.dialects.mxnet.files.symbol import write_symbol
from opserve.graph.graph import Graph
from opserve.graph.interface import listed
from opserve.graph.nodes import with_inner
from opserve.operators.registry import registry
from opserve.wire.messages import GraphEntry
from opserve.wire.tensors import dtype_name, to_bytes
from opserve_service.store.folder import Folder, check_name, checksum_of

_KIND = "graphs"
_ALIGNMENT = 64
SETTINGS = ("batch_size", "batch_wait", "pad", "precision")
_KEPT = (*SETTINGS, "model_files")  # from one version under a name to the next


class Record(msgspec.Struct, frozen=True):
    digest: str  # of the manifest, which names the weights in turn
    weights: str
    custom_ops: tuple[str, ...]  # what its nodes need besides built-ins
    batch_size: int = 1
    batch_wait: float = 0.002
    pad: tuple[tuple[str, Any], ...] = ()  # inputs, each with its value
    batch_checked: bool = False  # whether this version's rows were found to be independent
    precision: Precision = "float32"
    model_files: str | None = None  # the checksum of the files that --model last had for this name

    @property
    def missing_ops(self) -> list[str]:
        return [name for name in self.custom_ops if registry.custom(name) is None]

    def require_digest(self, name: str, wanted: str | None) -> None:
        if wanted not in (None, self.digest):
            raise DigestMismatch(f"graph {name!r} has the digest {self.digest}, not {excerpt(wanted)}")


class Conditions(NamedTuple):
    """The digests of If-Match and If-None-Match, where * stands for any."""

    match: list[str] | None = None
    none_match: list[str] | None = None


UNCONDITIONAL = Conditions()


class _Placed(msgspec.Struct, omit_defaults=True):
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    length: int = 0  # of text, which is stored as a msgpack list

    def array_in(self, weights: Any) -> Array:
        dtype = TENSOR_DTYPES[self.dtype]
        if not is_text(dtype):
            return np.ndarray(self.shape, dtype, weights, self.offset)
        items = msgspec.msgpack.decode(weights[self.offset : self.offset + self.length])
        return from_items(items, dtype, self.shape)


class _Manifest(msgspec.Struct):
    symbol: dict[str, Any]
    weights: str
    args: list[_Placed]
    aux: list[_Placed]


class Graphs:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def __contains__(self, name: str) -> bool:
        return self._folder.read(_KIND, name, Record) is not None

    def entries(self) -> list[GraphEntry]:
        found = []
        for name in self._folder.names(_KIND):
            try:
                found.append(GraphEntry(name=name, digest=self.record(name).digest))
            except StoreFailed as error:
                found.append(GraphEntry(name=name, digest=None, error=str(error)))
            except NotFound:
                continue  # deleted meanwhile
        return found

    def record(self, name: str) -> Record:
        record = self._folder.read(_KIND, name, Record)
        if record is None:
            raise NotFound(unknown_name("graph", name, self._folder.names(_KIND)))
        return record

    def intact(self, name: str) -> Record | None:
        with suppress(StoreFailed):
            return self._folder.read(_KIND, name, Record)
        return None

    def users(self, op: str) -> list[str]:
        records = {name: self.intact(name) for name in self._folder.names(_KIND)}
        return [name for name, record in records.items() if record and op in record.custom_ops]

    def load(self, name: str) -> tuple[Record, Graph]:
        record = self.record(name)
        while True:
            try:
                manifest = msgspec.json.decode(self._folder.read_blob(record.digest), type=_Manifest)
                weights = self._folder.read_blob(manifest.weights)
                break
            except OSError as error:
                earlier, record = record, self.record(name)
                if record == earlier:  # else it was replaced, and its blobs reclaimed, as we read
                    raise StoreFailed(f"the stored graph {name!r} is damaged: {error.strerror}") from None

        def mapped(entries: list[_Placed]) -> dict[str, Array]:
            return {x.name: x.array_in(weights) for x in entries}

        return record, read_model(manifest.symbol, args=mapped(manifest.args), aux=mapped(manifest.aux))

    def put(
        self,
        name: str,
        graph: Graph,
        conditions: Conditions = UNCONDITIONAL,
        **settings: Any,
    ) -> Record:
        """Other settings stay as the name has them. A graph that can't run can't replace one that can."""
        check_name(name)
        symbol = write_symbol(graph)
        with self._folder.writing():
            current = self.matching(name, conditions)
            lacking = graph.missing_ops
            if current and lacking and not current.missing_ops:
                raise Conflict(
                    f"graph {name!r} runs, and its replacement lacks the operators {listed(lacking)}"
                )
            return self._replace(name, current, graph, symbol, settings)

    def put_from_files(self, name: str, graph: Graph, checksum: str) -> bool:
        """Store it if the name is free or last had other files, and say whether it was stored.

        A graph under a name that has had no files may have been rolled out over these very ones. So it
        stays, and the files are only noted.
        """
        check_name(name)
        symbol = write_symbol(graph)
        with self._folder.writing():
            current = self.intact(name)
            if current is None or current.model_files not in (None, checksum):
                self._replace(name, current, graph, symbol, {"model_files": checksum})
                return True
            if current.model_files is None:
                self._folder.write(_KIND, name, msgspec.structs.replace(current, model_files=checksum))
            return False

    def _replace(
        self, name: str, old: Record | None, graph: Graph, symbol: dict[str, Any], settings: dict[str, Any]
    ) -> Record:
        kept = {key: getattr(old, key) for key in _KEPT} if old else {}
        try:
            record = msgspec.structs.replace(
                self._write(graph, symbol, self._folder.write_blob), **(kept | settings)
            )
            self._folder.write(_KIND, name, record)
        finally:
            self._reclaim()
        return record

    def matching(self, name: str, conditions: Conditions) -> Record | None:
        """The name's record, if it has a whole one. Raises DigestMismatch if the conditions fail."""
        current, (match, none_match) = self.intact(name), conditions
        tags = {"*", current.digest} if current else set()
        has = f"has the digest {current.digest}" if current else "isn't stored"
        if match is not None and tags.isdisjoint(match):
            raise DigestMismatch(f"graph {name!r} {has}, so If-Match {excerpt(match[0])} fails")
        if none_match and name in self._folder.names(_KIND) and not {"*", *tags}.isdisjoint(none_match):
            raise DigestMismatch(
                f"the name {name!r} is taken, so If-None-Match {excerpt(none_match[0])} fails"
            )
        return current

    def delete(self, name: str, conditions: Conditions = UNCONDITIONAL) -> None:
        with self._folder.writing():
            self.matching(name, conditions)
            if not self._folder.delete(_KIND, name):
                raise NotFound(unknown_name("graph", name, self._folder.names(_KIND)))
            self._reclaim()

    def digest_of(self, graph: Graph) -> str:
        """The one that it will have when it is stored."""
        return self._write(graph, write_symbol(graph), checksum_of).digest

    def _write(self, graph: Graph, symbol: dict[str, Any], write_blob: Callable[[Any], str]) -> Record:
        args: list[_Placed] = []
        aux: list[_Placed] = []

        def laid_out() -> Iterator[Any]:
            offset = 0
            for arrays, entries in (graph.args, args), (graph.aux, aux):
                for name, array in sorted(arrays.items()):
                    text = msgspec.msgpack.encode(array.ravel().tolist()) if is_text(array.dtype) else b""
                    entries.append(_Placed(name, dtype_name(array.dtype), array.shape, offset, len(text)))
                    content = text or to_bytes(array)
                    padding = -len(content) % _ALIGNMENT
                    yield from (content, bytes(padding))
                    offset += len(content) + padding

        weights = write_blob(laid_out())
        manifest = msgspec.json.encode(_Manifest(symbol, weights, args, aux), order="deterministic")
        custom = {
            node.missing_op or node.kwargs["op_type"]
            for node in with_inner(graph.nodes)
            if node.missing_op or node.op == "Custom"
        }
        return Record(write_blob([manifest]), weights, tuple(sorted(custom)))

    def _reclaim(self) -> None:
        records = [self.intact(name) for name in self._folder.names(_KIND)]
        if None not in records:  # a damaged record may yet be mended, and its blobs are unknown
            self._folder.keep_blobs(
                {blob for record in records if record for blob in (record.digest, record.weights)}
            )
