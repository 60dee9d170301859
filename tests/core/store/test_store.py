"""The store, by itself and under the tuner."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from helpers import (
    DEVICE,
    FIXTURES,
    WHERE,
    assert_right,
    dense_problem,
    exact,
    operands,
    run_python,
)

import tilewright
from tilewright import ops
from tilewright._core.store.entry import FORMAT, Entry, Scope
from tilewright._core.store.folder import Store, read_entry
from tilewright._core.trial import Candidate, Trial
from tilewright._tuner.buckets import choose
from tilewright._tuner.keys import store_key
from tilewright.ops._matmul.task import MatmulTask

KEY = {"op": "test"}
SCOPE = Scope(("triton",), "default")
TUNE_ONE = """
import torch, tilewright
x = torch.ones(32, 32, dtype=torch.float16, device="cuda" if torch.cuda.is_available() else "cpu")
assert (tilewright.ops.mm(x, x) == 32).all()
"""


def add_trial(number):
    candidate = Candidate("triton", "pointer", (("number", number),))

    def change(record):
        trials = record.trials | {candidate: Trial(candidate, samples_us=(1.5,))}
        return Entry(record.key, trials, {SCOPE: candidate} | record.winners)

    return change


def small_task(device=DEVICE):
    return MatmulTask(dense_problem(32, 32, 32, "fp16"), device)


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_released_formats_open_whole(version):
    entries = Store(FIXTURES / f"store-format-{version}").paths()
    assert entries
    for path in entries:
        assert read_entry(path).to_json() == json.loads(path.read_text()) | {"format": FORMAT}


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda text: b"", id="empty"),
        pytest.param(lambda text: text[:-30], id="cut"),
        pytest.param(lambda text: b"\xc3\x28" + text, id="not UTF-8"),
        pytest.param(lambda text: b"[1, 2]", id="other JSON"),
        pytest.param(lambda text: b"[" * 100_000, id="nested"),
        pytest.param(lambda text: text.replace(b"1.5", b"NaN"), id="no time"),
        pytest.param(lambda text: text.replace(b'"number": 0', b'"number": 9', 1), id="no trial"),
        pytest.param(lambda text: text.replace(b'"number": 0', b'"number": [0]'), id="wrong type"),
        pytest.param(lambda text: text.replace(b'"test"', b'"other"'), id="another key"),
    ],
)
def test_a_damaged_entry_is_a_miss_and_one_warning_and_is_replaced(store, caplog, damage):
    Store(store).update(KEY, add_trial(0))
    (path,) = Store(store).paths()
    path.write_bytes(damage(path.read_bytes()))
    reader = Store(store)
    assert reader.load(KEY) == Entry(KEY)
    written = reader.update(KEY, add_trial(1))
    assert Store(store).load(KEY) == written and len(warnings(caplog)) == 1


def test_a_newer_format_is_a_miss_and_is_left_alone(store, caplog):
    Store(store).update(KEY, add_trial(0))
    (path,) = Store(store).paths()
    path.write_text('{"format": 99}')
    reader = Store(store)
    written = reader.update(KEY, add_trial(1))
    assert reader.load(KEY) == written and path.read_text() == '{"format": 99}'
    assert len(warnings(caplog)) == 1 and "format 99" in caplog.text


def test_eight_writers_lose_nothing_and_agree_on_a_winner(store):
    with ThreadPoolExecutor(8) as pool:
        seen = list(pool.map(lambda n: Store(store).update(KEY, add_trial(n)), range(8)))
    assert len(Store(store).load(KEY).trials) == 8
    assert len({record.winners[SCOPE] for record in seen}) == 1


def test_a_store_that_cannot_be_written_warns_once_and_remembers(store, caplog):
    store.write_text("a file is in the way, which stops root too")
    assert [choose(small_task(), WHERE).source for _ in range(2)] == ["measured", "stored"]
    assert len(warnings(caplog)) == 1 and "cannot be saved" in caplog.text


def test_a_full_disk_keeps_the_old_entry(store):
    before = Store(store).update(KEY, add_trial(0))
    script = f"""
import pathlib, resource
from tilewright._core.store.folder import Store
resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))
Store(pathlib.Path({str(store)!r})).update({KEY!r}, lambda record: record)
"""
    done = run_python("-c", script)
    assert done.returncode == 0 and done.stderr.count("cannot be saved") == 1
    assert Store(store).load(KEY) == before and not list(store.glob("*.tmp"))


def test_a_new_process_with_a_warm_store_times_nothing():
    first, second = (run_python("-c", TUNE_ONE, TRITON_PRINT_AUTOTUNING="1") for _ in range(2))
    assert "tuned matmul 32x32x32 fp16" in first.stdout, first.stderr
    assert (second.returncode, second.stdout) == (0, "")


def test_results_of_another_card_or_triton_are_not_reused(store):
    choose(small_task(), WHERE)
    key = store_key(small_task())
    assert Store(store).load(key).winners
    assert not Store(store).load(key | {"triton": "3.5.0+1"}).winners
    with tilewright.settings(mode="predict"):
        assert choose(small_task(), WHERE).source == "stored"
        assert choose(small_task(replace(DEVICE, name="other")), WHERE).source == "predicted"


def test_a_stored_winner_that_the_space_does_not_offer_is_replaced(store):
    Store(store).update(store_key(small_task()), add_trial(0))
    with tilewright.settings(backends="triton"):
        first, second = choose(small_task(), WHERE), choose(small_task(), WHERE)
    assert (first.source, second.source) == ("measured", "stored")
    assert first.candidate == second.candidate and "number" not in dict(first.candidate.params)


def test_a_choice_holds_for_its_backends_and_for_lesser_efforts():
    def source_and_backend(**settings):
        with tilewright.settings(**settings):
            choice = choose(small_task(), WHERE)
        return choice.source, choice.candidate.backend

    assert source_and_backend(backends="torch") == ("measured", "torch")
    assert source_and_backend(backends="triton", mode="predict") == ("predicted", "triton")
    assert source_and_backend(backends="triton", effort="quick") == ("measured", "triton")
    assert source_and_backend(backends="triton") == ("measured", "triton")
    assert source_and_backend(backends="triton") == ("stored", "triton")
    assert source_and_backend(backends="torch", effort="quick") == ("stored", "torch")


def test_two_threads_search_once(caplog):
    caplog.set_level(logging.INFO, "tilewright")
    (a, b), barrier = operands(32, 32, 32), threading.Barrier(2)

    def multiply(_):
        barrier.wait()
        return ops.mm(a, b)

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(multiply, range(2)):
            assert_right(result, exact(a, b))
    assert caplog.text.count("tuned matmul") == 1
