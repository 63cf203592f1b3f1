"""The time that back-off, timeouts and the embedded broker's expiry run on. Tests swap in a virtual one."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(order=True, slots=True)
class Timer:
    due: float
    order: int
    callback: Callable[[], object] | None = field(compare=False)

    def cancel(self) -> None:
        self.callback = None


class Clock:
    """Real time. Thread-safe. Callbacks run on the clock's own thread, so they must be brief."""

    def __init__(self) -> None:
        self._timers: list[Timer] = []
        self._order = itertools.count()
        self._changed = threading.Condition()
        self._ticking = False
        self._sweep_at = 64

    def now(self) -> float:
        return time.monotonic()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(self.now() + seconds, next(self._order), callback)
        with self._changed:
            if len(self._timers) >= self._sweep_at:  # Cancelled hour-long timeouts would otherwise pile up.
                self._timers = sorted(live for live in self._timers if live.callback)
                self._sweep_at = 2 * len(self._timers) + 64
            heapq.heappush(self._timers, timer)
            if self._timers[0] is timer:
                self._wake()
        return timer

    def _wake(self) -> None:
        self._changed.notify()
        if not self._ticking:
            self._ticking = True
            threading.Thread(target=self._tick, name="binder-clock", daemon=True).start()

    def _tick(self) -> None:
        while timer := self._wait_for_next():
            if callback := timer.callback:
                callback()

    def _wait_for_next(self) -> Timer | None:
        with self._changed:
            while self._timers:
                remaining = self._timers[0].due - self.now()
                if remaining <= 0 or not self._timers[0].callback:
                    return heapq.heappop(self._timers)
                self._changed.wait(remaining)
            self._ticking = False
            return None


class VirtualClock(Clock):
    """Time that moves only through `step`, which runs callbacks on the caller's thread."""

    def __init__(self) -> None:
        super().__init__()
        self._now = 0.0

    def now(self) -> float:
        return self._now

    def _wake(self) -> None:
        """Nothing waits on a virtual clock."""

    def step(self, until: float) -> bool:
        """Move to the next timer that is due by `until` and run it. With none, move to `until` and return False."""
        with self._changed:
            # The margin absorbs float error: three waits of 0.1 s are due after 0.3 s.
            if not self._timers or self._timers[0].due > until + 1e-9:
                self._now = max(self._now, until)
                return False
            timer = heapq.heappop(self._timers)
            self._now = max(self._now, timer.due)
        if callback := timer.callback:
            callback()
        return True
