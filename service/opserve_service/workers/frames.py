"""What a worker and the HTTP process say to each other over their socket: length, then msgpack."""

from typing import Any, Literal, TypeAlias

import msgspec

from opserve.wire.messages import Steps
from opserve_service.handlers.catalog import Catalog
from opserve_service.handlers.jobs import Answer, Job

HEADER = 8


class Ready(msgspec.Struct, array_like=True, tag=0):
    catalog: Catalog
    tag: str  # with which the ids of its sessions begin


class Failed(msgspec.Struct, array_like=True, tag=1):
    """The worker couldn't start."""

    reason: str


class Clock(msgspec.Struct, array_like=True, tag=2):
    """Stops the current call's time limit, lets it run on, or starts it anew for a bundle's next call."""

    action: Literal["stop", "resume", "reset"]


class Answers(msgspec.Struct, array_like=True, tag=3):
    """An answer for each job of the oldest bundle."""

    answers: list[Answer]
    seconds: float
    batch_sizes: list[int]
    plan_lookups: tuple[int, int] | None  # hits and misses
    retire: bool  # the worker is no longer fit to serve
    sessions: tuple[int, int]  # how many it holds, and their bytes


class OwnTimeout(msgspec.Struct, array_like=True, tag=4):
    """Replaces the server's time limit for the current call."""

    seconds: float


class Progress(msgspec.Struct, array_like=True, tag=5):
    """The progress of the current call."""

    steps: Steps


Bundles: TypeAlias = list[list[Job]]  # what a worker is sent, after its settings
FromWorker: TypeAlias = Ready | Failed | Clock | Answers | OwnTimeout | Progress

_encoder = msgspec.msgpack.Encoder()


def frame(message: Any) -> bytearray:
    encoded = bytearray(512)  # enough for a small call, so that it needn't grow
    _encoder.encode_into(message, encoded, HEADER)
    encoded[:HEADER] = (len(encoded) - HEADER).to_bytes(HEADER)
    return encoded
