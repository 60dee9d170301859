"""Processes of one host share a search, and none waits for long on one that has died or stopped."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from tilewright._core.store import turn
from tilewright._core.store.journal import Journal
from tilewright._gpu.workers import usable_cores

# Each rank says when it is ready and when it searches, and holds its search until it is told.
RANK = """
import sys, time, torch, tilewright
from pathlib import Path
from tilewright import ops
from tilewright._tuner import policy

folder, rank, search = Path(sys.argv[1]), sys.argv[2], policy._search

def held_search(*args):
    (folder / f"searches-{rank}").touch()
    while not (folder / "go").exists():
        time.sleep(0.01)
    return search(*args)

policy._search = held_search
x = torch.ones(32, 32, dtype=torch.half, device="cuda" if torch.cuda.is_available() else "cpu")
assert (ops.mm(x, x) == 32).all()
print(tilewright.explain(ops.mm, x, x).choice.name)
"""


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def test_one_rank_searches_and_another_takes_over_when_it_is_killed(store, tmp_path):
    variables = os.environ | {"TILEWRIGHT_EFFORT": "quick"}
    ranks = {
        rank: subprocess.Popen(
            [sys.executable, "-c", RANK, tmp_path, rank], env=variables, stdout=subprocess.PIPE
        )
        for rank in "012"
    }
    try:
        until(lambda: len([*store.glob("*.waiting")]) == 2)
        (first,) = until(lambda: [*tmp_path.glob("searches-*")])
        with ranks.pop(first.name[-1]) as searching:
            searching.send_signal(signal.SIGKILL)
        (tmp_path / "go").touch()
        choices = {rank.communicate(timeout=120)[0] for rank in ranks.values()}
    finally:
        for rank in ranks.values():
            rank.kill()
    assert [rank.returncode for rank in ranks.values()] == [0, 0] and len(choices) == 1
    assert len([*tmp_path.glob("searches-*")]) == 2
    assert not [*store.glob("*.turn"), *store.glob("*.waiting")]


def test_the_wait_lasts_while_the_search_gets_on_and_no_longer(tmp_path, monkeypatch):
    monkeypatch.setattr(turn, "STALL_S", 1.0)
    entry, has_given_up = tmp_path / "entry.json", threading.Event()

    def wait():
        with turn.turn_to_search(entry):
            has_given_up.set()

    with turn.turn_to_search(entry) as count_waiting:
        threading.Thread(target=wait).start()
        until(count_waiting)
        journal = Journal(entry)
        for _ in range(30):
            journal.note(None)
            time.sleep(0.05)
        journal.close()
        assert not has_given_up.is_set()
        assert has_given_up.wait(30) and count_waiting() == 0


@pytest.mark.parametrize("idle_ranks", [3, 9])
def test_a_searching_rank_has_the_cores_of_those_that_wait(monkeypatch, idle_ranks):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    whole = usable_cores()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (usable_cores(), usable_cores(lambda: idle_ranks)) == (max(whole // 4, 1), whole)
