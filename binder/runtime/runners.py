"""Where handlers run: on pool threads, or as tasks on the handlers' event loop."""

import asyncio
import select
import selectors
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

from binder.runtime.job import Job
from binder.runtime.lane import Slot
from binder.runtime.loops import LoopThread, Mailbox, call_on
from binder.runtime.outcomes import Outcome, Work
from binder.wire.failure import Failure, Reason

_IDLE_SECONDS = 60
_TURN_SECONDS = 0.005  # How long handlers that never wait may keep the loop from its other tasks.
_CANCELLED_ITSELF = Failure(Reason.EXCEPTION, "the handler cancelled its own task", retryable=True)

type _Errand = tuple[Callable[[], None], Callable[[], None]]


class Threads:
    """Made on demand, and daemons: unlike an executor's, one that is stuck in a handler cannot block the exit."""

    def __init__(self) -> None:
        self._idle: list[SimpleQueue[_Errand | None]] = []
        self._is_closed = False

    def submit(self, work: Callable[[], None], then: Callable[[], None]) -> None:
        """`then` runs once the thread is free again, so that what it sets off can reuse the thread."""
        try:
            self._idle.pop().put((work, then))
        except IndexError:
            errands: SimpleQueue[_Errand | None] = SimpleQueue()
            errands.put((work, then))
            threading.Thread(target=self._serve, args=[errands], name="binder-worker", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        for errands in list(self._idle):
            errands.put(None)

    def _serve(self, errands: SimpleQueue[_Errand | None]) -> None:
        while not self._is_closed and (errand := self._next(errands)):
            work, then = errand
            work()
            self._idle.append(errands)
            then()

    def _next(self, errands: SimpleQueue[_Errand | None]) -> _Errand | None:
        try:
            return errands.get(timeout=_IDLE_SECONDS)
        except Empty:
            try:
                self._idle.remove(errands)
            except ValueError:  # It was picked at the last moment.
                return errands.get()
            return None


class _PunctualSelector(selectors.DefaultSelector):
    """epoll rounds a wait up to whole milliseconds, which makes a handler's sleep of 10 ms a tenth longer."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout:
            with suppress(ValueError):  # `select` takes only low descriptors.
                select.select([self], [], [], timeout)
                timeout = 0
        return super().select(timeout)


class Tasks:
    """The handlers' event loop: the caller's, or else one of our own, made when first needed."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._given = loop
        self._own: LoopThread | None = None
        self._running: dict[Work, asyncio.Task[Any]] = {}

    def start(self) -> asyncio.AbstractEventLoop:
        if self._given:
            return self._given
        self._own = self._own or LoopThread("binder-handlers", asyncio.SelectorEventLoop(_PunctualSelector()))
        return self._own.loop

    async def finish[T](self, job: Work, task: asyncio.Task[T]) -> T:
        self._running[job] = task
        try:
            return await task
        finally:
            del self._running[job]

    def wait_from_thread(self, job: Work, coroutine: Coroutine[Any, Any, Any]) -> Any:
        async def caught() -> tuple[Any, BaseException | None]:
            try:
                return await coroutine, None
            except BaseException as error:  # A SystemExit would otherwise stop the loop.
                return None, error

        async def tracked() -> tuple[Any, BaseException | None]:
            return await self.finish(job, asyncio.create_task(caught(), eager_start=True))

        result, error = asyncio.run_coroutine_threadsafe(tracked(), self.start()).result()
        if error:
            raise error
        return result

    def interrupt(self, job: Job) -> None:
        call_on(self.start(), lambda: job in self._running and self._running[job].cancel())

    def close(self) -> None:
        if self._own:
            self._own.stop()


class ThreadRunner:
    def __init__(self, threads: Threads, run: Callable[[Job], Outcome], tasks: Tasks | None = None) -> None:
        """`tasks` is for a binding where some of the handlers are `async def`."""
        self._threads = threads
        self._run = run
        self._tasks = tasks

    def start(self, slot: Slot) -> None:
        self._threads.submit(partial(self._serve, slot), slot.finish)

    def _serve(self, slot: Slot) -> None:
        run = self._run
        for job in slot.jobs():
            job.outcome = copy_context().run(run, job)  # What one message sets, the next does not see.

    def interrupt(self, job: Job) -> None:
        if self._tasks:
            self._tasks.interrupt(job)

    def close(self) -> None:
        """The threads are shared, and closed by their owner."""


class TaskRunner:
    def __init__(self, tasks: Tasks, run: Callable[[Job], Coroutine[Any, Any, Outcome]]) -> None:
        self._tasks = tasks
        self._loop = tasks.start()
        self._run = run
        self._serving: set[asyncio.Task[None]] = set()
        self._post = Mailbox(self._loop, self._spawn).post

    def start(self, slot: Slot) -> None:
        self._post(slot)

    def _spawn(self, slots: list[Slot]) -> None:
        for slot in slots:
            task = asyncio.Task(self._serve(slot), loop=self._loop, context=Context(), eager_start=True)
            if not task.done():
                self._serving.add(task)
                task.add_done_callback(self._serving.discard)

    async def _serve(self, slot: Slot) -> None:
        run, loop = self._run, self._loop
        turn_ends = perf_counter() + _TURN_SECONDS
        for job in slot.jobs():
            task = asyncio.Task(run(job), loop=loop, eager_start=True)
            if not task.done():
                with suppress(asyncio.CancelledError):
                    await self._tasks.finish(job, task)
                turn_ends = perf_counter() + _TURN_SECONDS
            elif slot.began > turn_ends:
                await asyncio.sleep(0)
                turn_ends = perf_counter() + _TURN_SECONDS
            job.outcome = _CANCELLED_ITSELF if task.cancelled() else task.result()
        slot.finish()

    def interrupt(self, job: Job) -> None:
        self._tasks.interrupt(job)

    def close(self) -> None:
        """The loop is shared, and closed by its owner."""
