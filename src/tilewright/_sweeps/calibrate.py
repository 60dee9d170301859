"""A calibration measures just enough of a card to fit the model to it."""

import random
from collections.abc import Iterator

import torch

from tilewright._cases.cases import Case
from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._core.search.ranking import Estimate
from tilewright._gpu.program import start_compiling
from tilewright._sweeps.files import Sweep, from_entry
from tilewright._sweeps.measure import measure

# Bound in turn by launch, latency, DRAM, the last wave, stores and the tensor cores.
SIZES = (
    *((256, 256, 256), (768, 512, 1024), (64, 128, 16384), (16, 1024, 8192)),
    *((16, 8192, 4096), (64, 12288, 3072), (256, 5120, 6144), (384, 2560, 8192)),
    *((1280, 2304, 4096), (16384, 1024, 256), (4096, 2048, 1024), (3072, 6144, 3072)),
)
LEADING_BINARIES = 3
OTHER_BINARIES = 2  # of each problem's, drawn from those within the next factor of its best
SLOWEST = 2.0
MAX_CANDIDATES = 150


def measure_card(device: Device, where: torch.device) -> Iterator[Sweep]:
    """Every problem times every binary that it can run, so a compilation is used many times."""
    dtype = "bf16" if device.has_bf16 else "fp16"
    with settings.overriding(batch_invariant=False):  # the constants are for every family
        tasks = [Case("mm", sizes, dtype).task(device) for sizes in SIZES]
    plausible, binaries = [], set()
    for task in tasks:
        ranking = task.rank(("triton",), "default")
        plausible.append([e for e in ranking if e.time_us <= SLOWEST * ranking[0].time_us])
        for estimate in _representatives(plausible[-1]):
            binaries.add(estimate.binary)
            start_compiling(task.plan(estimate.candidate), device)
    for task, estimates in zip(tasks, plausible, strict=True):
        candidates = [e.candidate for e in estimates if e.binary in binaries][:MAX_CANDIDATES]
        yield from_entry(measure(task, candidates, where))


def _representatives(estimates: list[Estimate]) -> list[Estimate]:
    by_binary = [*{e.binary: None for e in estimates}]
    first = {e.binary: e for e in reversed(estimates)}
    leaders = {e.candidate.family: e for e in reversed(estimates)}
    others = by_binary[LEADING_BINARIES:]
    drawn = random.Random(0).sample(others, min(OTHER_BINARIES, len(others)))
    return [*leaders.values(), *(first[b] for b in by_binary[:LEADING_BINARIES] + drawn)]
