"""Whatever the policy and whatever the handler does, a message is handled, dead-lettered or dropped, exactly once."""

import logging
import random
from collections import Counter

import pytest

from binder import binding
from binder.testing import Kit


def random_policy(rng):
    keys = {
        "max-attempts": rng.randint(1, 3),
        "max-retries": rng.randint(0, 3),
        "retry-delay": rng.choice(["100", "[50, 2000]"]),
        "prefetch": rng.choice([1, 5]),
        "concurrency": rng.choice([1, 3]),
        "auto-bind-dlq": rng.choice(["true", "false"]),
        "republish-to-dlq": rng.choice(["true", "true", "false"]),
        "error-queue": rng.choice(["errors", "errors", "null"]),
        "audit-enabled": rng.choice(["true", "false"]),
        "quorum": rng.choice(["{enabled: false}", "{enabled: true, delivery-limit: 2}"]),
        "retryable-exceptions": "{KeyError: false}",
    }
    return keys, ", ".join(f"{key}: {value}" for key, value in keys.items())


@pytest.mark.parametrize("seed", range(60))
def test_every_message_ends_once(seed, caplog):
    rng = random.Random(seed)
    keys, consumer = random_policy(rng)
    allowed = keys["max-attempts"] * max(1, keys["max-retries"])
    scripts = [rng.choices([None, ValueError, KeyError], [2, 7, 1], k=allowed) for _ in range(12)]
    runs = Counter()

    @binding("jobs", output="results")
    def act(number: int):
        runs[number] += 1
        if error := scripts[number][runs[number] - 1]:
            raise error
        return number

    yaml = f"bindings: {{jobs: {{group: g, consumer: {{{consumer}}}}}, results: {{group: g}}}}"
    with caplog.at_level(logging.ERROR, "binder"), Kit(yaml=yaml, handlers=[act]) as kit:
        for number in range(len(scripts)):
            kit.send("jobs", number)
        kit.advance(200)
        handled = [message.payload for message in kit.sent("results")]
        dead = [letter.payload for letter in kit.dead_letters("jobs")]
        outcomes = kit.app.snapshot().stats["jobs"].outcomes
    may_drop = keys["error-queue"] == "null" and keys["auto-bind-dlq"] == "false"
    for number, script in enumerate(scripts):
        last = next((place for place, error in enumerate(script) if error is not ValueError), allowed - 1)
        succeeds = script[last] is None
        assert (runs[number], handled.count(number)) == (last + 1, succeeds)
        assert dead.count(number) == (not succeeds and not may_drop)
    assert outcomes["dropped"] == (len(scripts) - len(handled)) * may_drop


@pytest.mark.parametrize("seed", range(30))
def test_crashes_lose_nothing(seed):
    rng = random.Random(seed)
    _, consumer = random_policy(rng)
    consumer = consumer.replace("error-queue: null", "error-queue: errors")

    @binding("jobs", output="results")
    def act(number: int):
        if number % 4 == 0:
            raise ValueError
        return number

    yaml = f"bindings: {{jobs: {{group: g, consumer: {{{consumer}}}}}, results: {{group: g}}}}"
    with Kit(yaml=yaml, handlers=[act]) as kit:
        for number in range(12):
            kit.send("jobs", number)
            kit.crash_next(rng.choice([0, 0, 1, 3]))
        kit.advance(300)
        ended = {each.payload for each in (*kit.sent("results"), *kit.dead_letters("jobs"))}
    assert ended == set(range(12))
