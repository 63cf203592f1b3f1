"""What only the embedded broker has: a clock of the test's choosing, observers, and users on several threads."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from binder.broker import Confirm, Refusal
from binder.broker.memory import MemoryBroker
from binder.clock import VirtualClock
from binder.topology.model import Bind, Exchange
from tests.support.client import CLASSIC, DEAD, Client, bodies, headers_of
from tests.support.waiting import eventually


@pytest.fixture
def timeless():
    clock = VirtualClock()
    MemoryBroker.register("timeless", memory := MemoryBroker(clock))

    def advance(seconds):
        until = clock.now() + seconds
        while clock.step(until):
            pass

    yield SimpleNamespace(url="memory://timeless", memory=memory, advance=advance)
    MemoryBroker.forget("timeless")


async def test_expiry_follows_the_clock(timeless):
    async with Client.open(timeless) as client:
        await client.dead_letter_queue()
        await client.queue("jobs", CLASSIC | DEAD | {"x-message-ttl": 3_600_100, "x-expires": 7_200_000})
        await client.fill("jobs", "a")
        timeless.advance(0.1)
        await client.fill("jobs", "b")
        timeless.advance(3599.9)
        assert timeless.memory.peek("dlq") == []
        timeless.advance(0.1)
        assert (bodies(timeless.memory.peek("dlq")), bodies(timeless.memory.peek("jobs"))) == (["a"], ["b"])
        timeless.advance(3600)
        with pytest.raises(Refusal, match="no queue 'jobs'"):
            await client.channel.depth("jobs")


async def test_a_delayed_exchange_routes_when_the_delay_is_over(timeless):
    async with Client.open(timeless) as client:
        await client.queue("jobs")
        await client.declare(Exchange("later", "x-delayed-message", arguments={"x-delayed-type": "topic"}))
        await client.declare(Bind("later", "jobs", "a.*"))
        assert await client.publish("later", "a.b", "slow", headers={"x-delay": 10_000}) is Confirm.UNROUTABLE
        await client.publish("later", "a.b", "quick", headers={"x-delay": 1000}, mandatory=False)
        await client.publish("later", "a.b", "now")
        assert bodies(timeless.memory.peek("jobs")) == ["now"]
        timeless.advance(10)
        arrived = await client.drain("jobs")
        assert (bodies(arrived), headers_of(arrived[2])) == (["now", "quick", "slow"], {"x-delay": -10_000})


async def test_observers_and_counters(embedded):
    memory, published, enqueued = embedded.memory, [], []
    memory.on_publish.append(lambda publication: published.append(publication.routing_key))
    memory.on_enqueue.append(lambda queue, delivery: enqueued.append((queue, delivery.body)))
    async with Client.open(embedded) as client:
        await client.dead_letter_queue()
        await client.queue("jobs", CLASSIC | DEAD)
        await client.publish("", "nowhere")
        await client.fill("jobs", "a")
        worker = await client.subscribe("jobs")
        assert memory.in_transit == 0

        before = memory.activity
        worker.channel.nack(1)
        assert (memory.in_transit, len(worker.deliveries)) == (1, 1)
        assert memory.activity > before
        await worker.has(2)
        worker.channel.reject(2, requeue=False)
    assert (published, enqueued) == (["nowhere", "jobs"], [("jobs", b"a"), ("dlq", b"a")])


def test_applications_on_several_threads_share_one_broker(embedded):
    handled = []

    async def application(name):
        async with Client.open(embedded) as client:
            await client.queue("jobs")

            def on_deliveries(deliveries):
                handled.extend(bodies(deliveries))
                channel.ack([delivery.tag for delivery in deliveries])

            channel = await client.connection.channel()
            await channel.consume("jobs", on_deliveries, pytest.fail, prefetch=7, tag=name)
            for batch in range(20):
                await client.fill("jobs", [f"{name}-{batch}-{number}" for number in range(50)])
            await eventually(lambda: len(handled) >= 4000)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: asyncio.run(application(name)), "abcd"))
    assert len(handled) == len(set(handled)) == 4000
