"""Request and reply."""

import asyncio
import threading

import pytest
from pydantic import BaseModel

from binder import Binder, InvalidPayloadError, RequestFailedError, RequestTimeoutError, binding, load_text
from tests.support.services import QUORUM, jobs_config
from tests.support.waiting import until


class Square(BaseModel):
    value: int


@binding("jobs")
def square(number: int) -> Square:
    if number < 0:
        raise ValueError("too small")
    return Square(value=number**2)


def test_the_return_value_is_the_reply(broker, start):
    start(broker.url, jobs_config(), square)
    caller = start(broker.url, jobs_config())
    assert caller.request("jobs", 3, reply=Square, timeout=10) == Square(value=9)
    assert caller.request("jobs", 4) == {"value": 16}
    with pytest.raises(InvalidPayloadError):
        caller.request("jobs", 4, reply=int)


def test_a_final_failure_reaches_the_caller_and_is_still_kept(broker, start):
    app = start(broker.url, jobs_config("max-retries: 2, retry-delay: 20"), square)
    with pytest.raises(RequestFailedError, match="too small"):
        app.request("jobs", -1, timeout=10)
    assert broker.take("errors", 1)[0].headers["RetryCount"] == 2


def test_a_late_reply_is_dropped_and_counted(broker, start):
    release = threading.Event()
    app = start(broker.url, jobs_config(), binding("jobs")(lambda number: release.wait(10) and number))
    with pytest.raises(RequestTimeoutError, match=r"no reply to 'jobs' within 0\.5 s"):
        app.request("jobs", 1, timeout=0.5)
    release.set()
    assert app.request("jobs", 2, timeout=10) == 2
    assert app.snapshot().stats["jobs"].late_replies == 1


async def test_a_thousand_concurrent_requests_each_get_their_own_reply(broker):
    async with Binder(load_text(jobs_config("concurrency: 8, prefetch: 20"), broker=broker.url), [square]) as app:
        replies = await asyncio.gather(*(app.arequest("jobs", n, reply=Square, timeout=60) for n in range(1000)))
        with pytest.raises(RequestTimeoutError):
            await app.arequest("results", 1, timeout=0.2)
    assert [reply.value for reply in replies] == [n**2 for n in range(1000)]


def test_a_foreign_caller_gets_replies_but_no_failure_notice(rabbit, start):
    start(rabbit.url, jobs_config("max-attempts: 1"), square)
    rabbit.channel().queue_declare("answers", durable=True)
    for number in (b"-1", b"5"):
        rabbit.publish("jobs", "k", number, reply_to="answers", correlation_id=number.decode())
    rabbit.take("errors", 1)
    [reply] = rabbit.take("answers", 1)
    assert (reply.body, reply.properties.correlation_id, rabbit.depth("answers")) == (b'{"value":25}', "5", 0)


def test_a_reply_waits_out_the_callers_lost_connection(rabbit, relay, start):
    def cut_then_answer(number):
        relay.refuse()
        relay.cut()
        threading.Timer(0.3, relay.accept).start()
        return number

    start(
        rabbit.url,
        jobs_config(),
        binding("jobs")(lambda n: cut_then_answer(n) if n == 1 and once.acquire(False) else n),
    )
    once = threading.Lock()
    caller = start(relay.url, jobs_config())
    assert caller.request("jobs", 1, timeout=20) == 1
    caller.stop()
    until(lambda: not [queue for queue in rabbit.api("GET", "queues/{vhost}") if queue["name"].endswith(".reply")])


def test_a_text_reply_needs_no_type(embedded, start):
    app = start(embedded.url, jobs_config(), binding("jobs")(lambda _: "ok"))
    assert app.request("jobs", 1, timeout=float("inf")) == "ok"


def test_the_first_request_keeps_to_its_timeout_in_an_outage(relay, start):
    app = start(relay.url, jobs_config(), square)
    relay.refuse()
    relay.cut()
    until(lambda: len(app.health().problems) > 1)
    with pytest.raises(RequestTimeoutError):
        app.request("jobs", 1, timeout=0.2)


def test_a_suspect_still_gets_replies_from_its_own_process(binder_kit):
    @binding("results")
    def ask(number: int, app: Binder):
        answers.append(app.request("jobs", number, reply=Square, timeout=5).value)

    answers = []
    kit = binder_kit(yaml=jobs_config(more=f"default: {{consumer: {{{QUORUM}}}}}"), handlers=[ask, square])
    kit.crash_next(binding="results")
    kit.send("results", 3)
    kit.settle()
    assert answers == [9, 9]
