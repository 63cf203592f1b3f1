"""A message on its way out of the broker, and on its way in. `properties` is `Properties.encode()`'s form."""

from dataclasses import dataclass


@dataclass(slots=True)
class Delivery:
    tag: int
    redelivered: bool
    exchange: str
    routing_key: str
    properties: bytes
    body: bytes


@dataclass(slots=True)
class Publication:
    exchange: str
    routing_key: str
    properties: bytes
    body: bytes
    mandatory: bool = True
