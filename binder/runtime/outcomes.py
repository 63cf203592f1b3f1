"""What one attempt at a message can come to. None means handled, with nothing to send."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Protocol, Self

from binder.wire.envelope import Delivery, Publication
from binder.wire.failure import Failure
from binder.wire.message import Handling


class End(StrEnum):
    """Endings with no error and no output. The values are the `outcome` label of the metrics."""

    SKIPPED = auto()
    UNHANDLED = auto()
    CANCELLED = auto()
    HANDED_BACK = auto()
    SUSPECTED = auto()
    NOT_STARTED = auto()


@dataclass(frozen=True)
class Sifted:
    """A batch was not handled, because these members, by position, cannot be read."""

    failures: dict[int, Failure]


type Outputs = list[tuple[str | None, Publication]]
"""Each with the binding that it is sent on, or None for a reply."""

type Outcome = Outputs | Failure | End | Sifted | None


class Work(Handling, Protocol):
    """What an attempt needs to know of a job, in this process or in a child."""

    @property
    def delivery(self) -> Delivery: ...
    @property
    def members(self) -> Sequence[Self]: ...
