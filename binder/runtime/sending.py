"""A caller's side of a send. The steps are written once, and a thread or a task does the waiting between them."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from weakref import WeakKeyDictionary, ref

from binder.errors import SendTimeoutError, StateError
from binder.runtime.loops import Io, Mailbox, call_on
from binder.runtime.publisher import Parcel, Receipt, Target
from binder.wire.envelope import Publication

_CHUNK = 128
_CHUNK_BYTES = 1024 * 1024
_CHUNK_SECONDS = 0.005  # A slow source must not keep its messages waiting for a full chunk.
_CHUNKS_IN_FLIGHT = 8


class _Wait:
    def done(self) -> None:
        """Called on the runtime's loop."""
        raise NotImplementedError


class _ThreadWait(_Wait):
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.lock.acquire()

    def done(self) -> None:
        self.lock.release()


class _TaskWait(_Wait):
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.future: asyncio.Future[None] = loop.create_future()
        self._mailbox = _mailbox_of(loop)

    def done(self) -> None:
        self._mailbox.post(self)

    def wake(self) -> None:
        if not self.future.done():
            self.future.set_result(None)


_mailboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, ref[Mailbox[_TaskWait]]] = WeakKeyDictionary()


def _mailbox_of(loop: asyncio.AbstractEventLoop) -> Mailbox[_TaskWait]:
    """Shared by the sends in flight on a loop, so that one wake-up serves a whole read's confirms."""
    known = _mailboxes.get(loop)
    if not (mailbox := known() if known else None):
        mailbox = Mailbox(loop, _wake_all)
        _mailboxes[loop] = ref(mailbox)
    return mailbox


def _wake_all(waits: list[_TaskWait]) -> None:
    for wait in waits:
        wait.wake()


def send(io: Io, target: Target, publications: Iterable[Publication], timeout: float) -> None:
    steps = _steps(io, target, publications, timeout, _ThreadWait)
    try:
        for wait in steps:
            wait.lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX))
    finally:
        steps.close()


async def asend(io: Io, target: Target, publications: Iterable[Publication], timeout: float) -> None:
    steps = _steps(io, target, publications, timeout, _TaskWait)
    try:
        for wait in steps:
            alarm = wait.future.get_loop().call_later(timeout, wait.wake)
            try:
                await wait.future
            finally:
                alarm.cancel()
    finally:
        steps.close()


def _steps[W: _Wait](
    io: Io, target: Target, publications: Iterable[Publication], timeout: float, new_wait: Callable[[], W]
) -> Generator[W]:
    """Yields what to wait for, `timeout` seconds at most. After an error, what has not yet gone out never does."""
    in_flight: deque[tuple[W, Receipt, list[Parcel]]] = deque()
    chunks = _chunks(publications, target)
    try:
        while True:
            while len(in_flight) < _CHUNKS_IN_FLIGHT and (parcels := next(chunks, None)):
                wait = new_wait()
                receipt = Receipt(parcels, wait.done)
                in_flight.append((wait, receipt, parcels))
                target.publisher.post(receipt)
            if not in_flight:
                return
            wait, receipt, parcels = in_flight[0]
            if receipt.remaining and target.publisher.is_closed:
                raise StateError("the application stopped before the broker confirmed the message")
            yield wait
            if receipt.remaining:
                raise _timed_out(target, timeout)
            for parcel in parcels:
                if parcel.error:
                    raise parcel.error
            in_flight.popleft()
    finally:
        if in_flight:
            for _, receipt, _ in in_flight:
                receipt.is_abandoned = True
            call_on(io.loop, target.publisher.forget_abandoned)


def _chunks(publications: Iterable[Publication], target: Target) -> Iterator[list[Parcel]]:
    chunk: list[Parcel] = []
    size = 0
    due = time.monotonic() + _CHUNK_SECONDS
    for publication in publications:
        chunk.append(Parcel(publication, target))
        size += len(publication.body)
        if len(chunk) == _CHUNK or size >= _CHUNK_BYTES or time.monotonic() > due:
            yield chunk
            chunk, size, due = [], 0, time.monotonic() + _CHUNK_SECONDS
    if chunk:
        yield chunk


def _timed_out(target: Target, timeout: float) -> SendTimeoutError:
    publisher = target.publisher
    why = (
        "it is short of memory or disk"
        if publisher.is_blocked
        else None
        if publisher.link.is_up
        else "it is unreachable"
    )
    return SendTimeoutError(
        f"the broker did not confirm within {timeout:g} s{f' ({why})' if why else ''}: the outcome is unknown"
    )
