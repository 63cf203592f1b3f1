"""Runs a long operation: a progress bar at a terminal, and a stop that leaves nothing half done."""

import asyncio
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from binder.cli.options import console
from binder.ops.watch import Watch
from binder.text import printable

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class _Bar(Watch):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress
        self._task = progress.add_task("Connecting", total=None)

    def begin(self, activity: str, total: int) -> None:
        self._progress.reset(self._task, description=printable(activity), total=total)

    def advance(self, count: int) -> None:
        self._progress.advance(self._task, count)


def work[T](operation: Callable[[Watch], Awaitable[T]]) -> tuple[T, bool]:
    """The operation's result, and whether a signal cut it short."""
    with ExitStack() as stack:
        watch = Watch()
        if sys.stderr.isatty():
            columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
            progress = Progress(*columns, TimeRemainingColumn(), console=console(stderr=True), transient=True)
            watch = _Bar(stack.enter_context(progress))
        return asyncio.run(_until_signalled(operation, watch)), watch.is_stopping


async def _until_signalled[T](operation: Callable[[Watch], Awaitable[T]], watch: Watch) -> T:
    loop = asyncio.get_running_loop()

    def on_signal() -> None:
        watch.stop()
        for number in _SIGNALS:  # A second one is obeyed at once.
            loop.remove_signal_handler(number)

    with suppress(NotImplementedError, RuntimeError):  # On Windows, or off the main thread
        for number in _SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup
                loop.add_signal_handler(number, on_signal)
    return await operation(watch)
