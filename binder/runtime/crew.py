"""Gives each binding what its handlers run on."""

from typing import TYPE_CHECKING

from binder.runtime import tracing
from binder.runtime.dispatcher import Dispatcher, Program
from binder.runtime.lane import Runner
from binder.runtime.runners import TaskRunner, Tasks, ThreadRunner, Threads

if TYPE_CHECKING:
    from binder.runtime.app import Binder


class Crew:
    def __init__(self, program: Program, application: Binder, threads: Threads, tasks: Tasks, forks: bool) -> None:
        """Without `forks`, `isolation: process` runs on threads, where a test can watch."""
        self._program = program
        self._application = application
        self._threads = threads
        self._tasks = tasks
        self._forks = forks
        self._runners: list[Runner] = []

    async def runner_for(self, dispatcher: Dispatcher) -> Runner:
        runner = await self._new_runner(dispatcher)
        self._runners.append(runner)
        return runner

    async def _new_runner(self, dispatcher: Dispatcher) -> Runner:
        if dispatcher.binding.consumer.isolation == "process" and self._forks:
            from binder.runtime.children import ChildRunner

            return await ChildRunner.started(self._threads, self._program, dispatcher.binding.name, self._application)
        if dispatcher.is_async:
            return TaskRunner(self._tasks, tracing.around_async(dispatcher.arun))
        if not any(call.handler.is_async for call in dispatcher.calls.values()):
            return ThreadRunner(self._threads, tracing.around(dispatcher.run))
        self._tasks.start()
        dispatcher.await_on_loop = self._tasks.wait_from_thread
        return ThreadRunner(self._threads, tracing.around(dispatcher.run), self._tasks)

    def close(self) -> None:
        for runner in self._runners:
            runner.close()
        self._threads.close()
        self._tasks.close()
