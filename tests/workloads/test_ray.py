"""`tune --ray`, on a real local Ray."""

import json
import os
import signal
from pathlib import Path

import pytest
from helpers import TESTS, run_python

from tilewright import ArgumentError
from tilewright._cases.cases import Case
from tilewright._cli.tune import with_ray_address
from tilewright._core import settings
from tilewright._core.device import DEVICES
from tilewright._core.search.model_guide import BUDGETS, ModelGuide
from tilewright._core.search.replay import ReplayBench
from tilewright._core.search.search import FINALS, search
from tilewright._core.store import catalogue
from tilewright._core.store.entry import Scope
from tilewright._core.store.folder import Store, card_name
from tilewright._sweeps import files as sweep_files
from tilewright._tuner.keys import platform_key, store_key
from tilewright._workloads.worker import Worker

HERE = Path(__file__).parent
SWEEPS = TESTS / "fixtures" / "sweeps" / "h200_fit.jsonl.gz"
SCOPE = Scope(("triton",), "default")


def replayable():
    """By case: the recorded sweeps that a list of shapes can name."""
    cases = {
        Case("mm", (s.problem.m, s.problem.n, s.problem.k)): s for s in sweep_files.read(SWEEPS)
    }
    return {case: sweep for case, sweep in cases.items() if case.problem() == sweep.problem}


class ReplayedJob:
    """GPU 0 is of another model. The first to meet a problem labelled with a path dies of it."""

    def __init__(self):
        self.device = DEVICES["h100" if os.environ["CUDA_VISIBLE_DEVICES"] == "0" else "h200"]
        self.where, self._sweeps = "replay", replayable()

    def start(self, items):
        pass

    def run(self, case):
        if case.label and not os.path.exists(case.label):
            Path(case.label).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        task, store = case.task(self.device), Store(settings.current().store)
        if store.load(store_key(task)).winners:
            return {"source": "stored"}
        recorded, trials = self._sweeps[Case("mm", case.sizes)].trials, {}
        ranking = [e for e in task.rank(SCOPE.backends, SCOPE.effort) if e.candidate in recorded]
        guide, bench = ModelGuide(ranking, BUDGETS["default"]), ReplayBench(recorded, ranking)
        winner = search(guide, bench, FINALS["quick"], trials).candidate
        store.update(store_key(task), lambda record: record.merged(trials, SCOPE, winner))
        return {"source": "measured"}


class ReplayWorker(Worker):
    def __init__(self, *args):
        super().__init__(*args)
        self.job = ReplayedJob()


@pytest.mark.alone
def test_a_lost_actors_work_is_retried_and_cards_are_kept_apart(store, tmp_path, monkeypatch):
    ray = pytest.importorskip("ray")
    from tilewright._workloads.cluster import Spread

    sweeps = dict(list(replayable().items())[:6])
    cases = [
        Case("mm", case.sizes, label=str(tmp_path / "died") * (i == 3))
        for i, case in enumerate(sweeps)
    ]
    monkeypatch.setenv("PYTHONPATH", f"{HERE}:{TESTS}:{os.environ['PYTHONPATH']}")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    ReplayedJob().run(cases[0])  # as an earlier run that was interrupted
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    ray.init("local", num_gpus=3, include_dashboard=False)
    try:
        rows = list(Spread(cases, ReplayWorker))
    finally:
        ray.shutdown()
    sources = {(row["device"], row["index"]): row["source"] for row in rows}
    expected = {(card, index): "measured" for card in ("H100", "H200") for index in range(6)}
    assert len(rows) == 12 and sources == expected | {("H200", 0): "stored"}
    assert (tmp_path / "died").exists()
    for card in ("h100", "h200"):
        for case, sweep in sweeps.items():
            winner = Store(store).load(store_key(case.task(DEVICES[card]))).winners[SCOPE]
            assert sweep.trials[winner].time_us <= 1.15 * sweep.times_us().min()


@pytest.mark.alone
def test_the_command_starts_a_local_ray(store, tmp_path):
    pytest.importorskip("ray")
    (shapes := tmp_path / "shapes.csv").write_text("M,N,K\n16,32,48\n32,16,16\n")
    done = run_python("-m", "tilewright", "tune", "--ray", str(shapes), "--json")
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["problems"]
    assert [(r["shape"], r["source"]) for r in rows] == [
        ("16x32x48", "measured"),
        ("32x16x16", "measured"),
    ]
    assert [card_name(record.key) for record in catalogue.entries(store)] == [rows[0]["device"]] * 2


def test_a_worker_sends_what_is_new_and_keeps_it_out_of_the_store(store, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    first, second = (Worker(settings.current()) for _ in range(2))
    row, records = first.tune(case := Case("mm", (16, 32, 48)), [case])
    assert row["source"] == "measured" and first.platform() == platform_key(first.job.device)
    assert [record.key for record in records] == [store_key(case.task(first.job.device))]
    second.learn(records)
    row, records = second.tune(case, [])
    assert row["source"] == "stored" and not records and not store.exists()


@pytest.mark.parametrize(
    ("given", "address"),
    [("", "local"), ("--json", "local"), ("a.csv", "local"), ("auto", ""), ("head:6379", "")],
)
def test_the_address_may_be_left_out(given, address):
    arguments = with_ray_address(["tune", "--ray", *given.split()])
    assert arguments == ["tune", "--ray", *address.split(), *given.split()]


@pytest.mark.alone
def test_it_says_that_it_waits_for_a_gpu(monkeypatch, caplog):
    ray = pytest.importorskip("ray")
    from tilewright._workloads import cluster

    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setattr(cluster, "START_S", 2)
    monkeypatch.setattr(cluster, "QUIET_S", 1, raising=False)
    ray.init("local", num_gpus=1, include_dashboard=False)
    try:
        ray.get(ray.util.placement_group([{"GPU": 1}]).ready())  # someone else's job
        with pytest.raises(ArgumentError, match="free GPU"):
            list(cluster.Spread([Case("mm", (16, 16, 16))]))
    finally:
        ray.shutdown()
    assert "a free GPU, as other work holds 1 of Ray's 1" in caplog.text
