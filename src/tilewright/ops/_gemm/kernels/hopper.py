"""The Hopper kernel for dense and 8-bit products. The other ops reuse its loads and its multiply.

A tile's width need not be a power of two: with that and stream-K, few problems leave SMs idle. Two
programs may form a cluster, and share a tile of b.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.ops._gemm.kernels.arguments import (
    Exchange,
    Job,
    Ring,
    Scales,
    Schedule,
    Sizes,
    Tiled,
    Tiling,
)
from tilewright.ops._gemm.kernels.hopper_promotion import (
    allocate_block_scales,
    fetch_block_scales,
    multiply_promoting,
)
from tilewright.ops._gemm.kernels.hopper_ring import (
    UNIT,
    allocate_ring,
    fetch,
    first_row,
    multiply,
)
from tilewright.ops._gemm.kernels.hopper_skeleton import Op, run
from tilewright.ops._gemm.kernels.schedule import find_job
from tilewright.ops._gemm.kernels.steps import Epilogue


@gluon.jit
def matmul_hopper(
    a: Tiled,
    bs: gl.tuple,
    sizes: Sizes,
    schedule: Schedule,
    scales: Scales,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
) -> None:
    """`bs` has a descriptor of b for each wgmma of a step."""
    tiles, staged = allocate_ring(a, bs, tiling), allocate_block_scales(scales, tiling)
    run(
        "matmul_hopper",
        Op(find_job, (), _load, (a, bs, scales, staged), multiply_scaled, (a, bs, scales, staged)),
        tiles,
        sizes,
        schedule,
        epilogue,
        exchange,
        tiling,
    )


@gluon.jit
def _load(
    ring: Ring,
    stage: gl.tensor,
    job: Job,
    step: gl.tensor,
    sizes: Sizes,
    tiling: Tiling,
    a: Tiled,
    bs: gl.tuple,
    scales: Scales,
    staged: gl.tuple,
) -> None:
    at = (job.batch, job.top, job.left, step * tiling.block_k)
    load_stage(ring, stage, at, step, sizes, tiling, a, bs, scales, staged)


@gluon.jit
def load_stage(
    ring: Ring,
    stage: gl.tensor,
    at: gl.tuple,
    step: gl.tensor,
    sizes: Sizes,
    tiling: Tiling,
    a: Tiled,
    bs: gl.tuple,
    scales: Scales,
    staged: gl.tuple,
) -> None:
    """Load the tiles of a and b `at` a batch, a row, a column and a place along K."""
    UNITS: gl.constexpr = tiling.block_n // UNIT if tiling.narrowed else 1
    batch, top, left, k = at
    full = ring.full.index(stage)
    if scales.by_block:
        fetch_block_scales(staged, stage, full, scales, sizes, batch, top, left, k, tiling)
    expect_tiles(full, a, tiling)
    turn = (step ^ gl.program_id(0)) & 1 == 0
    for piece in gl.static_range(len(bs)):
        start, target = left + piece * tiling.widths[0], ring.b[piece].index(stage * UNITS)
        fetch(bs[piece], batch, start, k, full, target, turn if tiling.cluster > 1 else None)
    fetch_a(ring, stage, batch, top, k, sizes, tiling, a)


@gluon.jit
def expect_tiles(full: gl.shared_memory_descriptor, a: Tiled, tiling: Tiling) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    ROW_BYTES: gl.constexpr = tiling.block_k * a.descriptor.dtype.primitive_bitwidth // 8
    mbarrier.expect(full, (SHARERS * tiling.loaded_rows + tiling.block_n) * ROW_BYTES)


@gluon.jit
def fetch_a(
    ring: Ring,
    stage: gl.tensor,
    batch: gl.tensor,
    top: gl.tensor,
    k: gl.tensor,
    sizes: Sizes,
    tiling: Tiling,
    a: Tiled,
) -> None:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    for sharer in gl.static_range(SHARERS):
        row = first_row(top + sharer * tiling.rows, sizes, tiling)
        fetch(a, batch, row, k, ring.full.index(stage), ring.a.index(stage * SHARERS + sharer))


@gluon.jit
def multiply_scaled(
    GROUP: gl.constexpr,
    accs: gl.tuple,
    ring: Ring,
    position: gl.tensor,
    steps: gl.tensor,
    tiling: Tiling,
    a: Tiled,
    bs: gl.tuple,
    scales: Scales,
    staged: gl.tuple,
) -> gl.tuple:
    if scales.promotes:
        return multiply_promoting(GROUP, accs, ring, staged, position, steps, scales, tiling)
    else:
        return multiply(GROUP, accs, ring, position, steps, tiling, a, bs)
