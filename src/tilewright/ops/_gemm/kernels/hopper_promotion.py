"""wgmma keeps only some 14 bits of an fp8 sum, so each block of K is added up apart.

While one warpgroup adds a block to its total, another has the tensor cores. They stay busy only if
that addition is all that lies between a warpgroup's products, so everything else is done while a
product is in flight. Two sums leave no registers for addresses, so the loading warp brings the
blocks' scales to shared memory with each stage.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tilewright._triton.gluon import as_matrix, async_load
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK, Ring, Scales, Sizes, Tiling
from tilewright.ops._gemm.kernels.hopper_accumulators import indices
from tilewright.ops._gemm.kernels.hopper_ring import advance, first_row
from tilewright.ops._gemm.kernels.scaling import BLOCK
from tilewright.ops._gemm.kernels.tiles import addresses


@gluon.constexpr_function
def _strip(block_n: int) -> int:
    """A tile's columns come in strips this wide, which never cross into another block of N."""
    return min(block_n & -block_n, SCALE_BLOCK)


@gluon.jit
def allocate_block_scales(scales: Scales, tiling: Tiling) -> gl.tuple:
    """A stage has a vector for each warpgroup's rows, and one scale for each strip."""
    if scales.by_block:
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        ROWS: gl.constexpr = [tiling.stages * tiling.groups, tiling.rows]
        STRIPS: gl.constexpr = [tiling.stages * tiling.block_n // _strip(tiling.block_n), 1]
        of_rows = gl.allocate_shared_memory(gl.float32, ROWS, PLAIN)
        return of_rows, gl.allocate_shared_memory(gl.float32, STRIPS, PLAIN)
    else:
        return gl.to_tensor(0)  # a partition's arguments need a value


@gluon.jit
def fetch_block_scales(
    staged: gl.tuple,
    stage: gl.tensor,
    full: gl.shared_memory_descriptor,
    scales: Scales,
    sizes: Sizes,
    batch: gl.tensor,
    top: gl.tensor,
    left: gl.tensor,
    k: gl.tensor,
    tiling: Tiling,
) -> None:
    """They go by cp.async, which unlike TMA takes any strides. Call it before `expect`."""
    LANES: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    for group in gl.static_range(tiling.groups):
        start = first_row(top + group * tiling.rows, sizes, tiling)
        rows = gl.minimum(start + gl.arange(0, tiling.rows, LANES), sizes.m - 1)
        places = addresses(scales.a, 0, rows, k // BLOCK)
        async_load(staged[0].index(stage * tiling.groups + group), places)
    STRIP: gl.constexpr = _strip(tiling.block_n)
    STRIPS: gl.constexpr = tiling.block_n // STRIP
    for strip in gl.static_range(STRIPS):
        column = gl.minimum(left + strip * STRIP, sizes.n - 1) + gl.arange(0, 1, LANES)
        places = addresses(scales.b, batch, k // BLOCK, column // BLOCK)
        async_load(staged[1].index(stage * STRIPS + strip), places)
    async_copy.mbarrier_arrive(full)
    tl.debug_barrier()  # every lane must have added its copies before the barrier can complete


@gluon.jit
def multiply_promoting(
    GROUP: gl.constexpr,
    accs: gl.tuple,
    ring: Ring,
    staged: gl.tuple,
    position: gl.tensor,
    steps: gl.tensor,
    scales: Scales,
    tiling: Tiling,
) -> gl.tuple:
    """`position` counts the steps that the ring has carried before. `steps` may not be 0."""
    DEPTH: gl.constexpr = min(tiling.block_k, BLOCK)
    stage, phase = position % tiling.stages, position // tiling.stages % 2
    previous = 0  # not `stage`: Triton would miss that the loop changes it
    mbarrier.wait(ring.full.index(stage), phase)
    for step in range(steps):
        following, phase = advance(stage, phase, tiling.stages)
        a_tile = as_matrix(ring.a.index(stage * tiling.groups + GROUP), False)
        for k in gl.static_range(0, tiling.block_k, DEPTH):
            sums, block = (), accs[0]
            for piece in gl.static_range(len(accs)):
                b_tile = as_matrix(ring.b[piece].index(stage), False).slice(k, DEPTH, dim=1)
                operands = a_tile.slice(k, DEPTH, dim=1), b_tile.permute((1, 0))
                if piece > 0 and tiling.widths[piece] == tiling.widths[0]:
                    # ptxas must not know that the old block is unused, or it starts this product
                    # before that block's additions, in other registers, and spills.
                    never = position < 0
                    block = hopper.warpgroup_mma(*operands, block, use_acc=never, is_async=True)
                else:
                    block = gl.zeros_like(accs[piece])
                    block = hopper.warpgroup_mma(*operands, block, use_acc=False, is_async=True)
                if k == 0 and piece == 0:
                    mbarrier.arrive(ring.empty.index(previous), pred=step > 0)
                    factors = _factors(GROUP, accs, staged, stage, scales, tiling)
                if k + DEPTH == tiling.block_k and piece == len(accs) - 1:
                    mbarrier.wait(ring.full.index(following), phase, pred=step + 1 < steps)
                block = hopper.warpgroup_mma_wait(0, deps=(block,))
                sums += (_add_scaled(block, factors[piece], accs[piece]),)
            accs = sums
        previous, stage = stage, following
    mbarrier.arrive(ring.empty.index(previous))
    return accs


@gluon.jit
def _factors(
    GROUP: gl.constexpr,
    accs: gl.tuple,
    staged: gl.tuple,
    stage: gl.tensor,
    scales: Scales,
    tiling: Tiling,
) -> gl.tuple:
    """There is one for each piece. Which strip a register is in is known when compiling."""
    STRIP: gl.constexpr = _strip(tiling.block_n)
    factors = ()
    for piece in gl.static_range(len(accs)):
        if scales.by_block:
            place = stage * (tiling.block_n // STRIP) + piece * tiling.widths[0] // STRIP
            of_rows = _along(0, staged[0].index(stage * tiling.groups + GROUP), accs[piece])
            factor = of_rows * _along(1, staged[1].index(place), accs[piece])
            for strip in gl.static_range(1, tiling.widths[piece] // STRIP):
                later = of_rows * _along(1, staged[1].index(place + strip), accs[piece])
                factor = gl.where(indices(accs[piece])[1] >= strip * STRIP, later, factor)
            factors += (factor,)
        else:
            factors += (1.0,)
    return factors


@gluon.jit
def _along(AXIS: gl.constexpr, vector: gl.shared_memory_descriptor, acc: gl.tensor) -> gl.tensor:
    return gl.expand_dims(vector.load(gl.SliceLayout(1 - AXIS, acc.type.layout)), 1 - AXIS)


@gluon.jit
def _add_scaled(x: gl.tensor, factor: gl.tensor, y: gl.tensor) -> gl.tensor:
    """It is not marked pure, or LLVM would put the sum off and hold two blocks in registers."""
    fma: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(fma, "=f,f,f,f", [x, factor, y], gl.float32, False, 1)
