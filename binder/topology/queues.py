"""A group's queue and its DLQ, as Spring declares them. One argument more or less, and the broker refuses one of us."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from binder.config import CommonSettings, QuorumSettings
from binder.topology.exchanges import queue_binds
from binder.topology.model import Arguments, Bind, Declaration, Exchange, Queue, Route
from binder.topology.side import Side

type Lifetime = Literal["durable", "transient", "anonymous"]

# The DLQ has a twin of each key, which starts with `dlq-`.
_ARGUMENT_KEYS = {
    "x-dead-letter-exchange": "dead-letter-exchange",
    "x-dead-letter-routing-key": "dead-letter-routing-key",
    "x-message-ttl": "ttl",
    "x-expires": "expires",
    "x-max-length": "max-length",
    "x-max-length-bytes": "max-length-bytes",
    "x-max-priority": "max-priority",
    "x-queue-mode": "lazy",
    "x-overflow": "overflow-behavior",
    "x-queue-type": "quorum.enabled",
    "x-delivery-limit": "quorum.delivery-limit",
    "x-quorum-initial-group-size": "quorum.initial-group-size",
    "x-single-active-consumer": "single-active-consumer",
}
_DLQ_KEYS = {"": "dead-letter-queue-name"} | {name: f"dlq-{key}" for name, key in _ARGUMENT_KEYS.items()}
_DLX_KEYS = {"": "dead-letter-exchange", "type": "dead-letter-exchange-type"}
_DLQ_BIND_KEYS = {"": "dead-letter-exchange", "x-match": "dlq-binding-arguments"}
_CONSUMER_KEYS = {"": "group"} | dict.fromkeys(("durable", "auto_delete", "auto-delete"), "durable-subscription")


@dataclass(frozen=True)
class GroupQueue:
    """The queue through which one group reads one destination, or one partition of it."""

    side: Side
    destination: str
    base: str
    """The name without the partition."""
    partition: int | None = None
    lifetime: Lifetime = "durable"

    @property
    def name(self) -> str:
        return self.base if self.partition is None else f"{self.base}-{self.partition}"

    @property
    def is_quorum(self) -> bool:
        return self.side.keys.quorum.enabled and self.lifetime != "anonymous"

    @property
    def dead_letter_queue(self) -> str | None:
        """Where the dead-letter route leads. Spring declares no DLQ for a queue that is not durable."""
        keys = self.side.keys
        if not keys.auto_bind_dlq or self.lifetime != "durable":
            return None
        exchange, key = self._route
        if exchange:
            return self._dlq_name
        return key if key and key != self.name else None  # The default exchange takes no bindings.

    @property
    def dead_letter_route(self) -> Route | None:
        return self._route if self.dead_letter_queue else None

    def declarations(self) -> Iterator[Declaration]:
        side = self.side
        side.fitted("queue name", self.name, "group" if side.role == "consumer" else "required-groups")
        if side.keys.bind_queue:
            if not self.name.startswith("amq."):  # Only the broker may declare these.
                yield self._queue()
            yield from queue_binds(side, self.destination, self.name, self.partition)
        if side.keys.auto_bind_dlq and self.lifetime == "durable":
            yield from self._dead_lettering()

    @property
    def _route(self) -> Route:
        keys = self.side.keys
        exchange, key = keys.dead_letter_exchange, keys.dead_letter_routing_key
        return Route(keys.prefix + "DLX" if exchange is None else exchange, self.name if key is None else key)

    @property
    def _dlq_name(self) -> str:
        return self.side.keys.dead_letter_queue_name or f"{self.base}.dlq"

    def _queue(self) -> Queue:
        side, keys = self.side, self.side.keys
        causes = _ARGUMENT_KEYS | (_CONSUMER_KEYS if side.role == "consumer" else {"": "required-groups"})
        arguments: dict[str, object] = {}
        if keys.auto_bind_dlq:
            arguments["x-dead-letter-exchange"], arguments["x-dead-letter-routing-key"] = self._route
        if not keys.auto_bind_dlq or keys.dead_letter_exchange is None:
            causes["x-dead-letter-exchange"] = "auto-bind-dlq"
        if not keys.auto_bind_dlq or keys.dead_letter_routing_key is None:
            causes["x-dead-letter-routing-key"] = "auto-bind-dlq"
        arguments |= _arguments(keys, "", keys.quorum if self.is_quorum else QuorumSettings())
        if side.role == "consumer" and side.binding.consumer.queue_max_priority > 0:
            arguments["x-max-priority"] = side.binding.consumer.queue_max_priority
            causes["x-max-priority"] = "queue-max-priority"
        is_durable, is_anonymous = self.lifetime == "durable", self.lifetime == "anonymous"
        return Queue(self.name, is_durable, is_anonymous, not is_durable, arguments, causes=side.causes(causes))

    def _dead_lettering(self) -> Iterator[Declaration]:
        side, keys = self.side, self.side.keys
        name = side.fitted("DLQ name", self._dlq_name, "auto-bind-dlq")
        if name == self.name:
            raise side.error("dead-letter-queue-name", f"the DLQ '{name}' is the binding's own queue; name another")
        route = {
            "x-dead-letter-exchange": keys.dlq_dead_letter_exchange,
            "x-dead-letter-routing-key": keys.dlq_dead_letter_routing_key,
        }
        arguments = _those_set(route) | _arguments(keys, "dlq_", keys.dlq_quorum)
        yield Queue(name, arguments=arguments, causes=side.causes(_DLQ_KEYS))
        exchange, key = self._route
        if not exchange:
            return
        side.fitted("dead-letter exchange name", exchange, "prefix")
        if keys.declare_dlx:
            yield Exchange(exchange, keys.dead_letter_exchange_type, causes=side.causes(_DLX_KEYS))
        republishes = side.role == "consumer" and side.binding.consumer.republish_to_dlq
        for each in (key, self.base) if republishes else (key,):
            yield Bind(exchange, name, each, keys.dlq_binding_arguments, causes=side.causes(_DLQ_BIND_KEYS))


def _arguments(keys: CommonSettings, twin: str, quorum: QuorumSettings) -> dict[str, object]:
    def value(key: str) -> object:
        return getattr(keys, twin + key)

    arguments = {
        "x-message-ttl": value("ttl"),
        "x-expires": value("expires"),
        "x-max-length": value("max_length"),
        "x-max-length-bytes": value("max_length_bytes"),
        "x-max-priority": value("max_priority"),
        "x-queue-mode": "lazy" if value("lazy") else None,
        "x-overflow": value("overflow_behavior"),
        "x-single-active-consumer": value("single_active_consumer") or None,
    }
    if quorum.enabled:
        arguments["x-queue-type"] = "quorum"
        arguments["x-delivery-limit"] = quorum.delivery_limit
        arguments["x-quorum-initial-group-size"] = quorum.initial_group_size
    return _those_set(arguments)


def _those_set(arguments: Arguments) -> dict[str, object]:
    return {name: value for name, value in arguments.items() if value is not None}
