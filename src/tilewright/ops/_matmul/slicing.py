"""Under `batch_invariant`, a narrow product with a long K is cut into slices at fixed places.

With few rows, such a product has too few tiles to fill the card, so each slice needs a program.
With many, one program sums its tile's slices in turn. Both add them up in the same order.
"""

from tilewright._core.device import Device
from tilewright.ops._gemm.problem import Matmul

LONG_K = 4096  # up to here, one program is as quick as a second round trip to L2
# Slices rule out the TMA kernels, which a wider product with many rows needs more.
K_FOR_EACH_COLUMN = 48
MIN_SLICE = 512
MAX_SLICES = 32


def fixed_slices(problem: Matmul) -> int:
    """Count the slices. This must not depend on the rows or the batch."""
    if not problem.batch_invariant or problem.k <= max(LONG_K, K_FOR_EACH_COLUMN * problem.n):
        return 1
    return min(problem.k // MIN_SLICE, MAX_SLICES)


def fixed_block_k(problem: Matmul, device: Device) -> int:
    """Give the one depth of a step, as slices begin at whole steps."""
    return 32 if problem.multiplies_by_fma(device) else 256 // problem.a.item_bytes
