"""A message's AMQP properties. They travel through binder encoded, and are decoded only when something looks."""

import struct
from dataclasses import dataclass, field
from typing import Any, Self

from binder.errors import InvalidPayloadError
from binder.wire.fields import decode_table, encode_table, short_string

PERSISTENT = 2
TRANSIENT = 1


@dataclass(slots=True)
class Properties:
    """The fields are in wire order. Text that is not UTF-8 keeps its bytes as surrogate escapes."""

    content_type: str | None = None
    content_encoding: str | None = None
    headers: dict[str, Any] = field(default_factory=dict)
    delivery_mode: int | None = None
    priority: int | None = None
    correlation_id: str | None = None
    reply_to: str | None = None
    expiration: str | None = None
    message_id: str | None = None
    timestamp: int | None = None
    type: str | None = None
    user_id: str | None = None
    app_id: str | None = None
    cluster_id: str | None = None

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """`data` is a content header from its flags on."""
        flags = data[0] << 8 | data[1]
        at = 2
        properties = cls()
        for flag, name, width in _LAYOUT:
            if not flags & flag:
                continue
            if width == _TEXT:
                start = at + 1
                at = start + data[at]
                setattr(properties, name, data[start:at].decode(errors="surrogateescape"))
            elif width == _TABLE:
                properties.headers, at = decode_table(data, at)
            else:
                setattr(properties, name, int.from_bytes(data[at : at + width]))
                at += width
        return properties

    def encode(self) -> bytes:
        """Raises `InvalidPayloadError` for a value that AMQP cannot carry."""
        flags = 0
        parts = []
        for flag, name, width in _LAYOUT:
            value = getattr(self, name)
            if value is None or (width == _TABLE and not value):
                continue
            flags |= flag
            try:
                if width == _TEXT:
                    parts.append(short_string(value))
                else:
                    parts.append(encode_table(value) if width == _TABLE else value.to_bytes(width))
            except (ValueError, AttributeError, OverflowError, struct.error) as error:
                raise InvalidPayloadError(f"the message's {name} cannot be sent: {error}") from None
        return flags.to_bytes(2) + b"".join(parts)


_TEXT, _TABLE = 0, -1
_WIDTHS = {"headers": _TABLE, "delivery_mode": 1, "priority": 1, "timestamp": 8}
_LAYOUT = tuple(
    (0x8000 >> place, name, _WIDTHS.get(name, _TEXT)) for place, name in enumerate(Properties.__match_args__)
)
