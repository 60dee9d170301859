"""`cache prune`, `export` and `diff` over a store's life: others' files, races and edits."""

import json
import os
import random
import runpy
import threading
from dataclasses import replace

import pytest
from test_deployment import result
from user_kernels import Judge, blocks, double, script, winner, zeros

import tilewright
from tilewright._core.store import catalogue
from tilewright._core.store.bundle import Bundle

DIGEST = "0123456789abcdef" * 2


def test_prune_deletes_only_our_own_files(command, store):
    catalogue.merge(store, [result()])
    (ours,) = catalogue.paths(store).values()
    ours.write_text(ours.read_text()[:60])
    (draft := store / f"{DIGEST}.{DIGEST}.tmp").write_text("{")
    theirs = {
        "results_of_the_final_training_01.json": "{",
        "results_of_the_final_training_01.old.tmp": "",
        f"{DIGEST}.json": '{"loss": 0.25}',
        f"{DIGEST[::-1]}.json": "",
        f"{DIGEST}.download.tmp": "half of it",
        f"kernels/a/{DIGEST}.json": '{"format": 1, "rows": []}',
    }
    for name, text in theirs.items():
        (store / name).write_text(text)
    for path in store.rglob("*"):
        os.utime(path, (0, 0))
    for line in ("", "--stale", "--older-than 1"):
        assert command(f"cache prune {line}")[0] == 0
    assert {name: (store / name).read_text() for name in theirs} == theirs
    assert not ours.exists() and not draft.exists()


def test_exports_to_one_bundle_at_once(tmp_path):
    (folder := tmp_path / "shared").mkdir()
    roots, bundle = [tmp_path / name for name in "abcd"], folder / "bundle"
    for root in roots:
        catalogue.merge(root, [result(root.name, n=n) for n in range(50)])
    (link := tmp_path / "link").symlink_to(bundle)
    threads = [
        threading.Thread(target=catalogue.export, args=(root, target, bool))
        for root, target in zip(roots, [bundle, link] * 2, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(list(Bundle(bundle))) == 200 and list(folder.iterdir()) == [bundle]


@pytest.mark.parametrize("is_bundled", [False, True])
def test_a_miss_takes_the_nearest_of_400_stored_keys(store, tmp_path, is_bundled):
    def kernel():
        return judge.tuned(double, blocks(*sizes))

    sizes, judge = [16, 32, 64, 128], Judge()
    judge.double(kernel(), 8)
    (path,), (first,) = catalogue.paths(store).values(), catalogue.entries(store)
    path.unlink()
    (scope,), by_size = first.winners, {dict(c.params)["BLOCK"]: c for c in first.trials}
    best = {1000 + 10 * step: random.Random(step).choice(sizes) for step in range(400)}
    entries = [
        replace(first, key=first.key | {"arguments": {"n": n}}, winners={scope: by_size[size]})
        for n, size in best.items()
    ]
    catalogue.merge(source := tmp_path / "tuned", entries)
    catalogue.export(source, bundle := tmp_path / "bundle", bool)
    with tilewright.settings(
        mode="serve", **{"bundle": bundle} if is_bundled else {"store": source}
    ):
        served = kernel()
        for n in list(best)[::10]:
            served[judge.grid(n, programs=1)](zeros(n + 1), zeros(n + 1), n + 1)
            assert winner(served) == best[n]


KERNEL = """
@tilewright.autotune(blocks(16, 32), ["n"])
@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, {factor} * tl.load(x + at, at < n), at < n)

for n in {sizes}:
    scale[cover(n)](ramp(n), zeros(n), n)
"""
FUNCTION = """
def scale(config):
    double[cover(8)](ramp(8) * {factor}, out := zeros(8), 8, **config.kwargs)
    return out

for n in {sizes}:
    tilewright.tune(scale, blocks(16, 32), key=dict(n=n))
"""


@pytest.fixture(params=[KERNEL, FUNCTION], ids=["kernel", "function"])
def run(request, tmp_path):
    def run(factor, sizes=(8,), name="train.py"):
        path = script(tmp_path, request.param.format(factor=factor, sizes=sizes), name)
        with tilewright.settings(effort="quick"):
            runpy.run_path(path, run_name="__main__")

    return run


def sources(place):
    return sorted((e.key["arguments"]["n"], e.key["source"]) for e in catalogue.entries(place))


def test_an_edit_changes_a_result(run, command, store, tmp_path):
    before, after = tmp_path / "before", tmp_path / "after"
    run(2, sizes=(8, 9))
    for bundle in (before, after):
        command(f"cache export {bundle}")
    run(30)
    command(f"cache export {after}")
    for later in (after, store):
        found = json.loads(command(f"cache diff {before} {later} --json")[1])
        (changed,) = found.pop("changed")
        assert changed["before"]["time_us"] and changed["after"]["time_us"]
        assert found == {"added": [], "removed": [], "unchanged": 1}
    command("cache prune --stale")
    assert sources(store) == sorted({*sources(after)} - {*sources(before)}) != []


def test_a_bundle_follows_an_edit_that_was_tuned_in_a_new_store(run, command, tmp_path):
    for factor in (2, 30):
        with tilewright.settings(store=tmp_path / str(factor)):
            run(factor)
            command(f"cache export {tmp_path / 'bundle'}")
    assert sources(tmp_path / "bundle") == sources(tmp_path / "30")


def test_an_edit_that_was_taken_back_is_the_stale_one(run, command, store):
    run(2)
    original = sources(store)
    run(30)
    run(2)
    command("cache prune --stale")
    assert sources(store) == original


def test_what_another_script_uses_is_not_stale(run, command, store, tmp_path):
    for factor, name in ((2, "train.py"), (2, "serve.py"), (30, "train.py"), (400, "other.py")):
        run(factor, name=name)
    command("cache prune --stale")
    command(f"cache export {tmp_path / 'bundle'}")
    assert len(sources(store)) == len(sources(tmp_path / "bundle")) == 3


def test_an_imported_edition_is_not_stale_before_it_has_run(run, command, store, tmp_path):
    with tilewright.settings(store=tmp_path / "theirs"):
        run(30)
        command(f"cache export {tmp_path / 'bundle'}")
    run(2)
    command(f"cache import {tmp_path / 'bundle'}")
    command("cache prune --stale")
    assert len(sources(store)) == 2


def test_a_process_uses_several_bundles_and_the_first_decides(command, tmp_path, monkeypatch):
    first, second = tmp_path / "first.jsonl", tmp_path / "second.jsonl"
    for bundle, sizes, best in ((first, (10, 20), 16), (second, (20, 30), 32)):
        judge = Judge(lambda block, best=best: 1 + (block != best))
        with tilewright.settings(store=tmp_path / bundle.stem):
            for n in sizes:
                judge.double(judge.tuned(double, blocks(16, 32)), n)
            assert command(f"cache export {bundle}")[0] == 0

    def winners(sizes=(10, 20, 30), **settings):
        with tilewright.settings(**{"mode": "frozen"} | settings):
            kernel = judge.tuned(double, blocks(16, 32))
            return [judge.double(kernel, n) or winner(kernel) for n in sizes]

    monkeypatch.setenv("TILEWRIGHT_BUNDLE", f"{first}:{second}:")
    assert winners() == [16, 16, 32] and winners(bundle=[second, first]) == [16, 32, 32]
    assert winners((20,), bundle=[tmp_path / "lost.jsonl", second], mode="serve") == [32]
    with pytest.raises(tilewright.ArgumentError, match=r"lost\.jsonl"):
        winners(bundle=[first, tmp_path / "lost.jsonl"])
    monkeypatch.setenv("TILEWRIGHT_BUNDLE", str(second.rename(tmp_path / "at 12:00.jsonl")))
    assert winners((20, 30)) == [32, 32]
