"""The test kit, used as a user would."""

import asyncio
import time

import pytest

from binder import Binder, Message, binding
from binder.testing import Kit
from tests.support.services import QUORUM, jobs_config


@binding("jobs", output="results")
def invert(number: float) -> float:
    return 1 / number


def test_fails_three_times_three_seconds_apart_then_is_dead_lettered(binder_kit):
    kit = binder_kit(yaml=jobs_config("retry-delay: 3000"), handlers=[invert])
    kit.send("jobs", 0)
    kit.advance(5.9)
    assert (len(kit.runs("jobs")), kit.dead_letters("jobs")) == (2, [])
    kit.advance(0.1)
    assert (len(kit.runs("jobs")), kit.dead_letters("jobs")[0].error) == (3, "division by zero")


def test_crashes_its_worker_three_times(binder_kit):
    kit = binder_kit(yaml=jobs_config(QUORUM), handlers=[invert])
    kit.crash_next(3)
    kit.send("jobs", 1)
    kit.settle()
    assert (len(kit.runs("jobs")), kit.dead_letters("jobs")[0].reason) == (3, "delivery_limit")


def test_back_off_runs_on_the_virtual_clock(binder_kit):
    kit = binder_kit(yaml=jobs_config(), handlers=[invert])
    kit.send("jobs", 0)
    for seconds, runs in [(0.9, 1), (0.1, 2), (1.9, 2), (0.1, 3)]:
        kit.advance(seconds)
        assert len(kit.errors) == runs


def test_an_error_that_the_test_never_looked_at_is_raised_with_its_traceback():
    with pytest.RaisesGroup(ZeroDivisionError) as raised, Kit(yaml=jobs_config(), handlers=[invert]) as kit:
        kit.send("jobs", 0)
        kit.settle()
    trace = raised.value.exceptions[0].__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    assert trace.tb_frame.f_code.co_name == "invert"


async def test_async_handlers_run_on_the_tests_loop_and_time_out_on_the_virtual_clock():
    loops = []

    @binding("jobs")
    async def hang(number: int, app: Binder):
        loops.append(asyncio.get_running_loop())
        await app.asend("results", number)
        await asyncio.Future()

    async with Kit(yaml=jobs_config("handler-timeout: 3600000, max-attempts: 1"), handlers=[hang]) as kit:
        kit.send("jobs", 5)
        await kit.aadvance(3600)
        assert [letter.reason for letter in kit.dead_letters("jobs")] == ["timeout"]
        assert ([message.payload for message in kit.sent("results")], kit.sent("jobs")) == ([5], [])
    assert loops == [asyncio.get_running_loop()]


def test_settle_names_a_handler_that_never_ends(binder_kit):
    @binding("jobs")
    def stuck(message: Message):
        while not message.stopping:
            time.sleep(0.001)

    kit = binder_kit(yaml=jobs_config(), handlers=[stuck])
    kit.send("jobs", 1)
    with pytest.raises(TimeoutError, match="in the handlers of: jobs"):
        kit.settle(timeout=0.1)


def test_a_spring_file_needs_no_producer_binding_and_no_broker(binder_kit):
    yaml = """
        spring.rabbitmq.host: rabbit.invalid
        spring.cloud.stream:
          bindings:
            jobs-in-0: {destination: in, group: g}
            results-out-0: {destination: out}
          rabbit.bindings.jobs-in-0.consumer: {binding-routing-key: "eu.*", prefix: "p.", isolation: process}
    """
    kit = binder_kit(yaml=yaml, handlers=[invert])
    kit.send("jobs", 4)
    kit.settle()
    assert [message.payload for message in kit.sent("results")] == [0.25]


def test_a_delayed_send_arrives_once_and_is_not_taken_for_unroutable(binder_kit):
    yaml = (
        "bindings: {jobs: {group: g, producer: {delayed-exchange: true, delay-expression: 5000}}, results: {group: g}}"
    )
    kit = binder_kit(yaml=yaml, handlers=[invert])
    kit.app.send("jobs", 1)
    kit.advance(4.9)
    assert kit.runs("jobs") == []
    kit.advance(0.1)
    assert len(kit.runs("jobs")) == 1


def test_one_bindings_dead_letters_do_not_excuse_anothers_error():
    broken = binding("results")(lambda _: [][0])
    with pytest.RaisesGroup(IndexError), Kit(yaml=jobs_config(), handlers=[invert, broken]) as kit:
        kit.send("jobs", 1)
        kit.settle()
        assert kit.dead_letters("jobs") == []
