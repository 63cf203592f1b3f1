"""Carries news from the broker, on whichever thread it happens, to one connection's event loop."""

import asyncio
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from binder.broker.memory.host import VirtualHost


class Mailbox:
    """Callbacks run in the order they were posted. Posting needs the host's lock."""

    def __init__(self, host: VirtualHost) -> None:
        self.loop = asyncio.get_running_loop()
        self._host = host
        self._callbacks: list[Callable[[], object]] = []
        self._batches: dict[Hashable, list[Any]] = {}
        self._unfinished = 0

    @property
    def in_transit(self) -> int:
        return 0 if self.loop.is_closed() else self._unfinished

    def post(self, callback: Callable[[], object]) -> None:
        if not self._callbacks:
            with suppress(RuntimeError):  # The loop has closed, so nobody is left to tell.
                self.loop.call_soon_threadsafe(self._deliver)
        self._callbacks.append(callback)
        self._unfinished += 1

    def post_item[T](self, batch: Hashable, callback: Callable[[list[T]], object], item: T) -> None:
        """Items posted to one `batch` before the loop gets to them arrive in one call."""
        if (items := self._batches.get(batch)) is None:
            items = self._batches[batch] = []
            self.post(partial(callback, items))
        items.append(item)

    async def caught_up(self) -> None:
        """Wait for all that has been posted so far."""
        arrived = asyncio.Event()
        with self._host.lock:
            self.post(arrived.set)
        await arrived.wait()

    def _deliver(self) -> None:
        with self._host.lock:
            callbacks, self._callbacks, self._batches = self._callbacks, [], {}
        for callback in callbacks:
            try:
                callback()
            except Exception as error:  # One listener's fault must not cost the others their news.
                self.loop.call_exception_handler({"message": "A broker callback failed", "exception": error})
        with self._host.lock:
            self._unfinished -= len(callbacks)
            self._host.activity += 1
