"""The model sees an 8-bit product as a dense one, with gaps in which fp8 sums are promoted."""

import numpy as np

from tilewright._core.device import Device
from tilewright._core.model.work import Work
from tilewright.ops._eight_bit.problem import EightBit
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK
from tilewright.ops._gemm.work import describe_work

# For which a warpgroup leaves the tensor cores after a block: a wait, then an addition a register.
PROMOTION_CLOCKS = 90
PROMOTION_COST = 1.2  # even if another warpgroup fills the gap
UNSPECIALISED_PROMOTION_COST = 2.2


def describe(c: Config, problem: EightBit, device: Device) -> Work:
    work = describe_work(c, problem, device)
    if not problem.promotes or device.capability != 90:
        return work
    blocks = np.ceil(c.block_k / SCALE_BLOCK)
    gaps = blocks * (PROMOTION_CLOCKS * np.ceil(c.block_n / SCALE_BLOCK) + c.block_n / 2)
    math = work.step_math_clocks
    specialised = np.maximum(PROMOTION_COST * math, math / c.groups + gaps)
    math = np.where(c.family.is_specialised, specialised, UNSPECIALISED_PROMOTION_COST * math)
    return work._replace(step_math_clocks=math)
