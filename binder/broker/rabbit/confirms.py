"""Matches the broker's confirms and returns to the publications they speak of."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from binder.broker.interface import Confirm
from binder.wire.envelope import Publication
from binder.wire.properties import Properties


class Confirms:
    def __init__(self, on_confirms: Callable[[Sequence[int], Confirm], None]) -> None:
        self._on_confirms = on_confirms
        self._published = 0
        self._unconfirmed: dict[int, Publication] = {}
        self._returned: set[int] = set()
        self._last_returned = 0
        self._news: dict[Confirm, list[int]] = {}

    def expect(self, publications: Sequence[Publication]) -> None:
        self._unconfirmed.update(enumerate(publications, self._published + 1))
        self._published += len(publications)

    def on_return(self, returned: Publication) -> None:
        """A return has no number. Returns come in the order of publishing, each before its confirm."""
        oldest = max(self._last_returned + 1, next(iter(self._unconfirmed), 1))
        suspects = []
        for number in range(oldest, self._published + 1):
            sent = self._unconfirmed.get(number)
            if (
                sent
                and sent.mandatory
                and (sent.exchange, sent.routing_key) == (returned.exchange, returned.routing_key)
            ):
                if sent.body == returned.body and _is_echo(returned.properties, sent.properties):
                    self._returned.add(number)
                    self._last_returned = number
                    return
                suspects.append(number)
        self._returned.update(suspects)  # A plugin rewrote it. Better a duplicate than a loss.

    def on_confirm(self, through: int, multiple: bool, *, accepted: bool) -> None:
        numbers = list(takewhile(through.__ge__, self._unconfirmed)) if multiple else [through]
        for number in numbers:
            del self._unconfirmed[number]
        if self._returned and (returned := self._returned.intersection(numbers)):
            self._returned -= returned
            self._news.setdefault(Confirm.UNROUTABLE, []).extend(sorted(returned))
            numbers = [number for number in numbers if number not in returned]
        if numbers:
            self._news.setdefault(Confirm.ACCEPTED if accepted else Confirm.REFUSED, []).extend(numbers)

    def hand_over(self) -> None:
        news, self._news = self._news, {}
        for verdict, numbers in news.items():
            self._on_confirms(numbers, verdict)


def _is_echo(returned: bytes, sent: bytes) -> bool:
    """Whether these are one message's properties, allowing for a stripped BCC and for what interceptors stamp."""
    if returned == sent:
        return True
    theirs, ours = Properties.decode(returned), Properties.decode(sent)
    ours.headers.pop("BCC", None)
    same_ids = (theirs.message_id, theirs.correlation_id) == (ours.message_id, ours.correlation_id)
    return same_ids and all(theirs.headers.get(name) == value for name, value in ours.headers.items())
