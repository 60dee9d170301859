"""What each kernel for quantised weights allows and costs, beyond what its family does."""

from typing import TYPE_CHECKING

import numpy as np

from tilewright._core.columns import Column, least
from tilewright.ops._gemm.families import ByKernel
from tilewright.ops._gemm.families.by_kernel import Rules
from tilewright.ops._gemm.families.persistent import SMEM_RESERVE_BYTES
from tilewright.ops._mixed.kernels.arguments import RUN
from tilewright.ops._mixed.problem import Swapped

if TYPE_CHECKING:
    from tilewright.ops._mixed.config import MixedConfig

MAX_SCALE_ROWS = 4  # in a step; TMA would swizzle more
# Weights that an SM widens in a clock when all its schedulers are kept busy.
WIDENED_PER_CLOCK = 32
WIDENED_PER_CLOCK_BY_TRITON = 10.5
# ... and that one warpgroup does on its own, waiting for each load and each wgmma.
WIDENED_PER_CLOCK_BY_GROUP = 20
DRAIN_CLOCKS = 250  # a warpgroup ends each step with nothing in flight; other warpgroups hide that


class OnPointer:
    """Triton widens a whole tile of weights, and passes it through shared memory."""

    def rules(self, c: "MixedConfig", problem: Swapped, dense: Rules) -> Rules:
        """Amend the dense product's rules."""
        return dense

    def bytes_beside_stages(self, c: "MixedConfig", problem: Swapped) -> Column:
        return 2 * c.block_m * c.block_k

    def step_clocks(self, c: "MixedConfig", math_clocks: Column) -> Column:
        """Add the widening to the clocks of a step's products."""
        return np.hypot(math_clocks, c.block_m * c.block_k / WIDENED_PER_CLOCK_BY_TRITON)


class OnHopper(OnPointer):
    """Each warpgroup widens its weights in registers, and stores a chunk at a time."""

    def rules(self, c: "MixedConfig", problem: Swapped, dense: Rules) -> Rules:
        found = dense | {"the tile feeds every warp": True}  # they have weights to widen
        if group := problem.source.group:
            span = c.span(problem)
            is_whole = (span == least(c.block_k, group)) & (2 * span >= RUN)
            found["a step has a few whole groups"] = is_whole & (c.block_k <= MAX_SCALE_ROWS * span)
        return found

    def bytes_beside_stages(self, c: "MixedConfig", problem: Swapped) -> Column:
        return c.block_m * c.chunk(problem) * problem.out.item_bytes + SMEM_RESERVE_BYTES

    def step_clocks(self, c: "MixedConfig", math_clocks: Column) -> Column:
        rate = np.minimum(WIDENED_PER_CLOCK, WIDENED_PER_CLOCK_BY_GROUP * c.groups)
        return np.hypot(math_clocks, c.block_m * c.block_k / rate) + DRAIN_CLOCKS / c.groups


KERNELS = ByKernel(OnPointer(), hopper=OnHopper())
