"""A matrix multiplication, as the tuner sees it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilewright._core.device import MIB, Device
from tilewright._core.launch import Plan
from tilewright._core.model import estimate_us
from tilewright._core.model_guide import Estimate
from tilewright._core.trial import Candidate
from tilewright.ops._matmul import vendor
from tilewright.ops._matmul.config import Config
from tilewright.ops._matmul.plan import make_plan
from tilewright.ops._matmul.problem import Matmul
from tilewright.ops._matmul.rig import MatmulRig
from tilewright.ops._matmul.space import space
from tilewright.ops._matmul.tensors import describe
from tilewright.ops._matmul.work import describe_work, vendor_estimate_us

# An operand above this size gets no random stand-in if a candidate will copy it too.
SMALL_OPERAND_BYTES = 16 * MIB


class MatmulTask:
    def __init__(
        self, problem: Matmul, device: Device, inputs: Mapping[str, Tensor] | None = None
    ) -> None:
        """`inputs` are the caller's operands, for when there is no room for stand-ins."""
        self.problem = problem.canonical()
        self.device = device
        self._inputs = inputs or {}

    def __str__(self) -> str:
        return str(self.problem)

    def key(self) -> dict[str, Any]:
        problem = json.loads(json.dumps(asdict(self.problem)))
        return {"op": "matmul", "problem": problem, "source": _source_digest()}

    def rank(self, backends: tuple[str, ...], effort: str) -> list[Estimate]:
        problem, device = self.problem, self.device
        estimates = []
        if "triton" in backends:
            configs = space(problem, device, effort).members
            times_us = estimate_us([describe_work(c, problem, device) for c in configs], device)
            estimates += [
                Estimate(c.candidate(), time_us, binary=c._replace(band=0, split=0, tail=0))
                for c, time_us in zip(configs, times_us, strict=True)
            ]
        if "torch" in backends:
            time_us = vendor_estimate_us(problem, device)
            estimates += [
                Estimate(c, time_us, None) for c in reversed(vendor.candidates(problem, device))
            ]
        return sorted(estimates, key=lambda estimate: estimate.time_us)

    def plan(self, candidate: Candidate) -> Plan:
        if candidate.backend == "torch":
            return Plan(())
        return make_plan(self.problem, Config.of(candidate), self.device)

    def rig(self, where: torch.device, candidates: list[Candidate]) -> MatmulRig:
        packed = {name for c in candidates for name, _ in c.params if name.startswith("pack_")}
        borrowed = {
            name: tensor
            for name, tensor in self._inputs.items()
            if f"pack_{name}" in packed and describe(tensor).distinct_bytes > SMALL_OPERAND_BYTES
        }
        operands: dict[str, Any] = {name: describe(tensor) for name, tensor in borrowed.items()}
        return MatmulRig(replace(self.problem, **operands), self.device, where, borrowed)


@cache
def _source_digest() -> str:
    """Editing a kernel, a helper or the way they are launched makes stored times stale."""
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("kernels/*.py")), folder / "plan.py", folder / "config.py"]
    files.append(folder.parents[1] / "_triton" / "gluon.py")
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
