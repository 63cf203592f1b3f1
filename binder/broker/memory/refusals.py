"""What RabbitMQ refuses to declare, in its own words: binder reads them to explain a conflict."""

from collections.abc import Iterable

from binder.broker.interface import ACCESS_REFUSED, NOT_FOUND, PRECONDITION_FAILED, RESOURCE_LOCKED, Refusal
from binder.topology.model import Arguments, Bind, Exchange, Queue

INTERNAL_ERROR = 541
DELAYED = "x-delayed-message"
ROUTING_TYPES = ("direct", "topic", "fanout", "headers")

_CODE_NAMES = {
    ACCESS_REFUSED: "ACCESS_REFUSED",
    NOT_FOUND: "NOT_FOUND",
    RESOURCE_LOCKED: "RESOURCE_LOCKED",
    PRECONDITION_FAILED: "PRECONDITION_FAILED",
    INTERNAL_ERROR: "INTERNAL_ERROR",
}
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


def refusal(code: int, text: str) -> Refusal:
    return Refusal(code, f"{_CODE_NAMES[code]} - {text}")


def named(kind: str, name: str) -> str:
    return f"{kind} '{name}' in vhost '/'"


def check_not_default(exchange: str) -> None:
    if not exchange:
        raise refusal(ACCESS_REFUSED, "operation not permitted on the default exchange")


def check_new_exchange(exchange: Exchange) -> None:
    _check_not_reserved("exchange", exchange.name)
    if exchange.type == DELAYED:
        if exchange.arguments.get("x-delayed-type") not in ROUTING_TYPES:
            raise refusal(PRECONDITION_FAILED, "Invalid argument, 'x-delayed-type' must be an existing exchange type")
    elif exchange.type not in ROUTING_TYPES:
        raise refusal(PRECONDITION_FAILED, f"unknown exchange type '{exchange.type}'")


def check_same_exchange(received: Exchange, current: Exchange) -> None:
    subject = named("exchange", current.name)
    _check_same(subject, ("type", "durable", "auto_delete"), vars(received), vars(current))
    _check_same(subject, ("alternate-exchange",), received.arguments, current.arguments)


def check_new_queue(queue: Queue) -> None:
    _check_not_reserved("queue", queue.name)
    subject = named("queue", queue.name)
    for name, value in queue.arguments.items():
        if fault := _fault_in(name, value, queue.arguments):
            raise refusal(PRECONDITION_FAILED, f"invalid arg '{name}' for {subject}: {fault}")
    for name in _OWN_ARGUMENTS["classic" if queue.is_quorum else "quorum"]:
        if name in queue.arguments:
            raise _not_for_this_type(name, queue)
    if "x-queue-master-locator" in queue.arguments:
        raise refusal(INTERNAL_ERROR, "Feature `queue_master_locator` is deprecated.")
    transience = {
        "auto-delete": queue.auto_delete,
        "exclusive-owner": queue.exclusive,
        "non-durable": not queue.durable,
    }
    for name, is_set in transience.items():
        if is_set and queue.is_quorum:
            raise refusal(PRECONDITION_FAILED, f"invalid property '{name}' for {subject}")


def check_same_queue(received: Queue, current: Queue) -> None:
    subject, kind = named("queue", current.name), _type_of(current)
    flags = ("auto_delete",) if current.exclusive else ("durable", "auto_delete")
    _check_same(subject, flags, vars(received), vars(current))
    _check_same(
        subject,
        (*_COMMON_ARGUMENTS, *_OWN_ARGUMENTS[kind], "x-queue-type"),
        {**received.arguments, "x-queue-type": _type_of(received)},
        {**current.arguments, "x-queue-type": kind},
    )


def check_headers_binding(bind: Bind) -> None:
    if (match := bind.arguments.get("x-match", "all")) not in ("all", "any", "all-with-x", "any-with-x"):
        text = f'Invalid x-match field value <<"{match}">>; expected all, any, all-with-x, or any-with-x'
        raise refusal(PRECONDITION_FAILED, text)


def check_topic_binding(bind: Bind) -> None:
    if (count := bind.routing_key.split(".").count("#")) > 2:
        text = f"Topic binding key '{bind.routing_key}' uses {count} '#' wildcards, at most 2 are allowed"
        raise refusal(PRECONDITION_FAILED, text)


def check_consumer_arguments(queue: Queue, arguments: Arguments) -> None:
    if "x-stream-offset" in arguments:
        raise _not_for_this_type("x-stream-offset", queue)


def _not_for_this_type(argument: str, queue: Queue) -> Refusal:
    subject = f"{named('queue', queue.name)} of queue type rabbit_{_type_of(queue)}_queue"
    return refusal(PRECONDITION_FAILED, f"invalid arg '{argument}' for {subject}")


def _check_not_reserved(kind: str, name: str) -> None:
    if name.startswith("amq."):
        raise refusal(ACCESS_REFUSED, f"{kind} name '{name}' contains reserved prefix 'amq.*'")


def _type_of(queue: Queue) -> str:
    return str(queue.arguments.get("x-queue-type", "classic"))


def _fault_in(name: str, value: object, arguments: Arguments) -> str | None:
    if name in (*_COUNTS, "x-delivery-limit") and _amqp_type(value) not in ("signedint", "long"):
        return f'"expected integer, got {_amqp_type(value)}"'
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


def _check_same(subject: str, names: Iterable[str], received: Arguments, current: Arguments) -> None:
    for name in names:
        new, old = received.get(name), current.get(name)
        if new != old:
            sides = f"received {_shown(new, beside=old)} but current is {_shown(old, beside=new)}"
            raise refusal(PRECONDITION_FAILED, f"inequivalent arg '{name}' for {subject}: {sides}")


def _shown(value: object, beside: object) -> str:
    if value is None:
        return "none"
    text = f"'{str(value).lower() if isinstance(value, bool) else value}'"
    return f"the value {text} of type '{_amqp_type(value)}'" if beside is None else text


def _amqp_type(value: object) -> str:
    match value:
        case bool():
            return "bool"
        case int():
            return "signedint" if type(value) is int and -(2**31) <= value < 2**31 else "long"
        case float():
            return "double"
    return "longstr"
