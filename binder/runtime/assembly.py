"""How the parts of one running application fit together."""

from dependency_injector import containers, providers

from binder.clock import Clock
from binder.runtime.brokers import Brokers
from binder.runtime.consumers import Consumers
from binder.runtime.crew import Crew
from binder.runtime.dispatcher import Program
from binder.runtime.engine import Engine
from binder.runtime.loops import Io
from binder.runtime.runners import Tasks, Threads
from binder.runtime.stats import StatsByBinding
from binder.runtime.suspects import Suspects


class Assembly(containers.DeclarativeContainer):
    # Given by the application.
    application: providers.Dependency[object] = providers.Dependency()
    program = providers.Dependency(instance_of=Program)
    dispatchers: providers.Dependency[object] = providers.Dependency()
    handlers_loop: providers.Dependency[object] = providers.Dependency()

    # Overridden by the test kit.
    clock = providers.Singleton(Clock)
    forks = providers.Object(True)

    io = providers.Singleton(Io, clock)
    stats = providers.Singleton(StatsByBinding)
    brokers = providers.Singleton(Brokers, io, stats, patient=True)
    threads = providers.Singleton(Threads)
    tasks = providers.Singleton(Tasks, handlers_loop)
    crew = providers.Singleton(Crew, program, application, threads, tasks, forks)
    suspects = providers.Singleton(Suspects, io)
    consumers = providers.Singleton(Consumers, io, dispatchers, brokers, crew, suspects, stats)
    engine = providers.Singleton(Engine, io, program.provided.settings, brokers, consumers, stats)
