"""The queues that only binder uses. Spring never declares them, so they can be as safe as the broker allows."""

from binder.config import BindingSettings, Role
from binder.topology import names
from binder.topology.model import Queue, Route
from binder.topology.side import Side

_SUSPECT_KEYS = {
    "": "isolate-redeliveries",
    "x-delivery-limit": "quorum.delivery-limit",
    "x-dead-letter-exchange": "dead-letter-exchange",
    "x-dead-letter-routing-key": "dead-letter-routing-key",
}


def error_queue(binding: BindingSettings, role: Role) -> Queue | None:
    """Where a consumer keeps dead letters that have no DLQ, or a producer what it cannot route."""
    side = Side(binding, role)
    return _shared(side, side.keys.error_queue, "error-queue") if side.keys.error_queue else None


def audit_queue(side: Side) -> Queue | None:
    consumer = side.binding.consumer
    return _shared(side, consumer.audit_queue, "audit-queue") if consumer.audit_enabled else None


def retry_queues(side: Side, queue: str) -> dict[int, Queue]:
    """One for each delay, as a queue expires messages only from its head. `x-expires` would delete those waiting."""
    consumer = side.binding.consumer
    return {
        delay: Queue(
            names.retry_queue(queue, delay),
            arguments={"x-queue-type": "quorum", "x-message-ttl": delay, **_dead_lettering(Route("", queue))},
            causes=side.causes({"": "max-retries", "x-message-ttl": "retry-delay"}),
        )
        for delay in consumer.retry_delay[: consumer.max_retries - 1]
    }


def suspect_queue(side: Side, queue: str, delivery_limit: int, route: Route | None) -> Queue:
    """A suspect has already been delivered once, so one return fewer is left to it."""
    if route is None and side.keys.error_queue:
        route = Route("", side.keys.error_queue)
    arguments: dict[str, object] = {"x-queue-type": "quorum", "x-delivery-limit": delivery_limit - 1}
    if route:
        arguments |= _dead_lettering(route)
    return Queue(names.suspect_queue(queue), arguments=arguments, causes=side.causes(_SUSPECT_KEYS))


def _shared(side: Side, name: str, key: str) -> Queue:
    # On a quorum queue, each look at an entry would count towards a limit that deletes it.
    return Queue(name, arguments={"x-queue-type": "classic"}, causes=side.causes({"": key}))


def _dead_lettering(route: Route) -> dict[str, object]:
    return {
        "x-dead-letter-exchange": route.exchange,
        "x-dead-letter-routing-key": route.routing_key,
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",  # Without it the broker falls back, in silence, to at most once.
    }
