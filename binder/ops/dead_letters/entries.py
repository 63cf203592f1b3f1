"""A dead letter as the `dlq` commands see it, and the choice of which ones they act on."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from binder.wire.dead_letter import DeadLetter
from binder.wire.failure import Reason
from binder.wire.headers import text_in


class Entry(DeadLetter):
    @property
    def id(self) -> str:
        """The message's own id, or else a digest that stays the same from one listing to the next."""
        if own := self.properties.message_id or text_in(self.properties.headers, "MessageId"):
            return own
        story = ascii((self.queue, self.reason, self.error, self.time)).encode()
        return hashlib.blake2b(story + self.body, digest_size=8).hexdigest()

    @property
    def was_unroutable(self) -> bool:
        return self.reason == Reason.UNROUTABLE and self.queue is None and self.exchange is not None

    @property
    def origin(self) -> str | None:
        """The queue in which it failed, or the exchange that could not route it."""
        return (self.exchange or self.routing_key) if self.was_unroutable else self.queue


@dataclass(frozen=True)
class Selection:
    """An entry must pass every test that is given, and match any one value of each."""

    origins: Collection[str] = ()
    reasons: Collection[str] = ()
    ids: Collection[str] = ()
    error: re.Pattern[str] | None = None
    """Searched for in the error text and in the exception's class name."""
    since: datetime | None = None
    limit: int | None = None

    def matches(self, entry: Entry) -> bool:
        return (
            (not self.origins or entry.origin in self.origins)
            and (not self.reasons or entry.reason in self.reasons)
            and (not self.ids or entry.id in self.ids)
            and (not self.since or (entry.time is not None and entry.time >= self.since))
            and (not self.error or any(self.error.search(text) for text in (entry.error, entry.exception) if text))
        )
