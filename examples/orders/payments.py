"""A payment provider that is not always there."""

from collections import Counter


class CardDeclined(Exception):
    """Trying again will not help, so the configuration marks it as not retryable."""


class FlakyGateway:
    def __init__(self, outages: int) -> None:
        self._outages = outages
        self._calls: Counter[str] = Counter()

    def charge(self, order_id: str, cents: int) -> str:
        self._calls[order_id] += 1
        if cents > 100_000:
            raise CardDeclined(f"the card for order {order_id} was declined")
        if self._calls[order_id] <= self._outages:
            raise ConnectionError("the payment gateway timed out")
        return f"receipt-{order_id}"
