"""The embedded broker, `memory://`: RabbitMQ 4.3's behaviour inside the process, with nothing kept on disk."""

from binder.broker.memory.broker import MemoryBroker

__all__ = ["MemoryBroker"]
