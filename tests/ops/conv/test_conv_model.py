"""The model on convolutions, and `perf_model.estimate_conv_time`."""

import math
from statistics import geometric_mean, median

import pytest
import torch
from helpers import FIXTURES

from tilewright import ArgumentError
from tilewright._cases.conv_cases import ConvCase
from tilewright._core.device import DEVICES
from tilewright._sweeps import files as sweep_files
from tilewright._sweeps.replay import replay
from tilewright.perf_model import estimate_conv_time

HELD_OUT = FIXTURES / "sweeps" / "conv_held_out.jsonl.gz"


def estimate(layout=torch.channels_last, **changes):
    x = torch.empty(64, 128, 28, 28, dtype=torch.bfloat16, device="meta", memory_format=layout)
    sizes = {"BATCH": 64, "IN_C": 128, "IN_H": 28, "IN_W": 28, "OUT_H": 28, "OUT_W": 28}
    filters = {"KERNEL_N": 128, "KERNEL_H": 3, "KERNEL_W": 3}
    tile = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}
    return estimate_conv_time(**{"x": x, "device": "h100"} | sizes | filters | tile | changes)


def test_picks_on_layers_that_it_was_not_fitted_to():
    scores = [replay(sweep) for sweep in sweep_files.read(HELD_OUT)]
    assert geometric_mean(score.first_pick_speed for score in scores) >= 0.93
    assert geometric_mean(score.best_of_8_speed for score in scores) >= 0.99


@pytest.mark.parametrize("gradient", ["", ",weight_grad"])
def test_a_stored_depthwise_config_does_not_run_another_convolution(gradient):
    depthwise, dense = (
        ConvCase.parse("conv2d", f"8x64x28x28,64x3x3,p1,g{groups}{gradient}").task(DEVICES["h100"])
        for groups in (64, 1)
    )
    candidates = [estimate.candidate for estimate in depthwise.rank(("triton",), "default")]
    assert candidates and all(map(depthwise.admits, candidates))
    assert not any(map(dense.admits, candidates))


def test_taps_share_their_input():
    task = ConvCase.parse("conv2d", "64x128x28x28,128x3x3,p1").task(DEVICES["h100"])
    work = task.work([task.rank(("triton",), "default")[0].candidate])
    assert work.dram_input_bytes[0] == pytest.approx(2 * 128 * (64 * 28 * 28 + 128 * 9), rel=0.1)


def test_the_estimate_follows_recorded_pointer_kernels():
    speeds, errors = [], []
    for sweep in sweep_files.read(HELD_OUT):
        conv, pairs = sweep.problem, []
        x = torch.empty_strided(conv.x.shape, conv.x.strides, dtype=torch.bfloat16, device="meta")
        sizes = (*conv.x.shape, conv.out.shape[1], *conv.weight.shape[2:], *conv.out.shape[2:])
        for candidate in sweep.timed:
            knobs = dict(candidate.params)
            if candidate.family == "pointer" and "pack_a" not in knobs:
                tile = (knobs["block_m"], knobs["block_k"], knobs["block_n"])
                time_ms = estimate_conv_time(
                    knobs["warps"], knobs["stages"], x, *sizes, *tile, device="h200"
                )
                pairs.append((1e3 * time_ms, sweep.trials[candidate].time_us))
        speeds.append(min(time_us for _, time_us in pairs) / min(pairs)[1])
        errors += [abs(predicted / time_us - 1) for predicted, time_us in pairs]
    assert geometric_mean(speeds) >= 0.85 and median(errors) <= 0.25


def test_the_estimate_knows_limits_layouts_and_spellings(capsys):
    assert estimate(num_stages=9) == math.inf
    assert estimate(torch.contiguous_format) > 2 * estimate()
    assert estimate(BLOCK_M=None, BLOCK_SIZE_M=128, debug=True) == estimate()
    assert "bound by" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": None}, "x must"),
        ({"IN_C": -1}, "IN_C"),
        ({"OUT_H": None}, "OUT_H"),
        ({"device": "z80"}, "z80"),
    ],
)
def test_the_estimate_names_what_is_wrong(change, cause):
    with pytest.raises(ArgumentError, match=cause):
        estimate(**change)
