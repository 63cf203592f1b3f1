"""The application's connections: to each broker, one for consuming and one for publishing, opened when needed."""

import asyncio
from collections.abc import Iterator

from binder.config import BindingSettings, ConnectionSettings
from binder.runtime.link import Link
from binder.runtime.loops import Io
from binder.runtime.publisher import Keep, Publisher, Target
from binder.runtime.stats import StatsByBinding
from binder.topology import Topology, error_queue, sender_topology


class Brokers:
    def __init__(self, io: Io, stats: StatsByBinding, patient: bool) -> None:
        """Only if `patient` does the first connection wait for a broker that is still starting."""
        self.publishers: dict[ConnectionSettings, Publisher] = {}
        self._io = io
        self._stats = stats
        self._patient = patient
        self._consuming: dict[ConnectionSettings, Link] = {}
        self._targets: dict[str, Target] = {}
        self._opening = asyncio.Lock()

    @property
    def links(self) -> Iterator[Link]:
        yield from self._consuming.values()
        yield from (publisher.link for publisher in self.publishers.values())

    async def consuming(self, broker: ConnectionSettings) -> Link:
        async with self._opening:
            if broker not in self._consuming:
                self._consuming[broker] = await self._open(broker, "consuming")
        return self._consuming[broker]

    async def publisher(self, broker: ConnectionSettings) -> Publisher:
        async with self._opening:
            if broker not in self.publishers:
                self.publishers[broker] = Publisher(self._io, await self._open(broker, "publishing"))
                self._io.spawn(self.publishers[broker].run())
        return self.publishers[broker]

    async def target(self, binding: BindingSettings, *, has_caller: bool) -> Target:
        """A handler's returned value has no caller to raise to, so for it `raise` means `keep`."""
        producer = binding.producer
        keeps = producer.on_unroutable == "keep" or (producer.on_unroutable == "raise" and not has_caller)
        key = f"{keeps} {binding.name}"
        if key not in self._targets:
            publisher = await self.publisher(binding.connection)
            target = Target(publisher, sender_topology(binding), producer)
            if keeps:
                errors = error_queue(binding, "producer")
                keeping = Target(publisher, Topology(queues=(errors,) if errors else ()), producer, shared=True)
                target.keep = Keep(errors.name if errors else None, keeping, self._stats[binding.name])
            self._targets.setdefault(key, target)
        return self._targets[key]

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self.links))

    async def _open(self, broker: ConnectionSettings, purpose: str) -> Link:
        link = Link(self._io, broker, purpose)
        await link.open(broker.connection_timeout / 1000 if self._patient else 0)
        return link
