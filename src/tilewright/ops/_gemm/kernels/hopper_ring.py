"""One warp fills a ring of shared-memory stages by TMA, and warpgroups empty it by wgmma."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewright._triton.gluon import tma_load
from tilewright.ops._gemm.kernels.arguments import Ring, Sizes, Tiled, Tiling
from tilewright.ops._gemm.kernels.hopper_store import allocate_staging


@gluon.jit
def open_ring(a: Tiled, bs: gl.tuple, out: tma.tensor_descriptor, tiling: Tiling) -> Ring:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    b_tiles = ()
    for piece in gl.static_range(len(bs)):
        b_tiles += (allocate_tiles(bs[piece].descriptor, tiling.stages),)
    ring = Ring(
        allocate_tiles(a.descriptor, tiling.stages * SHARERS),
        b_tiles,
        _allocate_barriers(tiling.stages),
        _allocate_barriers(tiling.stages),
        _allocate_barriers(2),
        allocate_staging(out, tiling),
    )
    for stage in gl.static_range(tiling.stages):
        mbarrier.init(ring.full.index(stage), count=1)
        mbarrier.init(ring.empty.index(stage), count=SHARERS)
        if stage < 2 and tiling.groups > SHARERS:
            mbarrier.init(ring.turns.index(stage), count=1)
    hopper.fence_async_shared()
    return ring


@gluon.jit
def allocate_tiles(
    source: tma.tensor_descriptor, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = source.block_shape
    return gl.allocate_shared_memory(source.dtype, [COUNT, 1, SHAPE[1], SHAPE[2]], source.layout)


@gluon.jit
def _allocate_barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def first_row(top: gl.tensor, sizes: Sizes, tiling: Tiling) -> gl.tensor:
    """TMA is slow at filling rows past the end, so a ragged tile may slide up to avoid them."""
    if tiling.slide:
        top = gl.minimum(top, sizes.m - tiling.rows)
    return top


@gluon.jit
def fetch(
    operand: Tiled,
    batch: gl.tensor,
    start: gl.tensor,
    k: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
) -> None:
    if not operand.batched:
        batch = 0
    if operand.k_major:
        tma_load(operand.descriptor, [batch, start, k], barrier, tile)
    else:
        tma_load(operand.descriptor, [batch, k, start], barrier, tile)


@gluon.jit
def multiply(
    GROUP: gl.constexpr,
    accs: gl.tuple,
    ring: Ring,
    position: gl.tensor,
    steps: gl.tensor,
    a: Tiled,
    bs: gl.tuple,
    tiling: Tiling,
) -> gl.tuple:
    """`position` counts the steps that the ring has carried before. `steps` may not be 0."""
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    stage, phase = position % tiling.stages, position // tiling.stages % 2
    previous = 0  # not `stage`: Triton would miss that the loop changes it
    for step in range(steps):
        mbarrier.wait(ring.full.index(stage), phase)
        a_tile = as_matrix(ring.a.index(stage * SHARERS + GROUP % SHARERS), not a.k_major)
        issued = ()
        for piece in gl.static_range(len(bs)):
            b_tile = as_matrix(ring.b[piece].index(stage), bs[piece].k_major)
            issued += (hopper.warpgroup_mma(a_tile, b_tile, accs[piece], is_async=True),)
        # This step stays in flight; the one before it is done, so its stage can be refilled.
        accs = _wait(issued, len(bs))
        mbarrier.arrive(ring.empty.index(previous), pred=step > 0)
        previous = stage
        stage, phase = advance(stage, phase, tiling.stages)
    if tiling.groups > SHARERS:
        mbarrier.arrive(ring.turns.index(1 - GROUP))
    accs = _wait(accs, 0)
    mbarrier.arrive(ring.empty.index(previous))
    return accs


@gluon.jit
def as_matrix(
    tile: gl.shared_memory_descriptor, TRANSPOSE: gl.constexpr
) -> gl.shared_memory_descriptor:
    matrix = tile.reshape([tile.shape[1], tile.shape[2]])
    if TRANSPOSE:
        matrix = matrix.permute((1, 0))
    return matrix


@gluon.jit
def _wait(accs: gl.tuple, IN_FLIGHT: gl.constexpr) -> gl.tuple:
    if len(accs) == 1:
        return (hopper.warpgroup_mma_wait(IN_FLIGHT, deps=accs),)
    else:
        first, second = hopper.warpgroup_mma_wait(IN_FLIGHT, deps=accs)
        return first, second
