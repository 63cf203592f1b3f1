"""Times `binder dlq` on a deep queue: a summary, and the replay of one cause out of three.

    python benchmarks/dead_letters.py --broker amqp://localhost

Each command is a process of its own, timed from start to exit. The rate is the queue's depth over that time.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
import uuid
from argparse import ArgumentParser
from itertools import batched

from binder.config import ConnectionSettings, connection_from_url
from binder.ops.courier import Courier, connected
from binder.topology import Queue
from binder.wire.copies import for_dead_letter
from binder.wire.envelope import Delivery, Publication
from binder.wire.failure import Failure, Reason
from binder.wire.properties import Properties

CAUSES = ["TimeoutError", "ValueError", "KeyError"]
BATCH_BYTES = 2**21  # Small, as Linux starts a child's peak memory at its parent's.
STACKTRACE = '  File "worker.py", line 10, in run\n    solve(network)\n' * 10


def entry(number: int, origin: str, queue: str, body: bytes) -> Publication:
    properties = Properties("application/json", headers={"userId": "u1"}, message_id=str(number))
    failure = Failure(Reason.EXCEPTION, f"job {number} failed", CAUSES[number % len(CAUSES)], STACKTRACE)
    delivery = Delivery(0, False, "jobs", "run", properties.encode(), body)
    return for_dead_letter(delivery, ("", queue), failure, origin, 1, 100_000)


async def fill(settings: ConnectionSettings, origin: Queue, queue: Queue, count: int, body: bytes) -> None:
    async with connected(settings, "benchmark") as connection:
        channel, courier = await connection.channel(), Courier(connection)
        await channel.declare(origin)
        await channel.declare(queue)
        for numbers in batched(range(count), max(1, BATCH_BYTES // (len(body) + 2000)), strict=False):
            assert not any(await courier.send([entry(number, origin.name, queue.name, body) for number in numbers]))


async def delete(settings: ConnectionSettings, *queues: Queue) -> None:
    async with connected(settings, "benchmark") as connection:
        channel = await connection.channel()
        for queue in queues:
            await channel.delete(queue)


def timed(broker: str, *arguments: str) -> tuple[str, float, float, float]:
    """The command's output, its seconds on the clock and on the CPU, and its peak memory in MiB."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "binder", "dlq", *arguments]
    with subprocess.Popen(command, env=os.environ | {"BINDER_BROKER": broker}, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{arguments[0]} failed"
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return output, time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--broker", default="amqp://localhost")
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--body", type=int, default=1024, metavar="BYTES")
    parser.add_argument("--type", choices=["classic", "quorum"], action="append")
    args = parser.parse_args()
    settings = connection_from_url(args.broker)
    print("| Queue | Command | Seconds | CPU seconds | Entries a second | Peak MiB |\n|---|---|---|---|---|---|")
    for kind in args.type or ["classic", "quorum"]:
        name = f"benchmark.{uuid.uuid4().hex[:8]}"
        origin, queue = (Queue(each, arguments={"x-queue-type": kind}) for each in (name, f"{name}.dlq"))
        try:
            asyncio.run(fill(settings, origin, queue, args.entries, b"x" * args.body))
            summary = timed(args.broker, "list", queue.name, "--summary", "--format", "json")
            assert sum(row["count"] for row in json.loads(summary[0])) == args.entries
            replay = timed(args.broker, "replay", queue.name, "--error", CAUSES[0], "--yes")
            assert f"Replayed {len(range(0, args.entries, len(CAUSES)))} " in replay[0]
            for title, (_, seconds, cpu, peak) in ("summary", summary), ("replay", replay):
                print(f"| {kind} | {title} | {seconds:.1f} | {cpu:.1f} | {args.entries / seconds:,.0f} | {peak:.0f} |")
        finally:
            asyncio.run(delete(settings, origin, queue))


if __name__ == "__main__":
    main()
