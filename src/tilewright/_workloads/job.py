"""A `Job` tunes problems ahead of their use on one card, or predicts for an absent card."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from tilewright._cases.cases import AnyCase
from tilewright._cases.posed import Posed
from tilewright._core import settings
from tilewright._core.device import INTERPRETER
from tilewright._core.errors import ArgumentError, NoKernelError, NotTunedError
from tilewright._core.model.calibration import constants_for
from tilewright._core.model.price import roofline_us
from tilewright._core.store import entry
from tilewright._gpu.capacity import check_memory
from tilewright._gpu.probe import find_card
from tilewright._gpu.program import start_compiling
from tilewright._gpu.race import race
from tilewright._tuner import policy
from tilewright._tuner.buckets import recall, start_early
from tilewright._workloads.items import Item, KernelCall

Row = dict[str, Any]


@contextmanager
def _settings_for(item: Item) -> Iterator[None]:
    """Have just the problem that is named tuned, as its workload asks."""
    with settings.settings(**getattr(item, "asked", {}), buckets=False), policy.without_fallback():
        yield


class Job:
    def __init__(self, card: str | None, interprets: bool = False, is_bulk: bool = False) -> None:
        """In bulk, a problem that cannot be tuned gets a row that says why, and not an error; and
        PyTorch's time is the one that the search took, not that of a race of its own.
        """
        self._is_bulk = is_bulk
        self.device, self.where = find_card(card or None)
        if interprets:
            self.device, self.where = INTERPRETER, torch.device("cpu")
        if self.where:
            self.remark = f"Results are kept in {settings.current().store}."
        else:
            cause = "This card was not run" if card else "No GPU was found"
            arch = self.device.target.arch
            self.remark = (
                f"{cause}: every time is predicted, and nothing is stored. The kernels were "
                f"compiled for {arch if self.device.is_amd else f'sm_{arch}'}."
            )
        if (constants := constants_for(self.device)).uncertainty > 1:
            self.remark += f" The model is not fitted to this card ({constants.origin})."

    def start(self, items: Iterable[Item]) -> None:
        """The problems compile together, rather than each leaving cores idle in its turn."""
        for item in items:
            try:
                if isinstance(item, AnyCase | Posed):
                    self._start(item)
            except (ArgumentError, NoKernelError):
                if not self._is_bulk:
                    raise

    def run(self, item: Item) -> Row:
        row = asdict(item) if isinstance(item, AnyCase) else {"op": item.op, "label": item.label}
        row |= {"shape": item.shape}
        try:
            with _settings_for(item):
                if isinstance(item, AnyCase | Posed):
                    return row | self._run(item)
                # These import Triton.
                from tilewright._engines.tuning import tune_batch
                from tilewright._workloads.kernel_calls import tune_kernel

                if not isinstance(item, KernelCall):
                    return row | tune_batch(item, self.device, self.where)
                return row | tune_kernel(item.recorded, self.device, self.where)
        except (ArgumentError, NoKernelError) as error:
            if not self._is_bulk:
                raise
            source = "failed" if isinstance(error, NotTunedError) else "skipped"
            return row | {"source": source, "note": str(error)}

    def _start(self, item: AnyCase | Posed) -> None:
        with _settings_for(item):
            config, task = settings.current(), self._task(item)
            if self.where:
                start_early(task, reuses=True)
            else:
                for estimate in task.rank(config.backends, config.effort)[:1]:
                    start_compiling(task.plan(estimate.candidate), self.device)

    def _task(self, item: AnyCase | Posed) -> Any:
        if self.where or self._is_bulk:
            check_memory(item.shape, 2 * item.problem().dram_bytes, self.device, self.where)
        return item.task(self.device)

    def _run(self, item: AnyCase | Posed) -> Row:
        task, where = self._task(item), self.where
        choice = recall(task, where)
        time_us, torch_us = choice.time_us, entry.torch_us(choice.trials)
        if where and choice.source == "measured" and not (self._is_bulk or isinstance(item, Posed)):
            args = item.arguments(where)
            runs = {"ours": partial(item.ours(), *args), "torch": partial(item.eager(), *args)}
            time_us, torch_us = race(runs, where).values()
        problem, resources = task.problem, choice.trial.resources
        floor_us = roofline_us(problem.flops, problem.touched_bytes, problem.precision, self.device)
        if choice.source == "predicted":  # the model is fitted to times, and knows no floor
            time_us = max(time_us, floor_us)
        return {
            "choice": entry.candidate_to_json(choice.candidate),
            "summary": problem.summary(choice.candidate),
            "source": choice.source,
            "time_us": time_us,
            "torch_us": torch_us,
            "roofline_share": floor_us / time_us,
            "resources": asdict(resources) if resources else None,
        }
