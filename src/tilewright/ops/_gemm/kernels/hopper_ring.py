"""One warp fills a ring of shared-memory stages by TMA, and warpgroups empty it by wgmma."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewright._triton.clusters import announce_barriers, arrive_in_both, multicast
from tilewright._triton.gluon import as_matrix, reshaped_tiles, tma_load
from tilewright._triton.narrow import narrow_to
from tilewright.ops._gemm.kernels.arguments import COLUMN_UNIT, Ring, Sizes, Tiled, Tiling

UNIT = gl.constexpr(COLUMN_UNIT)  # narrowed tiles of b are allocated as runs of so many rows


@gluon.jit
def allocate_ring(a: Tiled, bs: gl.tuple, tiling: Tiling) -> gl.tuple:
    """Allocate the stages' tiles of a, and those of each piece of b."""
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    UNITS: gl.constexpr = tiling.block_n // UNIT if tiling.narrowed else 1
    b_tiles = ()
    for piece in gl.static_range(len(bs)):
        b_tiles += (allocate_tiles(bs[piece].descriptor, tiling.stages * UNITS),)
    return allocate_tiles(a.descriptor, tiling.stages * SHARERS), b_tiles


@gluon.jit
def open_ring(a_tiles: gl.shared_memory_descriptor, b_tiles: gl.tuple, tiling: Tiling) -> Ring:
    SHARERS: gl.constexpr = tiling.block_m // tiling.rows
    full, empty = allocate_barriers(tiling.stages), allocate_barriers(tiling.stages)
    ring = Ring(a_tiles, b_tiles, full, empty, allocate_barriers(2))
    for stage in gl.static_range(tiling.stages):
        mbarrier.init(ring.full.index(stage), count=1)
        mbarrier.init(ring.empty.index(stage), count=SHARERS * tiling.cluster)
        if stage < 2 and tiling.groups > SHARERS:
            mbarrier.init(ring.turns.index(stage), count=1)
    hopper.fence_async_shared()
    if tiling.cluster > 1:
        announce_barriers()
    return ring


@gluon.jit
def allocate_tiles(
    source: tma.tensor_descriptor, COUNT: gl.constexpr
) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = source.block_shape
    return gl.allocate_shared_memory(source.dtype, [COUNT, 1, SHAPE[1], SHAPE[2]], source.layout)


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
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
    turn: gl.tensor = None,
) -> None:
    """With a `turn`, a cluster shares the tile, and the program whose turn it is loads it."""
    if not operand.batched:
        batch = 0
    place = (batch, start, k) if operand.k_major else (batch, k, start)
    if turn is None:
        tma_load(operand.descriptor, place, barrier, tile)
    else:
        multicast(operand.descriptor, place, barrier, tile, turn)


@gluon.jit
def multiply(
    GROUP: gl.constexpr,
    accs: gl.tuple,
    ring: Ring,
    position: gl.tensor,
    steps: gl.tensor,
    tiling: Tiling,
    a: Tiled,
    bs: gl.tuple,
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
            b_tile = as_matrix(_b_tile(ring.b[piece], stage, tiling), bs[piece].k_major)
            issued += (hopper.warpgroup_mma(a_tile, b_tile, accs[piece], is_async=True),)
        # This step stays in flight; the one before it is done, so its stage can be refilled.
        accs = wait_for_sums(issued, len(bs))
        _release(ring.empty.index(previous), step > 0, tiling)
        previous = stage
        stage, phase = advance(stage, phase, tiling.stages)
    pass_turn(GROUP, ring, tiling)
    accs = wait_for_sums(accs, 0)
    _release(ring.empty.index(previous), True, tiling)
    return accs


@gluon.jit
def pass_turn(GROUP: gl.constexpr, ring: Ring, tiling: Tiling) -> None:
    """In ping-pong, let the other warpgroup have the tensor cores."""
    if tiling.groups * tiling.rows > tiling.block_m:
        mbarrier.arrive(ring.turns.index(1 - GROUP))


@gluon.jit
def _b_tile(
    tiles: gl.shared_memory_descriptor, stage: gl.tensor, tiling: Tiling
) -> gl.shared_memory_descriptor:
    if tiling.narrowed:
        ROW_BYTES: gl.constexpr = tiling.block_k * tiles.dtype.primitive_bitwidth // 8
        narrow_to(tiling.block_n, stage * (tiling.block_n * ROW_BYTES))
        return reshaped_tiles(tiles, 1, tiling.widths[0], tiling.block_k).index(0)
    else:
        return tiles.index(stage)


@gluon.jit
def _release(empty: gl.shared_memory_descriptor, pred: gl.tensor, tiling: Tiling) -> None:
    """A multicast writes to both programs, so each must know that both are done with a stage."""
    if tiling.cluster > 1:
        arrive_in_both(empty, pred)
    else:
        mbarrier.arrive(empty, pred=pred)


@gluon.jit
def wait_for_sums(accs: gl.tuple, IN_FLIGHT: gl.constexpr) -> gl.tuple:
    if len(accs) == 1:
        return (hopper.warpgroup_mma_wait(IN_FLIGHT, deps=accs),)
    else:
        first, second = hopper.warpgroup_mma_wait(IN_FLIGHT, deps=accs)
        return first, second
