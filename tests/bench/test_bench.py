"""The parts of `tilewright bench` that need no GPU."""

import os

from tilewright._bench.fresh import ColdTime, lasting_process


def test_a_kept_folder_reports_the_time_of_the_call_that_filled_it(tmp_path):
    first = ColdTime(tmp_path / "peer")
    (tmp_path / "peer").mkdir()
    (tmp_path / "peer" / "kernel").touch()
    assert first.given(80.0) == 80.0
    assert ColdTime(tmp_path / "peer").given(2.0) == 80.0


def test_a_folder_that_was_left_half_filled_gives_no_cold_time_and_is_kept(tmp_path):
    (tmp_path / "kernel").touch()
    assert [ColdTime(tmp_path).given(took_s) for took_s in (30.0, 2.0)] == [None, None]
    assert (tmp_path / "kernel").exists()


def test_a_lasting_process_is_one_process_with_caches_of_its_own(tmp_path):
    with lasting_process(str(tmp_path)) as process:
        pids = {process.submit(os.getpid).result() for _ in range(3)}
        cache = process.submit(os.getenv, "TRITON_CACHE_DIR").result()
    assert len(pids) == 1 and os.getpid() not in pids
    assert cache.startswith(str(tmp_path)) and cache != os.getenv("TRITON_CACHE_DIR")
