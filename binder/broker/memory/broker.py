"""The embedded broker as its users see it."""

import threading
from typing import ClassVar

from binder.broker.interface import Connection
from binder.broker.memory.channel import MemoryConnection
from binder.broker.memory.host import VirtualHost
from binder.clock import Clock
from binder.wire.envelope import Delivery


class MemoryBroker(VirtualHost):
    """Thread-safe: applications that each have their own event loop may share one."""

    _by_name: ClassVar[dict[str, MemoryBroker]] = {}
    _names_lock = threading.Lock()

    def __init__(self, clock: Clock | None = None) -> None:
        super().__init__(clock or Clock())
        self._connections: list[MemoryConnection] = []

    @classmethod
    def named(cls, name: str) -> MemoryBroker:
        """The broker that `memory://NAME` means in this process, made on first use."""
        with cls._names_lock:
            if name not in cls._by_name:
                cls._by_name[name] = cls()
            return cls._by_name[name]

    @classmethod
    def register(cls, name: str, broker: MemoryBroker) -> None:
        with cls._names_lock:
            cls._by_name[name] = broker

    @classmethod
    def forget(cls, name: str) -> None:
        with cls._names_lock:
            cls._by_name.pop(name, None)

    def connect(self) -> Connection:
        """Call this on the event loop that the connection will belong to."""
        connection = MemoryConnection(self)
        with self.lock:
            self.activity += 1
            self._connections = [other for other in self._connections if not other.closed.done()]
            self._connections.append(connection)
        return connection

    @property
    def in_transit(self) -> int:
        """Callbacks that have been handed to event loops and have not finished."""
        with self.lock:
            return sum(connection.mailbox.in_transit for connection in self._connections)

    def peek(self, queue: str) -> list[Delivery]:
        """The ready messages in delivery order, changing nothing. A queue that does not exist has none."""
        with self.lock:
            return self._queues[queue].peek() if queue in self._queues else []
