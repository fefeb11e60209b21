"""Messages to bytes and back, in the wire's two media types."""

import json
import math
import re
import secrets
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any, TypeAlias

import msgspec
import numpy as np

from opserve.base.bare import Bare, exact
from opserve.base.errors import BadBody, InvalidInput, TooLarge
from opserve.expr.nodes import Expr
from opserve.operators.kwargs import to_native
from opserve.wire.footprint import check_json, check_msgpack
from opserve.wire.tensors import JsonTensor, MsgpackTensor, dtype_name, to_bytes, to_numbers

MSGPACK, JSON = "application/msgpack", "application/json"

Pieces: TypeAlias = list[bytes | memoryview]

_LARGE = 1 << 15  # bytes of a tensor that are worth not copying
_MARK = secrets.token_bytes(16)  # holds a large tensor's place in the encoded message; it is never sent
_NOT_FINITE = re.compile(rb"NaN|Infinity")


def typed(message: Any, media_type: str) -> Any:
    """A message class, with the form that its tensors have in this media type."""
    if not getattr(message, "__parameters__", ()):
        return message
    return message[MsgpackTensor if media_type == MSGPACK else JsonTensor]


@cache
def _decoder(message: Any, media_type: str, encoding: str) -> Any:
    return (msgspec.msgpack if encoding == MSGPACK else msgspec.json).Decoder(typed(message, media_type))


def decode(body: Any, message: Any, media_type: str) -> Any:
    """A checked message. In msgpack its tensors are views of `body`."""
    try:
        if media_type == MSGPACK:
            check_msgpack(body)
        else:
            check_json(body := memoryview(body)[len(BOM_UTF8) :] if body[:3] == BOM_UTF8 else body)
        try:
            return _checked(body, message, media_type, media_type)
        except msgspec.DecodeError:
            if media_type == MSGPACK or not _NOT_FINITE.search(body):
                raise
        # JSON has no NaN or Infinity, and msgspec refuses them. Python's encoder writes them all the same.
        packed = msgspec.msgpack.encode(json.loads(str(body, "utf-8"), parse_float=_finite))
        return _checked(packed, message, JSON, MSGPACK)
    except (msgspec.DecodeError, ValueError, OverflowError) as error:
        raise BadBody(f"the body is not {media_type}: {error}") from None
    except RecursionError:
        raise TooLarge("the body is nested too deeply") from None


def _checked(body: Any, message: Any, media_type: str, encoding: str) -> Any:
    try:
        return _decoder(message, media_type, encoding).decode(body)
    except msgspec.ValidationError as error:
        _decoder(msgspec.Raw, media_type, encoding).decode(body)  # a wrong field may be the start of garbage
        raise InvalidInput(str(error)[:500]) from None


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise InvalidInput(f"{digits[:80]} is too large for float64")
    return number


def chunks(pieces: Iterable[Any], size: int) -> Iterator[memoryview]:
    """The pieces as views of at most `size` bytes."""
    for piece in pieces:
        yield from (memoryview(piece)[start : start + size] for start in range(0, len(piece), size))


def _plain(value: Any) -> Any:
    if type(value) is Bare:
        numbers = exact(value.numbers)
        if numbers.dtype == object:
            numbers.flat = [*map(_packable, numbers.flat)]
        return (numbers.astype(int) if numbers.dtype == bool else numbers).tolist()
    native = str(value) if isinstance(value, Expr) else to_native(value)
    if native is value:
        raise InvalidInput(f"a {type(value).__name__} can't be sent")
    return native


def _packable(number: Any) -> Any:
    """msgpack's integers have 64 bits, and only floating dtypes hold larger ones."""
    return float(number) if isinstance(number, int) and not -(2**63) <= number < 2**64 else number


def _json_value(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return _plain(value)
    return {"dtype": dtype_name(value.dtype), "shape": value.shape, "data": to_numbers(value)}


def _packed_value(large: list[memoryview], value: Any) -> Any:
    """A large tensor's data goes to the list, and leaves a mark in its place."""
    if not isinstance(value, np.ndarray):
        return _plain(value)
    dtype = dtype_name(value.dtype)
    if value.dtype.hasobject:  # string or bytes
        return {"dtype": dtype, "shape": value.shape, "data": value.ravel().tolist()}
    if value.nbytes < _LARGE:
        return {"dtype": dtype, "shape": value.shape, "data": value.tobytes()}
    if value.nbytes >= 2**32:
        raise TooLarge(f"a tensor has {value.nbytes:,} bytes, and msgpack holds less than 4 GiB")
    large.append(to_bytes(value))
    header = b"\xc6" + value.nbytes.to_bytes(4)  # bin 32
    return {"dtype": dtype, "shape": value.shape, "data": msgspec.Raw(header + _MARK)}


def encode(message: Any, media_type: str) -> Pieces:
    """The message in pieces, of which large tensors are views. Arrays become tensors."""
    if media_type == JSON:
        return [msgspec.json.encode(message, enc_hook=_json_value)]
    large: list[memoryview] = []
    try:
        encoded = msgspec.msgpack.encode(message, enc_hook=partial(_packed_value, large))
    except (OverflowError, UnicodeEncodeError) as error:
        raise InvalidInput(f"a value can't be sent: {error}") from None
    if not large:
        return [encoded]
    first, *rest = encoded.split(_MARK)
    return [first, *(piece for pair in zip(large, rest, strict=True) for piece in pair)]
