"""fp8 sums that leave the tensor cores after each block of K rule out configs, and cost time."""

from typing import Any

from tilewright._core.columns import Column
from tilewright._core.device import Device
from tilewright._core.model.work import Work
from tilewright.ops._gemm.config import Config


def promotion_rules(c: Config, problem: Any, device: Device) -> dict[str, Column]:
    return dict(c.family.promotion_rules(c, device)) if problem.promotes else {}


def with_promotions(work: Work, c: Config, problem: Any, device: Device) -> Work:
    if not problem.promotes or device.capability != 90:
        return work
    clocks = c.family.promoted_clocks(c, work.step_math_clocks, problem.by_block)
    return work._replace(step_math_clocks=clocks)
