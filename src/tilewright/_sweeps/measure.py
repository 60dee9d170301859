"""`measure` sweeps a problem's space on the GPU."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewright._core.device import Device
from tilewright._core.search.sweep import sweep
from tilewright._core.store.entry import Entry
from tilewright._core.store.journal import Journal
from tilewright._core.trial import Candidate
from tilewright._gpu.probe import interpreting, probe
from tilewright._gpu.race import require_gpu
from tilewright._tuner.bench import Bench
from tilewright._tuner.op import OpTunable
from tilewright._tuner.task import Task


def timing_device(command: str) -> tuple[torch.device, Device]:
    where = torch.device("cpu") if interpreting() else require_gpu(command)
    device = probe(where)
    assert device is not None
    return where, device


def measure(task: Task[Any], candidates: Sequence[Candidate], where: torch.device) -> Entry:
    tunable = OpTunable(task, where)
    tunable.rests = True
    with Bench(tunable, {}, Journal(None)) as bench:
        return Entry(tunable.key, sweep(candidates, bench))
