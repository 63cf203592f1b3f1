"""From a job's outcome to the broker's answer. Nothing is acked before all that follows from it is confirmed.

Each job's way there is a script: a generator that yields the parcels it needs confirmed, or seconds to wait. Scripts
that start together advance together, so a hundred jobs cost one write, one confirm and one ack.
"""

from collections.abc import Callable, Generator, Iterable, Mapping
from functools import partial
from itertools import groupby
from logging import ERROR, INFO, WARNING
from operator import attrgetter

from binder.errors import BinderError
from binder.failure.policy import Drop, Reject, RetryLater, SendToDeadLetters, decide
from binder.runtime.job import Answer, Job
from binder.runtime.lane import Lane
from binder.runtime.loops import pauses
from binder.runtime.outcomes import End
from binder.runtime.publisher import Parcel, Receipt, Target
from binder.runtime.routes import Routes
from binder.runtime.session import Session
from binder.wire import headers as names
from binder.wire.copies import for_audit, for_dead_letter, for_retry, for_transfer
from binder.wire.envelope import Publication
from binder.wire.failure import Failure, Reason
from binder.wire.properties import Properties
from binder.wire.replies import failure_reply

type Script[T] = Generator[list[Parcel] | float, None, T]

_RETRY_MARK = names.RETRY_QUEUE.encode()


class Settlement:
    def __init__(self, lane: Lane, routes: Routes, outputs: Mapping[str, Target]) -> None:
        self._lane = lane
        self._consumer = lane.consumer
        self._stats = lane.stats
        self._routes = routes
        self._outputs = outputs
        self._is_manual = lane.consumer.acknowledge_mode == "manual"
        self._acks_in_bulk = not (self._is_manual or lane.consumer.audit_enabled)

    def settle(self, session: Session, jobs: list[Job]) -> None:
        if self._acks_in_bulk and not session.is_lost:
            tags = [job.delivery.tag for job in jobs if job.outcome is None and job.is_plain]
            if tags:
                session.flush(tags)
                session.unsettled -= len(tags)
                self._stats.outcomes["handled"] += len(tags)
            if len(tags) == len(jobs):
                return
            jobs = [job for job in jobs if job.outcome is not None or not job.is_plain]
        self._advance(session, map(self._script, jobs))

    def settle_by_hand(self, job: Job, answer: Answer) -> None:
        session = job.session
        if session.kept.pop(job, None):
            session.unsettled -= 1
            self._lane.io.loop.call_soon(self._lane.changed.notify)
        if answer is not Answer.REJECT:
            session.answer(job, answer)
            session.flush()
        elif not job.is_answered:  # A stand-in takes the delivery to the dead letters while the handler goes on.
            stand_in = Job(job.delivery, session)
            stand_in.bundle, stand_in.outcome = job.bundle, Failure(Reason.REJECTED, "the handler rejected it")
            job.is_answered = True
            session.unsettled += 1
            self.settle(session, [stand_in])

    def _advance(self, session: Session, scripts: Iterable[Script[None]]) -> None:
        parcels: list[Parcel] = []
        waiting = []
        for script in scripts:
            step = next(script, None)
            if isinstance(step, list):
                parcels += step
                waiting.append(script)
            elif step is not None:
                self._lane.io.spawn(self._advance_after(step, session, script))
        session.flush()
        if parcels:
            Receipt(parcels, partial(self._advance, session, waiting))
            for publisher, own in groupby(parcels, attrgetter("target.publisher")):
                publisher.send(own)
        self._lane.changed.notify()

    async def _advance_after(self, seconds: float, session: Session, script: Script[None]) -> None:
        await self._lane.io.sleep(seconds, unless=self._lane.stopping)
        self._advance(session, [script])

    def _script(self, job: Job) -> Script[None]:
        if job.cancelled:
            job.outcome = End.CANCELLED
        elif isinstance(job.outcome, list) and not job.lost:
            parcels = [Parcel(each, self._outputs[to] if to else self._routes.direct) for to, each in job.outcome]
            job.outcome = None
            yield parcels
            for parcel in parcels:
                if parcel.error:
                    job.outcome = Failure.of(parcel.error, Reason.OUTPUT)
        if job.members:
            for member in job.members:
                member.outcome = job.outcome
            return self._advance(job.session, map(self._script, job.members))
        if job.lost:
            job.session.report(WARNING, "delivery_lost", job, "went back to the broker, so its result is discarded")
            return self._close(job, Answer.RETURN, "lost")
        match job.outcome:
            case None:
                yield from self._handled(job)
            case Failure() as failure:
                yield from self._failed(job, failure)
            case End.SUSPECTED:
                yield from self._suspected(job)
            case End.HANDED_BACK:
                yield from self._handed_back(job)
            case End() as end:
                if end is not End.SKIPPED:
                    self._report_end(job, end)
                self._close(job, Answer.ACK, end.value)
        return None

    def _report_end(self, job: Job, end: End) -> None:
        if end is End.CANCELLED:
            return job.session.report(INFO, "cancelled", job, "was cancelled")
        kind = names.type_in(Properties.decode(job.delivery.properties).headers, self._consumer.type_header)
        return job.session.report(WARNING, "unhandled", job, f"is dropped: no handler takes type {str(kind)[:200]!r}")

    def _close(self, job: Job, answer: Answer | None, outcome: str) -> None:
        if answer:
            job.session.answer(job, answer)
        if job.is_answered:
            job.session.unsettled -= 1
        else:
            job.session.keep(job)
        self._stats.outcomes[outcome] += 1

    def _published(self, publication: Publication, target: Target) -> Script[BinderError | None]:
        parcel = Parcel(publication, target)
        yield [parcel]
        if parcel.error:
            target.is_declared = False  # Somebody may have deleted or unbound its queue.
        return parcel.error

    def _copied(self, copy: Callable[[], Publication], target: Target) -> Script[BinderError | None]:
        """The second try comes after the target has been declared afresh."""
        return (yield from self._published(copy(), target)) and (yield from self._published(copy(), target))

    def _handled(self, job: Job) -> Script[None]:
        if audit := job.session.inbox.audit_queue:
            copy = partial(for_audit, job.delivery, audit.name, job.queue)
            if error := (yield from self._copied(copy, self._routes.audit)):
                job.outcome = failure = Failure.of(error, Reason.OUTPUT)
                return (yield from self._failed(job, failure))
        return self._close(job, None if self._is_manual else Answer.ACK, "handled")

    def _failed(self, job: Job, failure: Failure) -> Script[None]:
        session, delivery = job.session, job.delivery
        if job.is_settled_by_hand and failure.reason is not Reason.OUTPUT:
            session.report(ERROR, "failed_after_ack", job, "failed after its handler had settled it")
            return self._close(job, None, "handled")
        headers = Properties.decode(delivery.properties).headers if _RETRY_MARK in delivery.properties else {}
        failed_before = names.failed_deliveries(headers, job.queue)
        verdict = decide(failure, failed_before, self._consumer, session.inbox)
        if isinstance(verdict, Reject) and (job.bundle or job.is_answered):  # Only a whole, unacked delivery can be.
            verdict = SendToDeadLetters(failed_before + 1) if self._routes.dead_letters else Drop()
        match verdict:
            case RetryLater(delay_ms, failed):
                copy = partial(for_retry, delivery, session.inbox.retry_queues[delay_ms].name, job.queue, failed)
                if error := (yield from self._copied(copy, self._routes.retries)):
                    session.report(ERROR, "retry_failed", job, f"cannot wait for a retry ({error})")
                    return (yield from self._dead_lettered(job, failure, failed))
                self._stats.retries["delayed"] += 1
                session.report(WARNING, "retry_later", job, f"failed, and comes back in {delay_ms / 1000:g} s")
                self._close(job, Answer.ACK, "retried")
            case SendToDeadLetters(failed):
                yield from self._dead_lettered(job, failure, failed)
            case Reject(requeue=True):
                session.report(WARNING, "requeued", job, "failed, and goes back to its queue")
                yield self._consumer.back_off_initial_interval / 1000  # Never a tight loop.
                self._close(job, Answer.REQUEUE, "requeued")
            case Reject():
                yield from self._tell_requester(job, failure)
                session.report(ERROR, "dead_lettered", job, "is rejected, for the broker to dead-letter")
                self._stats.dead_letters[failure.reason.value] += 1
                self._close(job, Answer.REJECT, "dead_lettered")
            case Drop():
                yield from self._tell_requester(job, failure)
                session.report(ERROR, "dropped", job, "failed, and is dropped as error-queue is null")
                self._close(job, Answer.ACK, "dropped")
        return None

    def _dead_lettered(self, job: Job, failure: Failure, failed: int) -> Script[None]:
        """With nowhere that takes the copy, the delivery stays unacked for as long as that lasts."""
        session = job.session
        for pause in pauses():
            if pause:
                job.is_stuck = True
                yield pause
                if job.stopping:
                    return (yield from self._handed_back(job))
            for queue, route, target in self._routes.dead_letters:
                if job.lost or self._routes.publisher.is_closed:
                    return self._close(job, Answer.RETURN, "lost")
                limit = self._routes.publisher.max_properties
                copy = partial(for_dead_letter, job.delivery, route, failure, job.queue, failed, limit)
                if error := (yield from self._published(copy(), target)):
                    session.report(ERROR, "dead_letter_failed", job, f"cannot be put in {queue!r} ({error})")
                    continue
                yield from self._tell_requester(job, failure)
                session.report(ERROR, "dead_lettered", job, f"is dead-lettered to {queue!r}", dead_letter_queue=queue)
                self._stats.dead_letters[failure.reason.value] += 1
                return self._close(job, Answer.ACK, "dead_lettered")
        return None

    def _tell_requester(self, job: Job, failure: Failure) -> Script[None]:
        if not job.session.subscription.reads_dead_letters and (reply := failure_reply(job.delivery, failure)):
            yield [Parcel(reply, self._routes.direct)]

    def _suspected(self, job: Job) -> Script[None]:
        assert job.session.inbox.suspect_queue
        copy = partial(for_transfer, job.delivery, job.session.inbox.suspect_queue.name)
        if error := (yield from self._copied(copy, self._routes.suspects)):
            job.session.report(ERROR, "suspect_failed", job, f"runs among others, as it cannot be set aside ({error})")
            job.outcome = None
            return job.session.offer([Job.of_members([job]) if self._consumer.batch_mode else job])
        job.session.report(WARNING, "suspected", job, "was in flight during a crash, so it will run alone")
        return self._close(job, Answer.ACK, End.SUSPECTED.value)

    def _handed_back(self, job: Job) -> Script[None]:
        session, answer = job.session, Answer.RETURN
        needs_copy = not session.inbox.is_ordered and (job.bundle or not session.returns_are_free)
        if (needs_copy or job.is_answered) and not job.is_settled_by_hand:
            error = yield from self._published(for_transfer(job.delivery, session.queue), self._routes.direct)
            answer = Answer.RETURN if error else Answer.ACK
        self._close(job, answer, End.HANDED_BACK.value)
