"""Recording a program, tuning ahead, and shipping the results."""

import json
import random
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from helpers import DEVICE, TESTS, dense_problem, operands, run_python

import tilewright
from tilewright import ArgumentError, NotTunedError, ops
from tilewright._cases.options import Options
from tilewright._core.store import catalogue
from tilewright._core.store.bundle import Bundle
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.store.folder import Store, entry_id, read_entry
from tilewright._core.trial import Candidate, Status, Trial
from tilewright._tuner.bench import Bench
from tilewright._tuner.keys import store_key
from tilewright._tuner.policy import open_store
from tilewright._workloads import files
from tilewright.ops._matmul.task import MatmulTask

HERE = TESTS
SCOPE = Scope(("triton",), "default")


def result(name="a", winner=0, times_us=(5.0, 6.0), **key):
    trials = [
        Trial(Candidate("triton", "config", (("BLOCK", index),)), samples_us=(time_us,))
        for index, time_us in enumerate(times_us)
    ]
    card = {"device": {"name": "card"}, "triton": "3.6.0", "torch": "2.11.0"}
    key = {"op": "kernel", "kernel": name, "arguments": {}} | card | key
    return Entry(key, {t.candidate: t for t in trials}, {SCOPE: trials[winner].candidate})


@pytest.fixture
def launch(tmp_path):
    """Runs a command in a new process, on the store of that name, and gives its JSON."""

    def run(line, store, **variables):
        variables["TILEWRIGHT_STORE"] = str(tmp_path / store)
        done = run_python("-m", "tilewright", *line.split(), **variables)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_record_tune_export_and_run_frozen(launch, tmp_path):
    workload, bundle, program = (
        tmp_path / "work.jsonl",
        tmp_path / "bundle",
        HERE / "deployed_program.py",
    )

    launch(f"run --record {workload} {program} all", "unused", TILEWRIGHT_MODE="predict")
    assert "1234" not in workload.read_text()
    gather, hidden, *others = launch(f"tune {workload} --json", "tuned")["problems"]
    assert [row["source"] for row in (gather, *others)] == ["measured"] * 4
    assert "zeros" in gather["note"] and "running its program" in hidden["note"]
    assert launch(f"cache export {bundle} --json", "tuned")["results"] == 4
    frozen = {"TILEWRIGHT_MODE": "frozen", "TILEWRIGHT_BUNDLE": str(bundle)}
    choices = launch(f"run {program}", "empty", **frozen)
    assert choices[0].items() <= gather["choice"]["params"].items()
    assert choices[1:] == [row["summary"] for row in others] and not (tmp_path / "empty").exists()


@pytest.mark.gpu
def test_an_fla_program_and_a_llama_ship_together(launch, tmp_path):
    pytest.importorskip("fla")
    workload, bundle = tmp_path / "fla.jsonl", tmp_path / "bundle"
    program = f"-m tilewright._bench.programs chunk_gla {tmp_path}"
    llama = f"tune {HERE / 'fixtures' / 'llama-3-8b-config.json'} --tokens 1,200 --json"
    launch(f"run --record {workload} {program}", "unused", TILEWRIGHT_MODE="predict")
    kernels, layers = (
        launch(line, "tuned")["problems"] for line in (f"tune {workload} --json", llama)
    )
    assert {row["source"] for row in kernels + layers} == {"measured"}, kernels
    launch(f"cache export {bundle} --json", "tuned")
    frozen = {"TILEWRIGHT_MODE": "frozen", "TILEWRIGHT_BUNDLE": str(bundle)}
    picks = launch(f"run {program}", "empty", **frozen)["picks"]
    assert all(any(k["choice"]["params"].items() <= p.items() for p in picks) for k in kernels)
    assert picks == launch(f"run {program}", "tuned", TILEWRIGHT_MODE="frozen")["picks"]
    shipped = launch(llama, "empty", **frozen)["problems"]
    assert [(r["source"], r["choice"]) for r in shipped] == [
        ("stored", r["choice"]) for r in layers
    ]
    assert not (tmp_path / "empty").exists()


def test_record_adds_to_no_other_kind_of_file(command, tmp_path):
    (path := tmp_path / "notes.txt").write_text("mine")
    status, _, error = command(f"run --record {path} {HERE / 'deployed_program.py'}")
    assert status == 2 and "not added to" in error and path.read_text() == "mine"


def test_an_interrupted_search_keeps_its_trials(store, monkeypatch):
    (a, b), sample, batches = operands(40, 48, 64), Bench.sample, []

    def interrupted(bench, candidates, rounds):
        batches.append((set(candidates), rounds))
        if len(batches) == 2:
            raise KeyboardInterrupt
        return sample(bench, candidates, rounds)

    monkeypatch.setattr(Bench, "sample", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ops.mm(a, b)
    ops.mm(a, b)
    screened, (record,) = batches[0][0], catalogue.entries(store)
    assert screened <= record.trials.keys() and not list(store.glob("*.unfinished"))
    assert not any(screened & again for again, rounds in batches[2:] if rounds == 1)


def test_another_cards_winner_is_a_start_and_no_measurement(store, tmp_path):
    (a, b), task = operands(40, 48, 64), MatmulTask(dense_problem(40, 48, 64, "fp16"), DEVICE)
    unlikely = Trial(task.rank(("triton",), "default")[-1].candidate, samples_us=(1e-3,))
    key = store_key(task) | {"triton": "0.1"}
    theirs = Entry(key, {unlikely.candidate: unlikely}, {SCOPE: unlikely.candidate})
    catalogue.merge(tmp_path / "theirs", [theirs])
    catalogue.export(tmp_path / "theirs", tmp_path / "bundle", bool)
    with tilewright.settings(backends="triton", bundle=tmp_path / "bundle"):
        with tilewright.settings(mode="frozen"), pytest.raises(NotTunedError, match="triton"):
            ops.mm(a, b)
        with tilewright.settings(mode="predict"):
            guess = tilewright.explain(ops.mm, a, b)
        ops.mm(a, b)
    assert guess.source == "predicted" and guess.choice.params == dict(unlikely.candidate.params)
    assert Store(store).load(store_key(task)).trials[unlikely.candidate].time_us > 1


def test_export_and_import_merge_and_repeat(command, store, tmp_path):
    bundle, other = tmp_path / "bundle.jsonl", tmp_path / "other"
    catalogue.merge(other, [result("a", winner=1, times_us=(5.0, 4.0, 9.0)), result("b")])
    catalogue.merge(store, [result("a"), result("c")])
    for source in (other, store):
        assert command(f"cache export {bundle} --store {source}")[0] == 0
    merged = bundle.read_bytes()
    assert command(f"cache export {bundle}")[0] == 0 and bundle.read_bytes() == merged
    assert json.loads(command(f"cache import {bundle} --store {other} --json")[1])["changed"] == 2
    expected = [result("a", times_us=(5.0, 6.0, 9.0)), result("b"), result("c")]
    assert list(Bundle(bundle)) == list(catalogue.entries(other)) == expected


def test_a_bundle_overrules_a_ranks_own_store(store, tmp_path):
    catalogue.merge(tmp_path / "shipped", records := [result(f"k{i}") for i in range(30)])
    catalogue.export(tmp_path / "shipped", bundle := tmp_path / "bundle", bool)
    catalogue.merge(store, [result("k7", winner=1)])
    header, *lines = bundle.read_bytes().splitlines()
    (shuffled := tmp_path / "shuffled").write_bytes(b"\r\n\r\n".join([header, *lines[::-1]]))
    for path in (bundle, shuffled):
        with tilewright.settings(bundle=path):
            for record in (*records, Entry(result("absent").key)):
                assert open_store(record.key["kernel"]).load(record.key) == record


def test_a_bundle_writes_nowhere_but_in_the_store(command, store, tmp_path):
    catalogue.merge(tmp_path / "from", [result("../../escaped"), result("/tmp/x"), result("")])
    catalogue.export(tmp_path / "from", bundle := tmp_path / "bundle", bool)
    assert command(f"cache import {bundle}")[0] == 0 and len(catalogue.paths(store)) == 3
    assert {path.name for path in tmp_path.iterdir()} == {"from", "bundle", "store"}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-20], "line 3"),
        (lambda text: text.replace('"id":"kernels/b', '"id":"../b'), "line 3.*its id"),
        (lambda text: text.replace("[5.0]", "[-5.0]"), "line 2"),
        (lambda text: text.replace('bundle":1', 'bundle":2'), "format 2"),
        (lambda text: "M,N,K", "not a bundle"),
    ],
)
def test_a_damaged_bundle_changes_nothing(command, store, tmp_path, damage, cause):
    catalogue.merge(tmp_path / "from", [result("a"), result("b")])
    catalogue.export(tmp_path / "from", bundle := tmp_path / "bundle", bool)
    bundle.write_text(damaged := damage(bundle.read_text()))
    with pytest.raises(ArgumentError, match=cause):
        list(Bundle(bundle))
    assert command(f"cache import {bundle}")[0] == 2 and not store.exists()
    assert command(f"cache export {bundle} --store {tmp_path / 'from'}")[0] == 2
    assert bundle.read_text() == damaged


def test_list_show_and_prune(command, store):
    with tilewright.settings(effort="quick"):
        ops.mm(*operands(16, 16, 16))
    failed = Trial(Candidate("triton", "config"), Status.WRONG, "it [red]disagrees")
    old = replace(
        old := result("old", triton="3.0.0"), trials=old.trials | {failed.candidate: failed}
    )
    catalogue.merge(store, [old])
    (store / f"{'0' * 32}.json").write_text("{")
    (newer := store / f"{'1' * 32}.json").write_text('{"format": 99}')
    listed = command("cache list")[1]
    assert "matmul 16x16x16 fp16" in listed and "old()" in listed and "2 results" in listed
    assert "it [red]disagrees" in command(f"cache show {entry_id(old.key)[-32:-24]}")[1]
    assert command("cache show nothing")[0] == 2
    for line, left in (("--stale --dry-run", 4), ("", 3), ("--older-than 1", 3), ("--stale", 2)):
        assert command(f"cache prune {line}")[0] == 0 and len(catalogue.paths(store)) == left
    command("cache prune --match MATMUL")
    assert list(catalogue.paths(store).values()) == [newer]


LOOK_UP = """
import pathlib, sys
from tilewright._tuner import policy
listings, read = [], lambda: int(pathlib.Path("/proc/self/io").read_text().split()[1])
sys.addaudithook(lambda event, _: event in ("os.scandir", "os.listdir") and listings.append(event))
before = read()
assert policy.open_store().load({"n": 7}).winners and not listings
print(read() - before)
"""


def test_10000_results_are_not_read_at_start_up(store, tmp_path):
    store.mkdir()
    template, bundle = result(times_us=[5.0] * 4).to_json(), tmp_path / "bundle"
    for number in range(10_000):
        Store(store).path({"n": number}).write_text(json.dumps(template | {"key": {"n": number}}))
    assert catalogue.export(store, bundle, bool) == 10_000
    for variables in ({}, {"TILEWRIGHT_BUNDLE": str(bundle), "TILEWRIGHT_MODE": "frozen"}):
        done = run_python("-c", LOOK_UP, **variables)
        assert int(done.stdout) < bundle.stat().st_size / 20, done.stderr


WRITER = """
import itertools, pathlib, sys
from tilewright._core.store.entry import Scope
from tilewright._core.store.folder import Store
from tilewright._core.trial import Candidate, Trial
store, scope = Store(pathlib.Path(sys.argv[1])), Scope(("triton",), "default")
for turn in itertools.count():
    trial = Trial(Candidate("triton", f"{sys.argv[2]}-{turn}"), samples_us=(1.0,) * 50)
    trials = {trial.candidate: trial}
    store.update({"n": turn % 40}, lambda record: record.merged(trials, scope, trial.candidate))
    print(trial.candidate.family, flush=True)
"""


def test_eight_writers_that_are_killed_lose_nothing(store):
    draw, finished = random.Random(0), set()

    def start(number):
        command = [sys.executable, "-c", WRITER, str(store), str(number)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    writers = [start(number) for number in range(8)]
    for number in range(8, 32):
        victim = writers.pop(draw.randrange(len(writers)))
        writers += [start(number)] if number < 24 else []
        first = victim.stdout.readline()
        time.sleep(draw.random() / 50)
        victim.send_signal(signal.SIGKILL)
        finished |= {line[:-1] for line in (first, *victim.stdout) if line.endswith("\n")}
        victim.wait()
    stored = {c.family for path in Store(store).paths() for c in read_entry(path).trials}
    assert len(finished) >= 24 and finished <= stored


def test_the_committed_bundle_opens_whole(command, store):
    bundle = HERE / "fixtures" / "bundle-format-1.jsonl"
    assert command(f"cache import {bundle}")[0] == 0
    written = [json.loads(line) for line in bundle.read_text().splitlines()[1:]]
    for entry, record in zip(written, catalogue.entries(store), strict=True):
        assert {**entry, "format": 0} == {
            "id": entry_id(record.key),
            **record.to_json(),
            "format": 0,
        }
    assert "another release" not in command("cache list")[1]


def test_the_committed_workload_opens_whole():
    items = files.read(HERE / "fixtures" / "workload-format-1.jsonl", Options())
    assert [item.op for item in items] == ["kernel", "kernel", "matmul", "conv", "mixed"]
    assert items[2].shape == "matmul+bias 48x48x256 fp16" and items[2].asked == {
        "backends": ["triton"]
    }


@pytest.mark.parametrize("kept", [(0,), (0, 1), (0, 1, 2), (0, 1, 3)])
def test_a_bundle_that_has_lost_whole_lines_is_refused(command, store, tmp_path, kept):
    catalogue.merge(tmp_path / "from", records := [result(name) for name in "abc"])
    catalogue.export(tmp_path / "from", bundle := tmp_path / "bundle", bool)
    lines = bundle.read_text().splitlines(keepends=True)
    bundle.write_text("".join(lines[number] for number in kept))
    status, _, error = command(f"cache import {bundle}")
    assert status == 2 and "cut short" in error and not store.exists()
    with tilewright.settings(bundle=bundle), pytest.raises(ArgumentError, match="cut short"):
        for record in records:
            open_store(record.key["kernel"]).load(record.key)


def test_a_bundle_that_a_merge_has_added_to_opens(tmp_path):
    for name in "ab":
        catalogue.merge(tmp_path / name, [result(name)])
        catalogue.export(tmp_path / name, tmp_path / f"{name}.jsonl", bool)
    with open(tmp_path / "b.jsonl", "a") as file:
        file.write((tmp_path / "a.jsonl").read_text().splitlines()[1])
    assert list(Bundle(tmp_path / "b.jsonl")) == [result("b"), result("a")]


def test_run_takes_a_console_script_and_says_if_nothing_was_recorded(tmp_path):
    work = tmp_path / "work.jsonl"
    done = run_python("-m", "tilewright", "run", "--record", str(work), "pytest", "--version")
    assert done.returncode == 0 and done.stderr.count("nothing was recorded. Check") == 1
    line = f"-m tilewright run --record {work} torchrun --standalone --local-addr 127.0.0.1"
    done = run_python(*line.split(), str(HERE / "deployed_program.py"), TILEWRIGHT_MODE="predict")
    assert done.returncode == 0 and "nothing was recorded" not in done.stderr, done.stderr
    assert {item.op for item in files.read(work, Options())} >= {"kernel", "matmul"}


def test_an_unknown_command_and_an_empty_recording_are_named(command, tmp_path):
    status, _, error = command("run no-such-command")
    assert status == 2 and "no command of that name" in error
    (tmp_path / "work.jsonl").touch()
    status, _, error = command(f"tune {tmp_path / 'work.jsonl'}")
    assert status == 2 and "nothing was recorded. Check" in error


def test_diff_shows_what_was_added_removed_and_changed(command, tmp_path):
    sides = {
        "a": [result("same"), result("gone"), result("retuned"), result("upgraded")],
        "b": [result("same"), result("new"), result("retuned", 1, (5.0, 4.0))],
    }
    sides["b"].append(result("upgraded", 0, (2.5,), triton="3.7.0"))
    for name, entries in sides.items():
        catalogue.merge(tmp_path / name, entries)
        catalogue.export(tmp_path / name, tmp_path / f"{name}.jsonl", bool)
    status, out, _ = command(f"cache diff {tmp_path}/a.jsonl {tmp_path}/b.jsonl --json")
    found = json.loads(out)

    def times(kind):
        rows = ([r["problem"], r["before"], r["after"]] for r in found[kind])
        return [(name, *(side and side["time_us"] for side in sides)) for name, *sides in rows]

    assert (status, found["unchanged"]) == (0, 1)
    assert times("added") + times("removed") == [("new()", None, 5), ("gone()", 5, None)]
    assert times("changed") == [("retuned()", 5, 4), ("upgraded()", 5, 2.5)]
    out = command(f"cache diff {tmp_path}/a.jsonl {tmp_path}/b")[1]
    assert "1.25x" in out and out.endswith("1 added, 1 removed, 2 changed, 1 unchanged.\n")
    assert command(f"cache diff {tmp_path}/a {tmp_path}/a.jsonl")[1].startswith("0 added, 0 r")
    for other in (tmp_path / "absent", HERE / "helpers.py"):
        assert command(f"cache diff {tmp_path}/a.jsonl {other}")[0] == 2


def test_no_prediction_is_over_the_roofline(command, tmp_path):
    """Decoding reads few of the experts, and the model has a long head's rate above the card's."""
    config = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 16}
    config |= {"num_experts": 128, "num_experts_per_tok": 8, "vocab_size": 151936}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "qwen3_moe"}))
    out = command(f"tune {tmp_path} --tokens 1 --device h100 --json")[1]
    rows = {row["label"]: row for row in json.loads(out)["problems"]}
    assert max(row["roofline_share"] for row in rows.values()) == 1
    # Eight experts have 50 MB, and all of them 805 MB.
    assert 0.5 < rows["experts up"]["roofline_share"] < 1 and rows["experts up"]["time_us"] < 30
