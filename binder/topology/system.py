"""What several services declare on one virtual host, indexed, and where a message would go in it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from binder.config import BindingSettings, Settings
from binder.topology.model import Bind, Declaration, Exchange, Queue, Route
from binder.topology.routing import key_matches, routing_type
from binder.topology.services import Use, uses_of


class Claim[D: Declaration](NamedTuple):
    use: Use
    declaration: D


class System:
    def __init__(self, uses: Iterable[Use]) -> None:
        self.uses = tuple(uses)
        self.exchanges: dict[str, list[Claim[Exchange]]] = {}
        self.queues: dict[str, list[Claim[Queue]]] = {}
        self.binds: dict[str, list[Claim[Bind]]] = {}
        """By exchange."""
        self._assumed_types: dict[str, str] = {}
        for use in self.uses:
            for declaration in use.declarations:
                match declaration:
                    case Exchange(name):
                        self.exchanges.setdefault(name, []).append(Claim(use, declaration))
                    case Queue(name):
                        self.queues.setdefault(name, []).append(Claim(use, declaration))
                    case Bind(exchange):
                        self.binds.setdefault(exchange, []).append(Claim(use, declaration))
                        keys = use.keys
                        is_dlx = exchange != keys.prefix + use.binding.destination and keys.auto_bind_dlq
                        kind = keys.dead_letter_exchange_type if is_dlx else keys.exchange_type
                        self._assumed_types.setdefault(exchange, kind)

    @property
    def senders(self) -> list[Use]:
        return [use for use in self.uses if use.role == "producer"]

    def routing(self, exchange: str) -> str:
        """An exchange that no service declares is taken to be as those who bind to it describe it."""
        if claims := self.exchanges.get(exchange):
            return routing_type(claims[0].declaration)
        return self._assumed_types.get(exchange, "topic")

    def may_match(self, bind: Bind, key: str | None) -> bool:
        """A key of None is one that only the running code knows. So are headers."""
        routing = self.routing(bind.exchange)
        return key is None or routing not in ("topic", "direct") or key_matches(routing, bind.routing_key, key)

    def reached(self, exchange: str, key: str | None) -> list[str]:
        """The queues that a message may reach, alternate exchanges aside."""
        if not exchange:
            return [] if key is None else [key]
        binds = self.binds.get(exchange, ())
        return list(dict.fromkeys(bind.queue for _, bind in binds if self.may_match(bind, key)))


def systems(services: Mapping[str, Settings]) -> dict[str, System]:
    """By virtual host. Host names are no guide, as each service's file has its own for the same broker."""
    uses: dict[str, list[Use]] = defaultdict(list)
    for name, settings in services.items():
        for binding in settings.bindings.values():
            uses[_virtual_host(binding, settings)] += uses_of(name, binding)
    return {host: System(each) for host, each in uses.items()}


def dead_letter_target(queue: Queue, key: str | None = None) -> tuple[str, str | None] | None:
    """The exchange and key with which the broker dead-letters a message that came with `key`."""
    if (exchange := queue.arguments.get("x-dead-letter-exchange")) is None:
        return None
    own_key = queue.arguments.get("x-dead-letter-routing-key")
    return str(exchange), key if own_key is None else str(own_key)


def sent_routes(use: Use) -> Iterator[Route]:
    """Where a sender publishes, a route for each partition. Nothing if the key depends on the message."""
    producer, exchange = use.binding.producer, use.keys.prefix + use.binding.destination
    key = use.binding.destination if producer.routing_key is None else producer.routing_key
    if expression := (producer.routing_key_expression or "").strip():
        quote, key = expression[0], expression[1:-1]
        if quote not in "'\"" or expression != f"{quote}{key}{quote}" or quote in key:
            return
    if producer.is_partitioned:
        yield from (Route(exchange, f"{key}-{index}") for index in range(producer.partition_count))
    else:
        yield Route(exchange, key)


def _virtual_host(binding: BindingSettings, settings: Settings) -> str:
    """A binder with addresses other than the service's main ones does stand for another broker."""
    own, main = binding.broker, settings.broker
    if isinstance(own, str):
        return "/"
    if isinstance(main, str) or own.addresses == main.addresses:
        return own.virtual_host
    return f"{own.virtual_host} on {own.addresses[0]}"
