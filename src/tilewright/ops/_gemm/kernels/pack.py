"""This copies an operand that vector loads and TMA cannot read into aligned, K-major rows."""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import Matrix
from tilewright.ops._gemm.kernels.tiles import addresses


@triton.jit
def matmul_pack(
    source: Matrix,
    packed: Matrix,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    across = tl.cdiv(width, BLOCK_COLS)
    down = tl.cdiv(height, BLOCK_ROWS)
    tile = tl.program_id(0)
    batch = tile // (across * down)
    rows = tile // across % down * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    cols = tile % across * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    inside = (rows < height) & (cols < width)
    values = tl.load(addresses(source, batch, rows, cols), mask=inside, other=0.0)
    # Filling the padding too keeps the stores 16 bytes wide.
    writable = (rows < height) & (cols < packed.row)
    tl.store(addresses(packed, batch, rows, cols), values, mask=writable)
