"""How a long operation reports its progress, and learns that it should stop."""

import asyncio
from contextlib import suppress


class Watch:
    """This one shows nothing. An operation that is asked to stop first settles the page that it has taken."""

    def __init__(self) -> None:
        self._stop = asyncio.Event()

    def begin(self, activity: str, total: int) -> None:
        """A step of about `total` messages begins."""

    def advance(self, count: int) -> None:
        """That many more are done."""

    def stop(self) -> None:
        self._stop.set()

    @property
    def is_stopping(self) -> bool:
        return self._stop.is_set()

    async def sleep(self, seconds: float) -> None:
        """Ends early on `stop`."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stop.wait(), seconds)
