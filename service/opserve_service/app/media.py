"""Which media type a body has, and which its reply should have."""

from functools import lru_cache

from opserve.wire.encoding import JSON, MSGPACK

_KNOWN = {JSON: JSON, MSGPACK: MSGPACK, "application/x-msgpack": MSGPACK, "application/vnd.msgpack": MSGPACK}


@lru_cache(maxsize=64)
def negotiate(content_type: bytes, accept: bytes) -> tuple[str, str]:
    """The request's type, whatever it is, and the reply's: by Accept, else as the request, else JSON."""
    sent = content_type.decode("latin-1").partition(";")[0].strip().lower()
    sent = _KNOWN.get(sent, sent)
    best, best_quality = sent if sent in _KNOWN else JSON, 0.0
    for item in accept.decode("latin-1").lower().replace(" ", "").split(","):
        name, _, stated = item.partition(";q=")
        try:
            quality = float(stated or 1)
        except ValueError:
            continue
        if (offered := _KNOWN.get(name.partition(";")[0])) and quality > best_quality:
            best, best_quality = offered, quality
    return sent, best
