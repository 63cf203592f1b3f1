"""Everything that a configuration declares."""

from collections.abc import Iterator

from binder.config import BindingSettings, Settings
from binder.topology.model import Declaration, Queue, Topology
from binder.topology.own_queues import error_queue
from binder.topology.receiving import planned_inboxes
from binder.topology.sending import sender_topology


def plan(settings: Settings) -> Topology:
    """Every binding's declarations and binder's own queues, each once. An anonymous queue's name ends in `*`."""
    parts = [part for binding in settings.bindings.values() for part in _parts(binding)]
    declared = Topology.of(each for topology, _ in parts for each in topology)
    # A binding may read the error or audit queue, which then serves as that binding declares it.
    taken = {queue.name for queue in declared.queues}
    return declared + Topology.of(queue for _, own in parts for queue in own if queue.name not in taken)


def binding_topology(binding: BindingSettings) -> Topology:
    """One binding's share of the plan, without binder's own queues."""
    declarations: list[Declaration] = [each for topology, _ in _parts(binding) for each in topology]
    return Topology.of(declarations)


def _parts(binding: BindingSettings) -> Iterator[tuple[Topology, tuple[Queue, ...]]]:
    if binding.is_consumer:
        yield from ((inbox.topology, inbox.own_queues) for inbox in planned_inboxes(binding))
        if _declares_more_as_sender(binding):
            yield sender_topology(binding), ()
    else:
        errors = error_queue(binding, "producer") if binding.producer.on_unroutable != "drop" else None
        yield sender_topology(binding), (errors,) if errors else ()


def _declares_more_as_sender(binding: BindingSettings) -> bool:
    """In the short form one binding describes both sides."""
    producer = binding.producer
    is_two_sided = not (binding.is_spring or binding.has_fixed_direction)
    return is_two_sided and bool(producer.required_groups or producer.is_partitioned)
