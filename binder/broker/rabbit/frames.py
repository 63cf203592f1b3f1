"""AMQP's framing, and the few methods that every message passes through."""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from amqp import spec
from amqp.serialization import dumps

from binder.wire.envelope import Publication
from binder.wire.fields import short_string

type Method = tuple[int, int]

METHOD, HEADER, BODY = 1, 2, 3
END = b"\xce"
HEARTBEAT = b"\x08\x00\x00\x00\x00\x00\x00" + END
FRAME_OVERHEAD = 8
HEADER_OVERHEAD = 12  # class, weight and body size, before the properties

FRAME = struct.Struct(">BHI")
SIGNATURE = struct.Struct(">HH")
BODY_SIZE = struct.Struct(">4xQ")
TAG_AND_FLAG = struct.Struct(">Q?")
_CONTENT_HEADER = struct.Struct(">BHIHxxQ")
_SETTLEMENT = struct.Struct(">BHIHHQBc")


def method(channel: int, signature: Method, layout: str = "", values: Sequence[Any] = ()) -> bytes:
    return _method_frame(channel, signature, dumps(layout, values))


def _method_frame(channel: int, signature: Method, arguments: bytes) -> bytes:
    return FRAME.pack(METHOD, channel, 4 + len(arguments)) + SIGNATURE.pack(*signature) + arguments + END


def settlement(channel: int, signature: Method, tag: int, bits: int) -> bytes:
    """An ack, a nack or a reject: all three are a tag and a byte of flags."""
    return _SETTLEMENT.pack(METHOD, channel, 13, *signature, tag, bits, END)


def publishes(channel: int, publications: Iterable[Publication], frame_max: int) -> bytes:
    parts: list[bytes | memoryview] = []
    room = frame_max - FRAME_OVERHEAD
    for publication in publications:
        properties, body = publication.properties, publication.body
        size = len(body)
        parts += (
            _publish_method(channel, publication.exchange, publication.routing_key, publication.mandatory),
            _CONTENT_HEADER.pack(HEADER, channel, HEADER_OVERHEAD + len(properties), 60, size),
            properties,
            END,
        )
        rest = body if size <= room else memoryview(body)
        while rest:
            piece, rest = rest[:room], rest[room:]
            parts += FRAME.pack(BODY, channel, len(piece)), piece, END
    return b"".join(parts)


@lru_cache(maxsize=1024)
def _publish_method(channel: int, exchange: str, routing_key: str, mandatory: bool) -> bytes:
    arguments = b"\x00\x00" + short_string(exchange) + short_string(routing_key) + mandatory.to_bytes()
    return _method_frame(channel, spec.Basic.Publish, arguments)


@lru_cache(maxsize=1024)
def route(data: bytes) -> tuple[str, str]:
    """The exchange and routing key that `data` begins with. py-amqp would raise on a key that is not UTF-8."""
    key_at = data[0] + 2
    exchange, key = data[1 : key_at - 1], data[key_at : key_at + data[key_at - 1]]
    return exchange.decode(errors="surrogateescape"), key.decode(errors="surrogateescape")


def reason(payload: bytes) -> tuple[int, str]:
    """The code and text of a close. The broker cuts the text at 255 bytes, even inside a character."""
    return int.from_bytes(payload[4:6]), payload[7 : 7 + payload[6]].decode(errors="replace")
