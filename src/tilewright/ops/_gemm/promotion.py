"""fp8 sums that leave the tensor cores after each block of K rule out configs, and cost time."""

from typing import Any

import numpy as np

from tilewright._core.columns import Column, least, pick, power_of_two_in
from tilewright._core.device import Device
from tilewright._core.model.work import Work
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import Hopper
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK

# For which a warpgroup leaves the tensor cores after a block: a wait, then an addition a register.
PROMOTION_CLOCKS = 90
PROMOTION_COST = 1.1  # even if another warpgroup fills the gap
HANDOFF_CLOCKS = 320  # in a step, over the warpgroups that can hide it
SCALE_LOAD_CLOCKS = 200  # Triton's own kernels wait for each block's scales
UNSPECIALISED_PROMOTION_COST = 2.2


def promotion_rules(c: Config, problem: Any, device: Device) -> dict[str, Column]:
    if not problem.promotes:
        return {}
    return {
        "two sums fit the registers": _holds_two_sums(c, device),
        "the tensor cores have work during a promotion": c.family.turns == 1,
    }


def with_promotions(work: Work, c: Config, problem: Any, device: Device) -> Work:
    if not problem.promotes or device.capability != 90:
        return work
    blocks = np.ceil(c.block_k / SCALE_BLOCK)
    gaps = blocks * (PROMOTION_CLOCKS * np.ceil(c.block_n / SCALE_BLOCK) + c.block_n / 2)
    math = work.step_math_clocks
    shared = PROMOTION_COST * math + HANDOFF_CLOCKS / np.maximum(c.groups, 2)
    specialised = np.maximum(shared, math / c.groups + gaps)
    others = UNSPECIALISED_PROMOTION_COST * math + problem.by_block * SCALE_LOAD_CLOCKS
    math = np.where(c.family.is_a(Hopper), specialised, others)
    return work._replace(step_math_clocks=math)


def _holds_two_sums(c: Config, device: Device) -> Column:
    """The Hopper kernel sums one piece at a time. Triton's own hold a whole tile of each."""
    for_hopper = (c.block_n + least(power_of_two_in(c.block_n), SCALE_BLOCK)) // 2
    fits_hopper = (c.group_rows == 64) & (for_hopper <= pick(c.groups == 3, 128, 192))
    fits_others = c.block_m * c.block_n <= 64 * c.warps * device.target.warp_size
    return pick(c.family.is_a(Hopper), fits_hopper, fits_others)
