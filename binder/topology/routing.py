"""How an exchange matches a routing key."""

from binder.topology.model import Exchange
from binder.topology.rules import DELAYED


def routing_type(exchange: Exchange) -> str:
    return str(exchange.arguments.get("x-delayed-type")) if exchange.type == DELAYED else exchange.type


def key_matches(routing: str, pattern: str, key: str) -> bool:
    """For a `topic`, `direct` or `fanout` exchange."""
    if routing == "topic":
        return _topic_matches(pattern, key)
    return routing == "fanout" or pattern == key


def _topic_matches(pattern: str, key: str) -> bool:
    words = _words(key)
    consumed = {0}  # How many words the pattern so far can account for.
    for part in _words(pattern):
        if part == "#" and consumed:
            consumed = set(range(min(consumed), len(words) + 1))
        else:
            consumed = {count + 1 for count in consumed if count < len(words) and part in ("*", words[count])}
    return len(words) in consumed


def _words(key: str) -> list[str]:
    return key.split(".") if key else []
