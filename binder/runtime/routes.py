"""Where the copies of one inbox's messages are published."""

from typing import NamedTuple

from binder.config import ConsumerSettings
from binder.runtime.publisher import Publisher, Target
from binder.topology import Inbox, Queue, Route, Topology


class Resting(NamedTuple):
    """A place for dead letters."""

    queue: str
    route: Route
    target: Target


class Routes:
    def __init__(self, publisher: Publisher, inbox: Inbox, consumer: ConsumerSettings) -> None:
        def to(*queues: Queue | None, shared: bool = False) -> Target:
            return Target(publisher, Topology(queues=tuple(filter(None, queues))), consumer, shared)

        self.publisher = publisher
        self.direct = to()
        """Through the default exchange, to a queue that is not ours to declare."""
        self.retries = to(*inbox.retry_queues.values())
        self.suspects = to(inbox.suspect_queue)
        self.audit = to(inbox.audit_queue, shared=True)
        self.dead_letters: list[Resting] = []
        """In the order they are tried: the error queue stands in for a DLQ that takes nothing."""
        if route := inbox.dead_letter_route:
            # The inbox's own queue may be exclusive to the consuming connection.
            target = Target(publisher, inbox.topology.without({inbox.queue}), consumer)
            self.dead_letters.append(Resting(inbox.dead_letter_queue or route.exchange, route, target))
        if errors := inbox.error_queue:
            self.dead_letters.append(Resting(errors.name, Route("", errors.name), to(errors, shared=True)))
