"""A race times calls against each other, the way the tuner does."""

from collections.abc import Mapping

import torch

from tilewright._core.errors import ArgumentError
from tilewright._core.trial import typical
from tilewright._gpu.probe import current_gpu, probe_gpu
from tilewright._gpu.timer import GpuTimer, Run

# Samples scatter by 0.4 us, so placing a 7 us kernel to 0.5% takes some hundreds of them.
MAX_ROUNDS = 500
MIN_ROUNDS = 15
BUDGET_US = 15_000  # of the kernels' own time


def require_gpu(command: str) -> torch.device:
    if (where := current_gpu()) is None:
        raise ArgumentError(
            f"{command} measures kernels, so it needs a GPU; `tilewright doctor` says more"
        )
    return where


def race(runs: Mapping[str, Run], where: torch.device) -> dict[str, float]:
    """The result has microseconds for each run, by name."""
    for run in runs.values():
        run()
    timer, calls = GpuTimer(probe_gpu(where.index), where), list(runs.values())
    round_us = sum(samples[0] for samples in timer.sample(calls, 1))
    timer.rest_us = 2 * round_us / len(calls)
    rounds = min(max(int(BUDGET_US / round_us), MIN_ROUNDS), MAX_ROUNDS)
    return dict(zip(runs, map(typical, timer.sample(calls, rounds)), strict=True))
