"""Large products run back to back at the card's power limit, where each byte moved costs speed.

A brief timing cannot see that, and a sustained one takes a second for each candidate to tell 1%.
So the search gives each candidate a handicap for its traffic.
"""

import numpy as np

from tilewright._core.columns import Column
from tilewright._core.device import Device
from tilewright._core.model.work import Work
from tilewright.ops._gemm.problem import Matmul

POWER_BOUND_FLOPS = 1e11
# The energy of a byte, in FLOPs. These were set from 20 configs of three products on an H200.
FITTED_CAPABILITY = 90  # on any other architecture, measured times decide alone
L2_BYTE_FLOPS = 5
DRAM_BYTE_FLOPS = 40
FEWEST_BYTES_PER_FLOP = 1 / 128  # of a cluster of 128 x 256 tiles, which is what cuBLAS runs


def is_bound_by_power(problem: Matmul) -> bool:
    return problem.flops >= POWER_BOUND_FLOPS and problem.a.item_bytes == 2


def handicaps(work: Work, problem: Matmul, device: Device) -> Column:
    """Say by what factor each config slows down more than the thriftiest, and PyTorch's own, do."""
    if device.capability != FITTED_CAPABILITY or not is_bound_by_power(problem):
        return 1.0
    loaded = work.items * work.steps * work.step_load_bytes / problem.flops
    energy = 1 + L2_BYTE_FLOPS * np.maximum(loaded, FEWEST_BYTES_PER_FLOP)
    energy += DRAM_BYTE_FLOPS * work.dram_input_bytes / problem.flops
    return energy / energy.min()
