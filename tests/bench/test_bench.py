"""The parts of `tilewright bench` that need no GPU."""

import os
from dataclasses import replace

import pytest
import torch
from helpers import WHERE

from tilewright._bench import convolutions
from tilewright._bench.fresh import ColdTime, lasting_process
from tilewright._cases.conv_cases import ConvCase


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


@pytest.mark.parametrize("gradient", [None, "input_grad", "weight_grad"])
def test_both_sides_of_a_convolutions_race_compute_the_same(ours, gradient):
    layers = list(convolutions.layers("conv_other", gradient=gradient))
    assert [case.op[4:] for case in layers[2:4] + layers[-1:]] == ["1d", "3d", "_transpose2d"]
    assert layers[5].sizes == (2, 32, 96, 96, 96, 64, 3, 3, 3)
    for op, text in (("conv1d", "2x8x9,4x3,s2,g2"), ("conv_transpose2d", "1x4x3x3,8x2x3,s2")):
        case = replace(ConvCase.parse(op, text, dtype="fp32"), gradient=gradient)
        with torch.backends.cudnn.flags(enabled=True):  # as `arguments` sets some
            args = case.arguments(WHERE)
            torch.testing.assert_close(
                case.ours()(*args), case.eager()(*args), rtol=1e-3, atol=1e-3
            )
