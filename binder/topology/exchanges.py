"""A destination's exchange, and the bindings of a queue to it, as Spring declares them."""

from collections.abc import Iterator

from binder.topology.model import Bind, Declaration, Exchange, Queue
from binder.topology.side import Side

DELAYED_TYPE = "x-delayed-message"

_EXCHANGE_KEYS = {
    "": "destination",
    "type": "exchange-type",
    "durable": "exchange-durable",
    "auto_delete": "exchange-auto-delete",
}
_DELAYED_KEYS = {"type": "delayed-exchange", "x-delayed-type": "exchange-type"}
_ALTERNATE = "alternate-exchange"
_BIND_KEYS = {"": "binding-routing-key", "x-match": "queue-binding-arguments"}


def exchange_of(side: Side, destination: str) -> str:
    return side.fitted("exchange name", side.keys.prefix + destination, "destination")


def destination_exchanges(side: Side, destination: str) -> Iterator[Declaration]:
    """The exchange, after its alternate if it has one."""
    keys, binding = side.keys, side.binding
    producer = Side(binding, "producer")
    kind, arguments = keys.exchange_type, {}
    causes = side.causes(_EXCHANGE_KEYS | _DELAYED_KEYS if keys.delayed_exchange else _EXCHANGE_KEYS)
    if keys.delayed_exchange:
        kind, arguments["x-delayed-type"] = DELAYED_TYPE, keys.exchange_type
    # Spring's consumers know nothing of an alternate. In the short form they must, as either side may start first.
    alternate = binding.producer.alternate_exchange
    if alternate.name and not alternate.exists and (side.role == "producer" or not binding.is_spring):
        arguments[_ALTERNATE] = alternate.name
        causes = {**causes, _ALTERNATE: producer.cause(f"{_ALTERNATE}.name")}
        yield from _alternate(producer, alternate.name)
    if keys.declare_exchange:
        name = exchange_of(side, destination)
        yield Exchange(name, kind, keys.exchange_durable, keys.exchange_auto_delete, arguments, causes=causes)


def _alternate(side: Side, name: str) -> Iterator[Declaration]:
    alternate = side.binding.producer.alternate_exchange
    yield Exchange(name, alternate.type, causes=side.causes({"": f"{_ALTERNATE}.name", "type": f"{_ALTERNATE}.type"}))
    if queue := alternate.binding.queue:
        causes = side.causes({"": f"{_ALTERNATE}.binding.queue"})
        yield Queue(queue, causes=causes)
        yield Bind(name, queue, "" if alternate.type == "fanout" else alternate.binding.routing_key, causes=causes)


def queue_binds(side: Side, destination: str, queue: str, partition: int | None) -> Iterator[Bind]:
    keys = side.keys
    arguments = keys.queue_binding_arguments if keys.exchange_type == "headers" else {}
    causes = side.causes(_BIND_KEYS if keys.declare_exchange else _BIND_KEYS | {"": "declare-exchange"})
    for key in _binding_keys(side, destination, partition):
        side.fitted("binding key", key, "binding-routing-key")
        yield Bind(exchange_of(side, destination), queue, key, arguments, causes=causes)


def _binding_keys(side: Side, destination: str, partition: int | None) -> list[str]:
    keys = side.keys
    match keys.exchange_type:
        case "fanout" if partition is not None:
            raise side.error("exchange-type", "a fanout exchange copies to every queue, so it cannot be partitioned")
        case "fanout" | "headers":
            return [""]
        case "topic" | "direct":
            written, delimiter = keys.binding_routing_key, keys.binding_routing_key_delimiter
            if written is None:
                return ["#" if partition is None else f"{destination}-{partition}"]
            parts = written.split(delimiter) if delimiter else [written]
            return parts if partition is None else [f"{part}-{partition}" for part in parts]
    raise side.error(
        "exchange-type",
        f"'exchange-type' must be topic, direct, fanout or headers to bind a queue, not '{keys.exchange_type}'",
    )
