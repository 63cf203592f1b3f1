"""One message, or one batch of them, from its delivery to its ack."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Self

from binder.errors import StateError
from binder.runtime.outcomes import Outcome
from binder.wire.envelope import Delivery

if TYPE_CHECKING:
    from binder.runtime.session import Session


class Answer(Enum):
    """What the broker is told about a delivery."""

    ACK = auto()
    RETURN = auto()
    """Requeue at no cost, where the broker allows that."""
    REQUEUE = auto()
    """Requeue, and count it towards the delivery limit."""
    REJECT = auto()


@dataclass(slots=True)
class Bundle:
    """A Spring batch: one delivery, answered once all its messages are."""

    unanswered: int
    answer: Answer = Answer.ACK


class Job:
    # Defaults live on the class, so that making a job costs two assignments.
    outcome: Outcome = None
    attempt = 1
    crashes = 0
    seconds = 0.0
    """How long the latest attempt took."""
    members: Sequence[Self] = ()
    bundle: Bundle | None = None
    is_plain = True
    """Nothing about it keeps a success from being acked in bulk."""
    is_answered = False
    is_settled_by_hand = False
    is_taken_back = False
    is_stuck = False
    """Nowhere takes its dead letter for now."""
    cancelled = False
    timed_out = False

    def __init__(self, delivery: Delivery, session: Session) -> None:
        self.delivery = delivery
        self.session = session

    @classmethod
    def of_members(cls, members: Sequence[Self]) -> Self:
        batch = cls(members[0].delivery, members[0].session)
        batch.members, batch.is_plain = members, False
        return batch

    @property
    def messages(self) -> Sequence[Self]:
        return self.members or (self,)

    @property
    def queue(self) -> str:
        return self.session.inbox.queue

    @property
    def lost(self) -> bool:
        return (self.is_taken_back or self.session.is_lost) and not self.is_answered

    @property
    def stopping(self) -> bool:
        return self.session.lane.is_stopping

    def settle_by_hand(self, *, ack: bool, requeue: bool) -> None:
        if self.session.lane.consumer.acknowledge_mode != "manual":
            raise StateError("ack() and nack() need acknowledge-mode: manual; otherwise return or raise")
        for message in self.messages:
            message.is_settled_by_hand = True
            self.session.settle_by_hand(message, Answer.ACK if ack else Answer.REQUEUE if requeue else Answer.REJECT)
        self.is_settled_by_hand = True
