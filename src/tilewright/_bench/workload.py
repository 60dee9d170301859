"""Tunes a list of problems ahead of their use, or predicts for a card that is not here."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from tilewright._bench.cases import AnyCase
from tilewright._bench.race import race
from tilewright._core import model, settings
from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright._core.record import Scope, candidate_to_json
from tilewright._gpu.probe import find_card
from tilewright._gpu.program import start_compiling
from tilewright._tuner.choose import choose, predict, start_early
from tilewright.ops._matmul.config import summary


class Job:
    def __init__(self, cases: Sequence[AnyCase], card: str | None) -> None:
        config = settings.current()
        self._scope = Scope(config.backends, config.effort)
        self.device, self._where = find_card(card or None)
        if self._where:
            self.remark = f"Results are kept in {config.store}."
        else:
            cause = "This card was not run" if card else "No GPU was found"
            arch = self.device.target.arch
            self.remark = (
                f"{cause}: every time is predicted, and nothing is stored. The kernels were "
                f"compiled for {arch if self.device.is_amd else f'sm_{arch}'}."
            )
        # All problems compile together, rather than each leaving cores idle in its turn.
        for case in cases:
            task = case.task(self.device)
            if self._where:
                check_memory(case, self.device)
                start_early(task)
            else:
                for estimate in task.rank(self._scope.backends, self._scope.effort)[:1]:
                    start_compiling(task.plan(estimate.candidate), self.device)

    def run(self, case: AnyCase) -> dict[str, Any]:
        task, where = case.task(self.device), self._where
        choice = choose(task, where) if where else predict(task, self._scope)
        time_us, torch_us = choice.time_us, choice.torch_us
        if where and choice.source == "measured":
            args = case.arguments(where)
            runs = {"ours": partial(case.ours(), *args), "torch": partial(case.eager(), *args)}
            time_us, torch_us = race(runs, where).values()
        problem, resources = task.problem, choice.trial.resources
        floor_us = model.roofline_us(
            problem.flops, problem.dram_bytes, problem.precision, self.device
        )
        return {
            **asdict(case),
            "shape": case.shape,
            "choice": candidate_to_json(choice.candidate),
            "summary": summary(choice.candidate),
            "source": choice.source,
            "time_us": time_us,
            "torch_us": torch_us,
            "roofline_share": floor_us / time_us,
            "resources": asdict(resources) if resources else None,
        }


def check_memory(case: AnyCase, device: Device) -> None:
    needed, (free, _) = case.problem().dram_bytes, torch.cuda.mem_get_info()
    if 2 * needed > free:
        raise ArgumentError(
            f"{case.shape} needs {2 * needed / 2**30:.1f} GiB to tune, and {device.name} "
            f"has {free / 2**30:.1f} GiB free"
        )
