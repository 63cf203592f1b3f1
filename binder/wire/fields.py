"""AMQP header tables, read and written without loss.

py-amqp's own table codec cannot serve for message headers. It raises on legal values (a timestamp in milliseconds),
and it forgets widths, so that a copied Java `Long` would come back as an `Integer`. Here every value decodes to
something that encodes to the same type again.
"""

import struct
from collections.abc import Mapping
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, ClassVar
from uuid import UUID

from binder.errors import InvalidPayloadError

MAX_DEPTH = 32
_LAST_SECOND = 253_402_300_799  # 9999-12-31, where `datetime` ends
_SIZE = struct.Struct(">I")
_INT = struct.Struct(">i")
_DOUBLE = struct.Struct(">d")
_DECIMAL = struct.Struct(">Bi")


class _Sized:
    """A number that remembers its AMQP type."""

    __slots__ = ()
    code: ClassVar[bytes]
    layout: ClassVar[struct.Struct]


class Byte(_Sized, int):
    code, layout = b"b", struct.Struct(">b")


class UnsignedByte(_Sized, int):
    code, layout = b"B", struct.Struct(">B")


class Short(_Sized, int):
    code, layout = b"s", struct.Struct(">h")


class UnsignedShort(_Sized, int):
    code, layout = b"u", struct.Struct(">H")


class UnsignedInt(_Sized, int):
    code, layout = b"i", struct.Struct(">I")


class Long(_Sized, int):
    """An integer that Java reads as a `Long`, however small it is."""

    code, layout = b"l", struct.Struct(">q")


class Timestamp(_Sized, int):
    """A timestamp that no `datetime` can hold: usually milliseconds where seconds belong."""

    code, layout = b"T", struct.Struct(">Q")


class Float(_Sized, float):
    code, layout = b"f", struct.Struct(">f")


class RawString(bytes):
    """A string header that is not UTF-8."""


class Opaque(bytes):
    """A table or array nested deeper than `MAX_DEPTH`, kept in its encoded form."""


_SIZED: dict[int, Any] = {
    kind.code[0]: kind for kind in (Byte, UnsignedByte, Short, UnsignedShort, UnsignedInt, Long, Float)
} | {ord("L"): Long, ord("U"): Short}


def decode_table(data: bytes, start: int = 0, depth: int = 0) -> tuple[dict[str, Any], int]:
    """The table at `start`, and the offset after it. The broker has checked that it is well formed."""
    table = {}
    at = start + 4
    end = at + _SIZE.unpack_from(data, start)[0]
    while at < end:
        value_at = at + 1 + data[at]
        name = data[at + 1 : value_at].decode(errors="surrogateescape")
        table[name], at = _decode_value(data, value_at, depth)
    return table, end


def _decode_value(data: bytes, start: int, depth: int) -> tuple[Any, int]:
    at = start + 1
    match chr(data[start]):
        case "S":
            end = at + 4 + _SIZE.unpack_from(data, at)[0]
            try:
                return data[at + 4 : end].decode(), end
            except UnicodeDecodeError:
                return RawString(data[at + 4 : end]), end
        case "I":
            return _INT.unpack_from(data, at)[0], at + 4
        case "t":
            return bool(data[at]), at + 1
        case "F" if depth < MAX_DEPTH:
            return decode_table(data, at, depth + 1)
        case "A" if depth < MAX_DEPTH:
            items = []
            end = at + 4 + _SIZE.unpack_from(data, at)[0]
            at += 4
            while at < end:
                item, at = _decode_value(data, at, depth + 1)
                items.append(item)
            return items, end
        case "F" | "A" | "x" as code:
            end = at + 4 + _SIZE.unpack_from(data, at)[0]
            return (data[at + 4 : end] if code == "x" else Opaque(data[start:end])), end
        case "T":
            seconds = Timestamp.layout.unpack_from(data, at)[0]
            return (datetime.fromtimestamp(seconds, UTC) if seconds <= _LAST_SECOND else Timestamp(seconds)), at + 8
        case "d":
            return _DOUBLE.unpack_from(data, at)[0], at + 8
        case "D":
            scale, digits = _DECIMAL.unpack_from(data, at)
            return Decimal(f"{digits}e-{scale}"), at + 5
        case "V":
            return None, at
    kind = _SIZED[data[start]]
    return kind(kind.layout.unpack_from(data, at)[0]), at + kind.layout.size


def encode_table(table: Mapping[str, Any], depth: int = 0) -> bytes:
    """Raises `InvalidPayloadError`, naming the header, for a value that AMQP cannot carry."""
    parts: list[bytes] = []
    for name, value in table.items():
        try:
            parts += short_string(name), _encode_value(value, depth)
        except (TypeError, ValueError, AttributeError, OverflowError, struct.error) as error:
            raise InvalidPayloadError(f"header {str(name)[:60]!r} cannot be sent: {error}") from None
    return _sized(b"".join(parts))


def short_string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    if len(data) > 255:
        raise ValueError(f"{len(data)} bytes is over AMQP's limit of 255")
    return len(data).to_bytes() + data


def _sized(data: bytes) -> bytes:
    return _SIZE.pack(len(data)) + data


def _encode_value(value: Any, depth: int) -> bytes:
    match value:
        case str():
            return b"S" + _sized(value.encode(errors="surrogateescape"))
        case bool():
            return b"t\x01" if value else b"t\x00"
        case _Sized():
            return value.code + value.layout.pack(value)
        case int():
            return b"I" + _INT.pack(value) if -(2**31) <= value < 2**31 else _encode_value(Long(value), depth)
        case float():
            return b"d" + _DOUBLE.pack(value)
        case None:
            return b"V"
        case Opaque():
            return value
        case bytes() | bytearray():
            return (b"S" if isinstance(value, RawString) else b"x") + _sized(bytes(value))
        case Mapping() | list() | tuple() if depth >= MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        case Mapping():
            return b"F" + encode_table(value, depth + 1)
        case list() | tuple():
            return b"A" + _sized(b"".join([_encode_value(item, depth + 1) for item in value]))
        case datetime():
            return _encode_value(Timestamp(value.timestamp()), depth)
        case Decimal():
            scale = max(0, -int(value.as_tuple().exponent))
            return b"D" + _DECIMAL.pack(scale, int(value.scaleb(scale)))
        case Enum():
            return _encode_value(value.value, depth)
        case UUID() | date() | PurePath():
            return _encode_value(str(value), depth)
    raise TypeError(f"AMQP has no type for {type(value).__name__}")
