"""A matrix multiplication, as the tuner sees it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewright._core.device import MIB, Device
from tilewright._core.launch import Plan
from tilewright._core.space import Space
from tilewright._core.trial import Candidate
from tilewright._core.work import Work
from tilewright.ops._matmul import vendor
from tilewright.ops._matmul.config import Config
from tilewright.ops._matmul.plan import make_plan
from tilewright.ops._matmul.problem import Matmul
from tilewright.ops._matmul.rig import MatmulRig
from tilewright.ops._matmul.space import space
from tilewright.ops._matmul.tensors import describe
from tilewright.ops._matmul.tiled_task import TiledTask
from tilewright.ops._matmul.work import describe_work, vendor_estimate_us

# An operand above this size gets no random stand-in if a candidate will copy it too.
SMALL_OPERAND_BYTES = 16 * MIB


class MatmulTask(TiledTask[Matmul]):
    op = "matmul"
    times_sole_candidate = True

    def __init__(
        self, problem: Matmul, device: Device, inputs: Mapping[str, Tensor] | None = None
    ) -> None:
        """`inputs` are the caller's operands, for when there is no room for stand-ins."""
        super().__init__(problem, device)
        self._inputs = inputs or {}

    def space(self, effort: str) -> Space[Config]:
        return space(self.problem, self.device, effort)

    def describe(self, configs: Config) -> Work:
        return describe_work(configs, self.problem, self.device)

    def make_plan(self, problem: Matmul, config: Config) -> Plan:
        return make_plan(problem, config, self.device)

    def vendors(self, has_rivals: bool) -> dict[Candidate, float]:
        candidates = vendor.candidates(self.problem, self.device)[::-1]
        return dict.fromkeys(candidates, vendor_estimate_us(self.problem, self.device))

    def rig(self, where: torch.device) -> MatmulRig:
        packed = self._packed()
        borrowed = {
            name: tensor
            for name, tensor in self._inputs.items()
            if name in packed and describe(tensor).distinct_bytes > SMALL_OPERAND_BYTES
        }
        operands: dict[str, Any] = {name: describe(tensor) for name, tensor in borrowed.items()}
        return MatmulRig(replace(self.problem, **operands), self.device, where, borrowed)
