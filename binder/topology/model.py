"""What is declared on a broker, as plain values."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from binder.config import Origin

type Arguments = Mapping[str, object]


class Cause(NamedTuple):
    """The setting behind one property of a declaration. For a default, `origin` is the binding's own line."""

    key: str
    origin: Origin
    is_default: bool = False


@dataclass(frozen=True, kw_only=True)
class _Declared:
    # By the broker's name for the property ("type", "durable", "x-delivery-limit"); "" is the object as a whole.
    causes: Mapping[str, Cause] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class Exchange(_Declared):
    name: str
    type: str = "topic"
    durable: bool = True
    auto_delete: bool = False
    arguments: Arguments = field(default_factory=dict)


@dataclass(frozen=True)
class Queue(_Declared):
    name: str
    durable: bool = True
    exclusive: bool = False
    auto_delete: bool = False
    arguments: Arguments = field(default_factory=dict)

    @property
    def is_quorum(self) -> bool:
        return self.arguments.get("x-queue-type") == "quorum"


@dataclass(frozen=True)
class Bind(_Declared):
    exchange: str
    queue: str
    routing_key: str = ""
    arguments: Arguments = field(default_factory=dict)


type Declaration = Exchange | Queue | Bind


@dataclass(frozen=True)
class Topology:
    exchanges: tuple[Exchange, ...] = ()
    queues: tuple[Queue, ...] = ()
    binds: tuple[Bind, ...] = ()

    def __iter__(self) -> Iterator[Declaration]:
        """Every declaration, in an order that a broker accepts."""
        yield from self.exchanges
        yield from self.queues
        yield from self.binds

    def __add__(self, other: Self) -> Self:
        return type(self)(self.exchanges + other.exchanges, self.queues + other.queues, self.binds + other.binds)


class Route(NamedTuple):
    """Where a message is published. The exchange `""` reaches the queue that the key names."""

    exchange: str
    routing_key: str


@dataclass(frozen=True)
class Inbox:
    """One queue that a consumer binding reads, and the places its messages go when they fail."""

    queue: str
    topology: Topology
    """Exactly what Spring declares for this queue."""
    dead_letter_route: Route | None
    """The way to the binding's DLQ, where it has one that is really declared."""
    dead_letter_queue: str | None
    error_queue: Queue | None
    audit_queue: Queue | None
    retry_queues: Mapping[int, Queue]
    """By delay in milliseconds."""
    suspect_queue: Queue | None
    delivery_limit: int | None
    """A quorum queue's limit: the configured one, or RabbitMQ 4's default. None where there is no limit."""
    is_quorum: bool
    is_anonymous: bool
    is_ordered: bool
    """Partitioned, or with a single active consumer."""
