"""How much memory a body would take as Python objects, judged before it is decoded.

A list of lists is about twenty times as large as its JSON, and seventy times as large as its msgpack.
"""

from typing import Any

import msgspec
import numpy as np

from opserve.base.limits import limits

_WORST_PER_BYTE = 80
# What each mark of JSON stands for: an item with its place in a list and in arrays, a list, a map, an entry.
_JSON_COSTS = {ord(","): 64, ord("["): 96, ord("{"): 200, ord(":"): 64}
_PIECE = 1 << 20
_MOST_ITEMS_OPENED, _SMALLEST_OPENED = 200_000, 256
_BINARY_OR_TEXT = frozenset(b"\xc4\xc5\xc6\xd9\xda\xdb")


def check_json(body: Any) -> None:
    if len(body) * _WORST_PER_BYTE > limits.memory:
        codes = np.frombuffer(body.encode(errors="replace") if isinstance(body, str) else body, "uint8")
        pieces = np.array_split(codes, len(codes) // _PIECE + 1)
        costs = (cost * np.count_nonzero(x == mark) for x in pieces for mark, cost in _JSON_COSTS.items())
        limits.check_memory(int(sum(costs)), "to read its lists (base64 data takes far less)")


def check_msgpack(body: Any) -> None:
    if len(body) * _WORST_PER_BYTE > limits.memory:
        limits.check_memory(_msgpack_cost(body), "to read its lists (binary data takes far less)")


def _msgpack_cost(encoded: Any) -> int:
    """The worst case, except for binary data and text. Containers are opened to find those."""
    view = memoryview(encoded)
    if view[0] in _BINARY_OR_TEXT:
        return 0
    is_map, count = _container(view)
    if len(view) < _SMALLEST_OPENED or not 0 < count <= _MOST_ITEMS_OPENED:
        return len(view) * _WORST_PER_BYTE
    parts: Any = msgspec.msgpack.decode(
        view, type=dict[str | int, msgspec.Raw] if is_map else list[msgspec.Raw]
    )
    if len(parts) < count:  # a key that is repeated hides a value, which would be decoded all the same
        return len(view) * _WORST_PER_BYTE
    return sum(_WORST_PER_BYTE + _msgpack_cost(part) for part in (parts.values() if is_map else parts))


def _container(view: memoryview) -> tuple[bool, int]:
    """Whether it is a map, and how many items it has; 0 for anything but a map or a list."""
    first = view[0]
    if 0x80 <= first <= 0x9F:
        return first < 0x90, first & 0x0F
    if 0xDC <= first <= 0xDF:
        return first >= 0xDE, int.from_bytes(view[1 : 5 if first % 2 else 3])
    return False, 0
