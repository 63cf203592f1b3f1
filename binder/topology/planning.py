"""Everything that a configuration declares."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from binder.config import BindingSettings, Settings
from binder.topology.model import Queue, Topology
from binder.topology.own_queues import error_queue
from binder.topology.receiving import is_crowded, planned_inboxes
from binder.topology.sending import sender_topology


class Share(NamedTuple):
    """What one binding adds to a plan."""

    binding: BindingSettings
    topology: Topology
    own_queues: tuple[Queue, ...]


def plan(settings: Settings) -> Topology:
    """Every binding's declarations and binder's own queues, each once. An anonymous queue's name ends in `*`."""
    parts = shares(settings.bindings.values())
    declared = Topology.of(each for part in parts for each in part.topology)
    # A binding may read the error or audit queue, which then serves as that binding declares it.
    taken = {queue.name for queue in declared.queues}
    return declared + Topology.of(queue for part in parts for queue in part.own_queues if queue.name not in taken)


def shares(bindings: Iterable[BindingSettings]) -> list[Share]:
    """As for one process that has a handler for each consumer binding."""
    bindings = list(bindings)
    crowded = is_crowded(binding for binding in bindings if binding.is_consumer)
    return [share for binding in bindings for share in _shares(binding, crowded)]


def binding_topology(binding: BindingSettings) -> Topology:
    """One binding's share of the plan, without binder's own queues."""
    return Topology.of(each for share in _shares(binding, False) for each in share.topology)


def _shares(binding: BindingSettings, crowded: bool) -> Iterator[Share]:
    if binding.is_consumer:
        yield from (Share(binding, inbox.topology, inbox.own_queues) for inbox in planned_inboxes(binding, crowded))
        if _declares_more_as_sender(binding):
            yield Share(binding, sender_topology(binding), ())
    else:
        errors = error_queue(binding, "producer") if binding.producer.on_unroutable != "drop" else None
        yield Share(binding, sender_topology(binding), (errors,) if errors else ())


def _declares_more_as_sender(binding: BindingSettings) -> bool:
    """In the short form one binding describes both sides."""
    producer = binding.producer
    is_two_sided = not (binding.is_spring or binding.has_fixed_direction)
    return is_two_sided and bool(producer.required_groups or producer.is_partitioned)
