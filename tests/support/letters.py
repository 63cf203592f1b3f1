"""Dead letters as each kind of writer leaves them, and ways to put many on a broker and to run a command on them."""

import asyncio
import json
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import NamedTuple

from binder.broker import Confirm
from binder.cli import main
from binder.topology.model import Queue
from binder.wire.copies import for_dead_letter
from binder.wire.envelope import Delivery, Publication
from binder.wire.failure import Failure, Reason
from binder.wire.fields import Long
from binder.wire.properties import Properties
from tests.support.client import Client

JAVA_TRACE = (
    "org.springframework.messaging.MessageHandlingException: error occurred in message handler\n"
    "\tat org.springframework.integration.Handler.handle(Handler.java:1)\n"
    "Caused by: java.lang.IllegalStateException: no network\n"
    "\tat org.example.Worker.run(Worker.java:2)\n"
)


def delivered(publication):
    return Delivery(1, False, publication.exchange, publication.routing_key, publication.properties, publication.body)


def by_binder(body, queue="jobs", error="boom", exception="ValueError", reason=Reason.EXCEPTION, **properties):
    original = Delivery(1, False, "events", "run", Properties(**properties).encode(), str(body).encode())
    failure = Failure(reason, error, exception, f"Traceback\n{exception}: {error}\n")
    return for_dead_letter(original, ("", "dlq"), failure, queue, 2, 100_000)


def by_spring(body, queue="jobs", **headers):
    """It goes to the exchange `DLX`, with the queue's name as its key."""
    headers = {
        "x-exception-message": "no network",
        "x-exception-stacktrace": JAVA_TRACE,
        "x-original-exchange": "events",
        "x-original-routingKey": "run",
        "retry-count": Long(1),
    } | headers
    return Publication("DLX", queue, Properties(headers=headers, priority=0).encode(), body.encode())


def by_service_connect(body, **headers):
    headers = {"Exception": "no stock\nError: no stock\n    at run (worker.js:1)", "RetryCount": 3} | headers
    return Publication("", "dlq", Properties(headers=headers).encode(), body.encode())


def death(queue="jobs", reason="delivery_limit", exchange="events", key="run"):
    time = datetime(2026, 5, 4, 3, 2, 1, tzinfo=UTC)
    return {
        "count": Long(1),
        "reason": reason,
        "queue": queue,
        "time": time,
        "exchange": exchange,
        "routing-keys": [key],
    }


def plain(body, queue="dlq", **properties):
    return Publication("", queue, Properties(**properties).encode(), str(body).encode())


def queue(name, kind="classic", **arguments):
    return Queue(name, arguments={"x-queue-type": kind} | {f"x-{k.replace('_', '-')}": v for k, v in arguments.items()})


def on(host, action):
    """Run `await action(client)`."""

    async def run():
        async with Client.open(host) as client:
            return await action(client)

    return asyncio.run(run())


def arrange(host, declarations=(), publications=()):
    async def put(client):
        await client.declare(*declarations)
        assert set(await client.publish_all(list(publications))) <= {Confirm.ACCEPTED}

    on(host, put)


def contents(host, name):
    """Remove and return all that is ready, with its properties still encoded."""

    async def drain(client):
        count = (await client.channel.depth(name)).messages
        reader = await client.subscribe(name, prefetch=500)
        acked = 0
        while acked < count:
            deliveries = await reader.has(acked + 1)
            reader.channel.ack([delivery.tag for delivery in deliveries[acked:]])
            acked = len(deliveries)
        await reader.channel.sync()
        return reader.deliveries

    return on(host, drain)


def texts(host, name):
    return [delivery.body.decode() for delivery in contents(host, name)]


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def command(capsys, host, *arguments):
    """Run `binder` in this process."""
    try:
        code = main([*map(str, arguments), "--broker", host.url])
    except SystemExit as usage_error:
        code = usage_error.code
    return Result(code, *capsys.readouterr())


@contextmanager
def process(host, *arguments, **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    line = [sys.executable, "-m", "binder", *map(str, arguments), "--broker", host.url]
    with subprocess.Popen(line, text=True, **options) as started:
        try:
            yield started
        finally:
            started.kill()
