"""Publishes a batch and waits for the broker's word on each message, for commands that then remove the originals."""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from binder.broker import Channel, Confirm, Connection, Refusal, connect
from binder.config import ConnectionSettings
from binder.errors import SendRefusedError, SendTimeoutError
from binder.wire.envelope import Delivery, Publication
from binder.wire.properties import Properties

_CONFIRM_SECONDS = 60
_PROBLEMS = {
    Confirm.ACCEPTED: None,
    Confirm.REFUSED: "the broker refused it: is the queue full?",
    Confirm.UNROUTABLE: "no queue receives it",
}


@asynccontextmanager
async def connected(settings: ConnectionSettings, name: str) -> AsyncIterator[Connection]:
    connection = await connect(settings, name)
    try:
        yield connection
    finally:
        await connection.close()


class Courier:
    """Give it a connection of its own: a resource alarm stops the broker from reading one that publishes."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._channel: Channel | None = None
        self._published = 0
        self._confirms: dict[int, Confirm] = {}
        self._news = asyncio.Event()

    async def check(self) -> None:
        """Raise now, before any message has been taken from a queue, if the broker would accept no copy of it."""
        probe = Publication("", f"binder.nowhere.{uuid.uuid4().hex}", Properties().encode(), b"", mandatory=False)
        if problem := (await self.send([probe]))[0]:
            raise SendRefusedError(f"this needs permission to write to the default exchange: {problem}")

    def fitted(self, copy: Publication, original: Delivery) -> Publication:
        """Where the headers that a copy adds would overflow the frame, it goes without them."""
        fits = len(copy.properties) <= self._connection.max_properties
        return copy if fits else replace(copy, properties=original.properties)

    async def send(self, publications: Sequence[Publication]) -> list[str | None]:
        """For each publication, None if a queue has it, or else what went wrong."""
        problems: list[str | None] = [None] * len(publications)
        # A refusal closes the channel, so one missing or forbidden exchange must not share a batch with the others.
        by_exchange: defaultdict[str, list[int]] = defaultdict(list)
        for place, publication in enumerate(publications):
            if len(publication.properties) > self._connection.max_properties:
                problems[place] = "its headers do not fit in a frame"
            else:
                by_exchange[publication.exchange].append(place)
        for places in by_exchange.values():
            answers = await self._send_together([publications[place] for place in places])
            for place, problem in zip(places, answers, strict=True):
                problems[place] = problem
        return problems

    async def _send_together(self, publications: Sequence[Publication]) -> list[str | None]:
        channel = await self._open_channel()
        numbers = range(self._published + 1, self._published + 1 + len(publications))
        self._published += len(publications)
        self._confirms.clear()
        channel.publish(publications)
        while len(self._confirms) < len(numbers) and not channel.closed.done():
            await self._hear()
        refusal = channel.closed.result() if channel.closed.done() else None
        if refusal and not isinstance(refusal, Refusal):
            raise refusal
        return [_PROBLEMS[self._confirms[number]] if number in self._confirms else str(refusal) for number in numbers]

    async def _open_channel(self) -> Channel:
        if not self._channel or self._channel.closed.done():
            self._channel, self._published = await self._connection.channel(), 0
            self._channel.closed.add_done_callback(lambda _: self._news.set())
            await self._channel.confirm(self._on_confirms)
        return self._channel

    async def _hear(self) -> None:
        self._news.clear()
        try:
            await asyncio.wait_for(self._news.wait(), _CONFIRM_SECONDS)
        except TimeoutError:
            alarm = ", as it has a memory or disk alarm" if self._connection.blocked else ""
            raise SendTimeoutError(f"the broker has confirmed nothing for {_CONFIRM_SECONDS} s{alarm}") from None

    def _on_confirms(self, numbers: Sequence[int], confirm: Confirm) -> None:
        self._confirms.update(dict.fromkeys(numbers, confirm))
        self._news.set()
