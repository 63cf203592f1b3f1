"""What a producer binding declares."""

from collections.abc import Iterator

from binder.config import BindingSettings
from binder.topology.exchanges import destination_exchanges, exchange_of
from binder.topology.model import Declaration, Topology
from binder.topology.queues import GroupQueue
from binder.topology.receiving import declared, group_queues
from binder.topology.side import Side


def exchange_name(binding: BindingSettings) -> str:
    return exchange_of(Side(binding, "producer"), binding.destination)


def sender_topology(binding: BindingSettings) -> Topology:
    """The exchange, and the queues that must exist before the first send. The error queue is not among them."""
    binding.require("producer", topology_only=True)
    return Topology.of(_declarations(binding))


def _declarations(binding: BindingSettings) -> Iterator[Declaration]:
    side, producer, destination = Side(binding, "producer"), binding.producer, binding.destination
    partitions = range(producer.partition_count) if producer.is_partitioned else ()
    own_group = None if binding.is_spring else binding.group
    yield from destination_exchanges(side, destination)
    if own_group:
        # A consumer declares the partitions that it reads, and a sender all that it may send to.
        consumer = binding.consumer
        for queue in group_queues(binding, (partitions or consumer.partitions) if consumer.partitioned else ()):
            yield from declared(queue)
    for group in producer.required_groups:
        if group != own_group:
            # Spring leaves the prefix off this name, although its consumers put it on.
            base = group if producer.queue_name_group_only else f"{producer.prefix}{destination}.{group}"
            for partition in partitions or (None,):
                yield from GroupQueue(side, destination, base, partition).declarations()
