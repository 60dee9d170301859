"""A task whose candidates all take the public function's tensors, and its rig."""

from abc import abstractmethod
from functools import partial
from math import nan
from typing import Any

import torch
from torch import Tensor

from tilewright._core.trial import Candidate
from tilewright._gpu import program
from tilewright._gpu.timer import Run
from tilewright.ops._matmul.plan import OUT
from tilewright.ops._matmul.tiled_task import P, TiledTask
from tilewright.ops._matmul.vendor import Route


class SlotTask(TiledTask[P]):
    @abstractmethod
    def stand_ins(self, where: torch.device, generator: torch.Generator) -> list[Any]:
        """Random values for the slots, `out` among them."""

    @abstractmethod
    def torch_route(self, candidate: Candidate, where: torch.device) -> Route:
        """It makes a new result, unless the public function is given one."""

    @abstractmethod
    def find_fault(self, values: list[Any], result: Tensor) -> str | None: ...

    def rig(self, where: torch.device) -> "SlotRig":
        return SlotRig(self, where)


class SlotRig:
    def __init__(self, task: SlotTask[Any], where: torch.device) -> None:
        self._task, self._where = task, where
        self.values = task.stand_ins(where, torch.Generator(where).manual_seed(0))

    def bind(self, candidate: Candidate) -> Run:
        task = self._task
        if candidate.backend == "torch":
            return partial(task.torch_route(candidate, self._where), *self.values)
        return partial(program.load(task.plan(candidate), task.device, self._where), *self.values)

    def check(self, run: Run) -> str | None:
        out = self.values[OUT]
        out.fill_(nan if out.is_floating_point() else torch.iinfo(out.dtype).min)
        result = run()
        return self._task.find_fault(self.values, out if result is None else result)
