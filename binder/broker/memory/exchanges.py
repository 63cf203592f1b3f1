"""Which queues an exchange's bindings select."""

from functools import lru_cache

from binder.broker.memory.messages import StoredMessage
from binder.topology.model import Arguments, Bind, Exchange
from binder.topology.routing import key_matches, routing_type
from binder.topology.rules import DELAYED


class LiveExchange:
    def __init__(self, declaration: Exchange) -> None:
        self.declaration = declaration
        self.is_delayed = declaration.type == DELAYED
        self.routing = routing_type(declaration)
        self.binds: list[Bind] = []
        self._queues_for_keys = lru_cache(1024)(self._match_keys)

    def set_binds(self, binds: list[Bind]) -> None:
        self.binds = binds
        self._queues_for_keys.cache_clear()

    def queues_for(self, message: StoredMessage) -> list[str]:
        """May name a queue more than once."""
        if self.routing == "headers":
            headers = message.headers
            return [bind.queue for bind in self.binds if _headers_match(bind.arguments, headers)]
        return self._queues_for_keys(message.routing_keys)

    def _match_keys(self, keys: tuple[str, ...]) -> list[str]:
        return [bind.queue for key in keys for bind in self.binds if key_matches(self.routing, bind.routing_key, key)]


def _headers_match(arguments: Arguments, headers: Arguments) -> bool:
    mode = str(arguments.get("x-match", "all"))
    agreements = (
        name in headers and value in (None, headers[name])
        for name, value in arguments.items()
        if name != "x-match" and (mode.endswith("-with-x") or not name.startswith("x-"))
    )
    return all(agreements) if mode.startswith("all") else any(agreements)
