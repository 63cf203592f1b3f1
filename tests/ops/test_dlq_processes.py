"""`binder dlq` as a real process: signals, pipes and terminals."""

import json
import os
import pty
import re
import signal
from contextlib import suppress

import pytest

from binder.ops.dead_letters import archive
from tests.support.letters import arrange, by_binder, process, queue, texts
from tests.support.waiting import until

both_types = pytest.mark.parametrize("kind", ["classic", "quorum"])
HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\r\u202e[bold]x[/nope]"


def numbers(host, name):
    return [int(text) for text in texts(host, name)]


def holds_nothing_unacked(host, expected):
    """After a kill, the broker takes a moment to notice."""
    return lambda: sum(map(host.depth, ("dlq", "jobs"))) >= expected


@both_types
def test_sigkill_during_a_replay_loses_nothing(rabbit, kind):
    count = 6000
    letters = [by_binder(number, error=str(number % 2)) for number in range(count)]
    arrange(rabbit, [queue("dlq", kind), queue("jobs")], letters)
    replay = ("dlq", "replay", "dlq", "--error", "^0", "--yes")
    for progress in 100, 800:
        with process(rabbit, *replay, "--rate", 2000) as running:
            until(lambda: rabbit.depth("jobs") > progress, timeout=30)  # noqa: B023
            running.kill()
            assert running.wait() == -signal.SIGKILL
        until(holds_nothing_unacked(rabbit, count))
    replayed, kept = set(), set()

    def all_accounted_for():
        replayed.update(numbers(rabbit, "jobs"))
        kept.update(numbers(rabbit, "dlq"))
        return replayed | kept == set(range(count))

    until(all_accounted_for)
    assert all(number % 2 == 0 for number in replayed) and len(replayed) < count / 2


def test_sigkill_during_a_purge_leaves_each_entry_in_the_file_or_the_queue(rabbit, tmp_path):
    count, saved = 8000, tmp_path / "saved"
    arrange(rabbit, [queue("dlq", "quorum")], map(by_binder, range(count)))
    with process(rabbit, "dlq", "purge", "dlq", "--yes", "--save", saved) as running:
        until(lambda: saved.exists() and saved.stat().st_size > 50_000, timeout=30)
        running.kill()
        running.wait()
    found = {int(entry.body) for entry in archive.read(saved)}
    until(lambda: found.update(numbers(rabbit, "dlq")) or found == set(range(count)))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_replay_with_no_loss_no_duplicate_and_no_return(rabbit, stop):
    arrange(rabbit, [queue("dlq", "quorum", delivery_limit=0), queue("jobs")], map(by_binder, range(1000)))
    with process(rabbit, "dlq", "replay", "dlq", "--yes", "--rate", 50, "--format", "json") as running:
        until(lambda: rabbit.depth("jobs") > 10, timeout=30)
        running.send_signal(stop)
        out, _ = running.communicate(timeout=30)
    replayed = numbers(rabbit, "jobs")
    assert (running.returncode, len(json.loads(out))) == (130, len(replayed))
    assert sorted(replayed + numbers(rabbit, "dlq")) == list(range(1000))


def test_a_closed_pipe_costs_nothing(rabbit):
    arrange(rabbit, [queue("dlq", "quorum", delivery_limit=0)], map(by_binder, range(3000)))
    with process(rabbit, "dlq", "list", "dlq") as running:
        assert "ValueError: boom" in running.stdout.readline()
        running.stdout.close()
        assert (running.wait(30), running.stderr.read()) == (0, "")
    assert numbers(rabbit, "dlq") == list(range(3000))


@pytest.mark.parametrize(
    "action", [["list"], ["list", "--summary"], ["show"], ["show", "--format", "json"], ["replay", "--dry-run"]]
)
def test_escape_sequences_never_reach_the_terminal(rabbit, action):
    letter = by_binder(HOSTILE, HOSTILE, HOSTILE, HOSTILE, message_id=HOSTILE, headers={HOSTILE: [HOSTILE]})
    arrange(rabbit, [queue("dlq")], [letter])
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "400"}
    shown = b""
    with process(rabbit, "dlq", *action, "dlq", stdout=theirs, stderr=theirs, env=environment) as running:
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a terminal with an error.
            while chunk := terminal.read(65536):
                shown += chunk
        assert running.wait() in (0, 1)
    text = shown.decode()
    assert "1/1" in text, "a terminal gets a progress bar"
    assert re.search(r"\\(x1b|u001b)\]0;title", text) and "[bold]x[/nope]" in text
    assert not any(sequence in text for sequence in ("\x1b]", "\x07", "\x1b[2J", "\x9b", "\u202e"))


def test_a_pipe_gets_no_colour_and_no_progress_bar(rabbit):
    arrange(rabbit, [queue("dlq")], [by_binder("a", error=HOSTILE)])
    with process(rabbit, "dlq", "list", "dlq", "--summary") as running:
        out, err = running.communicate(timeout=30)
    assert "ValueError" in out and "\x1b" not in out and err == ""
