"""Sweeps a problem's space on the GPU."""

from collections.abc import Sequence

import torch

from tilewright._bench.race import require_gpu
from tilewright._core.device import Device
from tilewright._core.record import Record
from tilewright._core.sweep import sweep
from tilewright._core.trial import Candidate
from tilewright._gpu.probe import interpreting, probe
from tilewright._tuner.choose import store_key
from tilewright._tuner.live_bench import LiveBench
from tilewright._tuner.task import Task


def timing_device(command: str) -> tuple[torch.device, Device]:
    """The GPU, or the interpreter."""
    where = torch.device("cpu") if interpreting() else require_gpu(command)
    device = probe(where)
    assert device is not None
    return where, device


def record(task: Task, candidates: Sequence[Candidate], where: torch.device) -> Record:
    trials = sweep(candidates, LiveBench(task, where, list(candidates), rests=True))
    return Record(store_key(task), trials)
