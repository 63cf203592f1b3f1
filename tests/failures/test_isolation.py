"""`isolation: process` and `--workers`."""

import os
import signal
import time

import pytest

from binder import ConfigurationError, binding
from examples.orders import billing
from tests.support import scripted
from tests.support.services import QUORUM, ROOT, is_running, jobs_config
from tests.support.waiting import until


@pytest.fixture
def isolated(service, start, monkeypatch):
    """The scripted handlers in children of this process."""
    monkeypatch.setenv("RUNS", str(service.folder / "runs.jsonl"))
    return lambda url, keys="": start(url, jobs_config(f"isolation: process, {keys}"), scripted)


def test_a_dead_child_is_a_crash_of_its_message_alone(rabbit, service, start):
    config = jobs_config(f"isolation: process, concurrency: 2, prefetch: 5, {QUORUM}")
    worker = service(f"{rabbit.url}?heartbeat=2", config, OUTPUT="results").ready()
    jobs = [{"id": 0, "do": "kill"}, {"id": 1, "seconds": 3}, *({"id": n} for n in range(2, 8))]
    start(rabbit.url, config).send_many("jobs", jobs)
    [letter] = rabbit.take("jobs.g.dlq", 1, timeout=60)
    rabbit.take("results.g", 7, timeout=30)
    assert worker.stop() == 0
    assert service.count() == {0: 3} | dict.fromkeys(range(1, 8), 1)
    assert letter.headers["binder-reason"] == "crash"
    assert "killed by SIGKILL" in letter.headers["x-exception-message"]
    assert len({run["pid"] for run in service.events("end")}) <= 2, "children are reused"


def test_a_child_raises_exits_and_sends_as_a_thread_would(embedded, service, isolated):
    app = isolated(embedded.url, "max-attempts: 1, quorum: {enabled: true, delivery-limit: 1}")
    app.send_many("jobs", [{"id": 1, "do": "raise"}, {"id": 2, "do": "send"}, {"id": 3, "do": "exit"}])
    texts = [letter.headers["x-exception-message"] for letter in embedded.take("errors", 2, timeout=60)]
    assert texts == ["job 1 diverged", "the handler's process exited with code 7"]
    assert embedded.take("results.g", 1)[0].body == b'{"id":-2}'
    assert service.count() == {1: 1, 2: 1, 3: 2}
    assert os.getpid() not in {run["pid"] for run in service.events("start")}


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
def test_a_timeout_or_a_cancel_kills_the_child_and_its_solver(embedded, service, isolated, ending):
    app = isolated(embedded.url, "max-attempts: 1" + ", handler-timeout: 1500" * (ending == "timeout"))
    app.send("jobs", {"id": 1, "do": "solver"})
    [run] = until(lambda: service.events("solver"))
    assert ending == "timeout" or app.cancel(lambda job: job.payload.id == 1)
    until(lambda: not is_running(run["pid"]) and not is_running(run["solver"]))
    app.send("jobs", {"id": 2})  # Starting its child takes none of its time.
    until(lambda: service.count("end") == {2: 1}, timeout=60)
    assert [each.headers["binder-reason"] for each in embedded.drain("errors")] == ["timeout"] * (ending == "timeout")


def test_a_child_that_dies_while_idle_is_nobodys_crash(embedded, service, isolated):
    app = isolated(embedded.url)
    app.send("jobs", {"id": 1})
    [run] = until(lambda: app.snapshot().stats["jobs"].outcomes and service.events("end"))
    os.kill(run["pid"], signal.SIGKILL)
    until(lambda: not is_running(run["pid"]))
    app.send("jobs", {"id": 2, "do": "until_stopping"})
    until(lambda: service.count()[2], timeout=60)
    assert app.stop()
    assert (service.count("end"), app.snapshot().stats) == ({1: 1, 2: 1}, {})
    assert service.events("start")[1]["attempt"] == 1


def test_a_childs_death_is_noticed_though_what_it_forked_lives_on(embedded, isolated):
    isolated(embedded.url, "quorum: {enabled: true, delivery-limit: 1}").send("jobs", {"id": 1, "do": "fork_and_die"})
    assert embedded.take("errors", 1, timeout=60)[0].headers["binder-reason"] == "crash"


def test_children_never_outlive_the_parent(rabbit, service, start):
    config = jobs_config("isolation: process")
    worker = service(rabbit.url, config).ready()
    start(rabbit.url, config).send("jobs", {"id": 1, "do": "solver"})
    [run] = until(lambda: service.events("solver"))
    time.sleep(0.1)  # It holds the GIL by now.
    worker.process.kill()
    until(lambda: not is_running(run["pid"]) and not is_running(run["solver"]))


def test_a_child_gets_the_container_and_the_middleware(embedded, start, tmp_path, monkeypatch):
    monkeypatch.setenv("ORDERS_DB", str(tmp_path / "orders.sqlite"))
    config = (
        (ROOT / "examples/orders/bindings.yaml")
        .read_text()
        .replace("orders.status: {", "orders.status: {consumer: {isolation: process}, ")
    )
    app = start(embedded.url, config, billing, container=billing.container, middleware=billing.middleware)
    assert app.request("orders.status", "1", reply=str) == "unknown"
    assert (tmp_path / "orders.sqlite").exists()


def test_a_handler_that_a_child_cannot_import_stops_start_up(embedded, start):
    with pytest.raises(ConfigurationError, match="define them at the top of a module"):
        start(embedded.url, jobs_config("isolation: process"), binding("jobs")(lambda _: None))


def test_workers_share_the_queue_are_restarted_and_stop_together(rabbit, service, start):
    supervisor = service(rabbit.url, jobs_config(), "--workers", 2).ready(2)
    app = start(rabbit.url, jobs_config())
    app.send_many("jobs", [{"id": n, "seconds": 0.3} for n in range(2)])
    until(lambda: len(service.events("end")) == 2)
    victim, _ = pids = {run["pid"] for run in service.events("end")}
    time.sleep(0.2)
    os.kill(victim, signal.SIGKILL)
    supervisor.ready(3)
    app.send_many("jobs", [{"id": n, "do": "until_stopping"} for n in (2, 3)])
    until(lambda: len(service.events("start")) == 4)
    assert supervisor.stop() == 0
    assert service.count("end") == dict.fromkeys(range(4), 1)
    assert not any(map(is_running, pids | {run["pid"] for run in service.events("end")}))


def test_workers_stop_when_their_supervisor_is_killed(rabbit, service, start):
    supervisor = service(rabbit.url, jobs_config(), "--workers", 1).ready()
    start(rabbit.url, jobs_config()).send("jobs", {"id": 1, "do": "until_stopping"})
    [run] = until(lambda: service.events("start"))
    supervisor.process.kill()
    until(lambda: not is_running(run["pid"]))
    assert (service.count("end"), rabbit.depth("jobs.g")) == ({1: 1}, 0)
