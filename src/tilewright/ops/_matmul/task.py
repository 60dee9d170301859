"""A matrix multiplication, as the tuner sees it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright._core.calibration import constants_for
from tilewright._core.device import MIB, Device
from tilewright._core.launch import Plan
from tilewright._core.model import Price
from tilewright._core.ranking import Estimate, Ranking
from tilewright._core.space import Table
from tilewright._core.trial import Candidate
from tilewright._core.work import Work
from tilewright.ops._matmul import vendor
from tilewright.ops._matmul.config import POINTER_FAMILIES, Config, summary
from tilewright.ops._matmul.plan import make_plan
from tilewright.ops._matmul.problem import Matmul
from tilewright.ops._matmul.rig import MatmulRig
from tilewright.ops._matmul.space import space
from tilewright.ops._matmul.tensors import describe
from tilewright.ops._matmul.work import describe_work, vendor_estimate_us

# An operand above this size gets no random stand-in if a candidate will copy it too.
SMALL_OPERAND_BYTES = 16 * MIB
# Sources that launch the same binaries as a released one keep its digest, and so its results.
RELEASED_DIGESTS = {"4d81a1aff323ac5a": "fac87d743b5f0ece"}


class MatmulTask:
    def __init__(
        self, problem: Matmul, device: Device, inputs: Mapping[str, Tensor] | None = None
    ) -> None:
        """`inputs` are the caller's operands, for when there is no room for stand-ins."""
        self.as_given, self.problem = problem, problem.canonical()
        self.device = device
        self._inputs = inputs or {}

    def __str__(self) -> str:
        return str(self.problem)

    def key(self) -> dict[str, Any]:
        problem = json.loads(json.dumps(asdict(self.problem)))
        return {"op": "matmul", "problem": problem, "source": _source_digest()}

    def rank(self, backends: tuple[str, ...], effort: str) -> Ranking:
        problem, device = self.problem, self.device
        configs, times_us = Table.of(Config, ()), np.empty(0)
        if "triton" in backends and (configs := space(problem, device, effort).table):
            work = describe_work(configs.columns, problem, device)
            times_us = Price(work, device, constants_for(device)).time_us
        vendors = vendor.candidates(problem, device)[::-1] if "torch" in backends else []
        times_us = np.append(times_us, [vendor_estimate_us(problem, device) for _ in vendors])

        def estimate(index: int) -> Estimate:
            time_us = float(times_us[index])
            if index >= len(configs):
                return Estimate(vendors[index - len(configs)], time_us)
            return estimate_of(configs[index], time_us)

        return Ranking(times_us, estimate)

    def work(self, candidates: Sequence[Candidate]) -> Work:
        configs = Table.of(Config, map(Config.of, candidates))
        return describe_work(configs.columns, self.problem, self.device)

    def rejected(self, effort: str) -> dict[Candidate, str]:
        rejected = space(self.problem, self.device, effort).rejected
        return {config.candidate(): rule for config, rule in rejected.items()}

    def summary(self, candidate: Candidate) -> str:
        return summary(candidate)

    def plan(self, candidate: Candidate) -> Plan:
        if candidate.backend == "torch":
            return Plan(())
        return make_plan(self.problem, Config.of(candidate), self.device)

    def count_helpers(self) -> int:
        return len(self._packed())

    def rig(self, where: torch.device) -> MatmulRig:
        packed = self._packed()
        borrowed = {
            name: tensor
            for name, tensor in self._inputs.items()
            if name in packed and describe(tensor).distinct_bytes > SMALL_OPERAND_BYTES
        }
        operands: dict[str, Any] = {name: describe(tensor) for name, tensor in borrowed.items()}
        return MatmulRig(replace(self.problem, **operands), self.device, where, borrowed)

    def _packed(self) -> list[str]:
        """The inputs that some candidate copies."""
        offered = space(self.problem, self.device, "default").table.columns
        return [name for name in ("a", "b") if getattr(offered, f"pack_{name}").any()]


def estimate_of(c: Config, time_us: float) -> Estimate:
    binary = c._replace(band=0, split=0, tail=0)
    tile = (c.is_a(*POINTER_FAMILIES), c.block_m, c.block_n)
    return Estimate(c.candidate(), time_us, binary, tile)


@cache
def _source_digest() -> str:
    """Editing a kernel, a helper or the way they are launched makes stored times stale."""
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("kernels/*.py")), folder / "plan.py", folder / "config.py"]
    files.append(folder.parents[1] / "_triton" / "gluon.py")
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
    return RELEASED_DIGESTS.get(digest, digest)
