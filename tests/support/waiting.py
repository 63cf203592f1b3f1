"""Waiting for something to happen, instead of sleeping and hoping."""

import asyncio
import time


def until(condition, timeout=10):
    """The first truthy value of `condition()`. Fails the test if none comes in time."""
    pauses = _pauses(condition, timeout)
    while not (value := condition()):
        time.sleep(next(pauses))
    return value


async def eventually(condition, timeout=10):
    """`until` for a coroutine: the event loop keeps running."""
    pauses = _pauses(condition, timeout)
    while not (value := condition()):
        await asyncio.sleep(next(pauses))
    return value


def _pauses(condition, timeout):
    deadline = time.monotonic() + timeout
    pause = 0.002
    while time.monotonic() < deadline:
        yield (pause := min(pause * 1.5, 0.05))
    raise AssertionError(f"{getattr(condition, '__qualname__', condition)} is still false after {timeout} s")
