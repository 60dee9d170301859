"""The model sees quantised weights as a dense product with smaller loads and more sums."""

import numpy as np

from tilewright._core.device import Device
from tilewright._core.model.work import Work
from tilewright.ops._gemm.families import Hopper
from tilewright.ops._gemm.work import describe_work
from tilewright.ops._mixed.config import MixedConfig
from tilewright.ops._mixed.problem import Mixed

# Weights that an SM widens in a clock when all its schedulers are kept busy.
WIDENED_PER_CLOCK = 32
WIDENED_PER_CLOCK_BY_TRITON = 10.5
# ... and that one warpgroup does on its own, waiting for each load and each wgmma.
WIDENED_PER_CLOCK_BY_GROUP = 20
DRAIN_CLOCKS = 250  # a warpgroup ends each step with nothing in flight; other warpgroups hide that


def describe(c: MixedConfig, problem: Mixed, device: Device) -> Work:
    swapped = problem.swapped
    work = describe_work(c, swapped, device)
    share = c.stage_bytes(swapped) / work.stage_bytes
    saved_bytes = swapped.dram_bytes - problem.dram_bytes
    # The weights are nearly all that L2 loses, and are read again only if the inputs are many.
    read_share = 1 - saved_bytes / (swapped.dram_bytes - problem.out.distinct_bytes)
    rate = np.minimum(WIDENED_PER_CLOCK, WIDENED_PER_CLOCK_BY_GROUP * c.groups)
    on_hopper = c.family.is_a(Hopper)
    rate = np.where(on_hopper, rate, WIDENED_PER_CLOCK_BY_TRITON)
    drain = on_hopper * DRAIN_CLOCKS / c.groups
    is_k_major = problem.b.strides[1] == 1
    return work._replace(
        step_math_clocks=np.hypot(work.step_math_clocks, c.block_m * c.block_k / rate) + drain,
        step_smem_bytes=work.step_smem_bytes * share,
        stage_bytes=work.stage_bytes * share,
        step_load_bytes=work.step_load_bytes * share,
        step_l2_bytes=work.step_l2_bytes * read_share,
        row_bytes=(c.block_k if is_k_major else c.block_m) * float(problem.b.item_bytes),
        stores_slowly=True,
        wave_input_bytes=work.wave_input_bytes * read_share,
        dram_input_bytes=work.dram_input_bytes * read_share,
    )
