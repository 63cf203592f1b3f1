"""Which declarations RabbitMQ refuses. `binder check` and the embedded broker both go by this."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from binder.topology.model import Arguments, Exchange, Queue

DELAYED = "x-delayed-message"
ROUTING_TYPES = ("direct", "topic", "fanout", "headers")

_COMMON_ARGUMENTS = (
    *("x-expires", "x-message-ttl", "x-dead-letter-exchange", "x-dead-letter-routing-key", "x-max-length"),
    *("x-max-length-bytes", "x-overflow", "x-single-active-consumer", "x-queue-leader-locator"),
)
_OWN_ARGUMENTS = {
    "classic": ("x-max-priority", "x-queue-mode", "x-queue-version", "x-queue-master-locator"),
    "quorum": (
        *("x-delivery-limit", "x-dead-letter-strategy", "x-quorum-initial-group-size", "x-consumer-timeout"),
        *("x-max-in-memory-length", "x-max-in-memory-bytes"),
    ),
}
_COUNTS = ("x-expires", "x-message-ttl", "x-max-length", "x-max-length-bytes", "x-max-priority")


class Difference(NamedTuple):
    """A property on which a second declaration must agree with the first. None is an argument that is not set."""

    name: str
    received: object
    current: object


class Fault(NamedTuple):
    """Why a queue cannot be created, whatever else exists."""

    name: str
    kind: Literal["bad value", "wrong queue type", "transient quorum"]
    detail: str = ""
    """For a bad value, RabbitMQ's own words."""


def queue_type(queue: Queue) -> str:
    return str(queue.arguments.get("x-queue-type", "classic"))


def differences(received: Exchange | Queue, current: Exchange | Queue) -> list[Difference]:
    """In the order in which the broker compares them; it reports only the first."""
    if isinstance(received, Exchange) or isinstance(current, Exchange):
        return [
            *_unequal(("type", "durable", "auto_delete"), vars(received), vars(current)),
            *_unequal(("alternate-exchange",), received.arguments, current.arguments),
        ]
    kind = queue_type(current)
    return [
        *_unequal(("auto_delete",) if current.exclusive else ("durable", "auto_delete"), vars(received), vars(current)),
        *_unequal(
            (*_COMMON_ARGUMENTS, *_OWN_ARGUMENTS.get(kind, ()), "x-queue-type"),
            {**received.arguments, "x-queue-type": queue_type(received)},
            {**current.arguments, "x-queue-type": kind},
        ),
    ]


def faults(queue: Queue) -> Iterator[Fault]:
    for name, value in queue.arguments.items():
        if detail := _bad_value(name, value, queue.arguments):
            yield Fault(name, "bad value", detail)
    for name in _OWN_ARGUMENTS["classic" if queue.is_quorum else "quorum"]:
        if name in queue.arguments:
            yield Fault(name, "wrong queue type")
    transience = {
        "auto-delete": queue.auto_delete,
        "exclusive-owner": queue.exclusive,
        "non-durable": not queue.durable,
    }
    for name, is_set in transience.items():
        if is_set and queue.is_quorum:
            yield Fault(name, "transient quorum")


def amqp_type(value: object) -> str:
    match value:
        case bool():
            return "bool"
        case int():
            return "signedint" if type(value) is int and -(2**31) <= value < 2**31 else "long"
        case float():
            return "double"
    return "longstr"


def _unequal(names: Iterable[str], received: Arguments, current: Arguments) -> Iterator[Difference]:
    for name in names:
        if received.get(name) != current.get(name):
            yield Difference(name, received.get(name), current.get(name))


def _bad_value(name: str, value: object, arguments: Arguments) -> str | None:
    if name in (*_COUNTS, "x-delivery-limit") and amqp_type(value) not in ("signedint", "long"):
        return f'"expected integer, got {amqp_type(value)}"'
    match name, value:
        case _, int(count) if name in _COUNTS and count < 0:
            return f"{{value_negative,{count}}}"
        case "x-expires", 0:
            return "{value_zero,0}"
        case "x-max-priority", int(priority) if priority > 255:
            return f"{{max_value_exceeded,{priority}}}"
        case "x-overflow", _ if value not in ("drop-head", "reject-publish", "reject-publish-dlx"):
            return "invalid_overflow"
        case "x-queue-type", _ if value not in _OWN_ARGUMENTS:
            return f"\"unsupported queue type '{value}'\""
        case "x-dead-letter-routing-key", _ if "x-dead-letter-exchange" not in arguments:
            return "routing_key_but_no_dlx_defined"
    return None
