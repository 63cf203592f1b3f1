"""The ladder that a failing message climbs: call again, wait on the broker, dead-letter."""

from dataclasses import dataclass

from binder.config import ConsumerSettings
from binder.topology.model import Inbox
from binder.wire.failure import Failure, Reason, causes, class_name

DEFAULT_CRASH_LIMIT = 2  # for a child process's deaths, where the queue has no limit of its own


@dataclass(frozen=True)
class RetryLater:
    delay_ms: int
    failed_deliveries: int


@dataclass(frozen=True)
class SendToDeadLetters:
    failed_deliveries: int


@dataclass(frozen=True)
class Reject:
    """Leave it to the broker, as `republish-to-dlq: false` asks."""

    requeue: bool


@dataclass(frozen=True)
class Drop:
    """Log and ack, as `error-queue: null` asks."""


type Verdict = RetryLater | SendToDeadLetters | Reject | Drop


def is_retryable(error: BaseException, consumer: ConsumerSettings) -> bool:
    """The nearest listed class decides, for the error or else for what caused it."""
    listed = consumer.retryable_exceptions
    for link in causes(error) if listed else ():
        for kind in type(link).__mro__:
            for name in (class_name(kind), f"{kind.__module__}.{kind.__qualname__}", _public_name(kind)):
                if name in listed:
                    return listed[name]
    return consumer.default_retryable


def _public_name(kind: type) -> str:
    """Libraries export from their top package what they define deeper down: `json.JSONDecodeError`."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__qualname__}"


def back_off(failure: Failure, attempt: int, crashes: int, consumer: ConsumerSettings, inbox: Inbox) -> float | None:
    """Seconds until the handler is called again on this delivery, or None if it is not. `crashes` includes this one."""
    if failure.reason is Reason.CRASH:
        limit = DEFAULT_CRASH_LIMIT if inbox.delivery_limit is None else inbox.delivery_limit
        return 0 if crashes <= limit else None
    if not failure.retryable or attempt >= consumer.max_attempts:
        return None
    try:
        interval = consumer.back_off_initial_interval * consumer.back_off_multiplier ** (attempt - 1)
    except OverflowError:
        interval = consumer.back_off_max_interval
    return min(interval, consumer.back_off_max_interval) / 1000


def decide(failure: Failure, failed_before: int, consumer: ConsumerSettings, inbox: Inbox) -> Verdict:
    """What becomes of a delivery whose attempts are spent."""
    failed = failed_before + (failure.reason in (Reason.EXCEPTION, Reason.TIMEOUT, Reason.CRASH, Reason.OUTPUT))
    if failure.retryable and failed < consumer.max_retries:
        return RetryLater(consumer.retry_delay[min(failed, len(consumer.retry_delay)) - 1], failed)
    if not consumer.republish_to_dlq:
        if failure.retryable and consumer.requeue_rejected and consumer.max_attempts == consumer.max_retries == 1:
            return Reject(requeue=True)
        if inbox.dead_letter_route:
            return Reject(requeue=False)
    return SendToDeadLetters(failed) if inbox.dead_letter_route or inbox.error_queue else Drop()


def is_last_chance(returns: int, inbox: Inbox) -> bool:
    """Whether one more crash would make the broker delete the message, for want of a dead-letter exchange."""
    unprotected = inbox.delivery_limit is not None and not inbox.dead_letter_route and inbox.error_queue is not None
    return unprotected and returns >= max(1, inbox.delivery_limit or 0)
