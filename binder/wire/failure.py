"""Why a message failed, as text that fits in headers and keeps no stack frame alive."""

import traceback
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import lru_cache
from typing import Self

from binder.text import clip

MAX_MESSAGE = 1024  # Java reads a longer header as a LongString, and code that expects a String throws.
MAX_STACKTRACE = 32 * 1024
_MAX_CAUSES = 20


class Reason(StrEnum):
    """binder's reasons. The broker's own are `delivery_limit`, `expired`, `maxlen` and `rejected`."""

    EXCEPTION = auto()
    TIMEOUT = auto()
    CRASH = auto()
    UNDECODABLE = auto()
    INVALID = auto()
    UNHANDLED = auto()
    OUTPUT = auto()
    UNROUTABLE = auto()
    REJECTED = auto()
    DELIVERY_LIMIT = auto()
    ACK_TIMEOUT = auto()


@dataclass(frozen=True, slots=True)
class Failure:
    reason: Reason
    message: str
    exception: str | None = None
    """The exception's dotted class name."""
    stacktrace: str = ""
    retryable: bool = False

    @classmethod
    def of(cls, error: BaseException, reason: Reason, *, retryable: bool = False) -> Self:
        message = clip(_text(error), MAX_MESSAGE) or type(error).__name__
        return cls(reason, message, class_name(type(error)), shorten(_stacktrace(error), MAX_STACKTRACE), retryable)

    @property
    def is_terminal(self) -> bool:
        """The message itself is at fault, so no handler was called."""
        return self.reason in (Reason.UNDECODABLE, Reason.INVALID)


def class_name(kind: type) -> str:
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def causes(error: BaseException) -> list[BaseException]:
    """The error and what led to it, as a traceback shows them, outermost first."""
    chain = [error]
    while len(chain) < _MAX_CAUSES:
        last = chain[-1]
        earlier = last.__cause__ if last.__suppress_context__ else last.__context__
        if earlier is None or any(earlier is seen for seen in chain):
            break
        chain.append(earlier)
    return chain


def shorten(stacktrace: str, size: int) -> str:
    """Cut the middle: Python prints the root cause first and the final error last."""
    data = stacktrace.encode(errors="backslashreplace")
    if len(data) <= size:
        return data.decode()
    gap = b"\n[...]\n"
    half = (size - len(gap)) // 2
    return (data[:half] + gap + data[-half:]).decode(errors="ignore") if half > 0 else ""


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _stacktrace(error: BaseException) -> str:
    """As `traceback.format_exception`, but a storm of one error reads and parses the source only once."""
    blocks = []
    for link in reversed(causes(error)):
        if isinstance(link, BaseExceptionGroup):
            blocks.append("".join(traceback.format_exception(link, chain=False)))
            continue
        steps = []
        step = link.__traceback__
        while step:
            steps.append((step.tb_frame.f_code.co_filename, step.tb_lineno, step.tb_frame.f_code.co_name))
            step = step.tb_next
        notes = "".join(f"{note}\n" for note in getattr(link, "__notes__", ()))
        summary = ": ".join(filter(None, [class_name(type(link)), clip(_text(link), 4 * MAX_MESSAGE)]))
        blocks.append(f"{_frames(tuple(steps))}{summary}\n{notes}")
    return "\nThe above exception led to the following one:\n\n".join(blocks)


@lru_cache(maxsize=256)
def _frames(steps: tuple[tuple[str, int, str], ...]) -> str:
    frames = traceback.StackSummary(traceback.FrameSummary(*step) for step in steps)
    return "Traceback (most recent call last):\n" + "".join(frames.format()) if steps else ""
