"""The Hopper kernel for quantised weights, which it widens in registers.

For a gate, each warpgroup has a tile of both weights in a stage, and an accumulator for each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewright._triton.gluon import as_matrix, as_vectors, tma_load
from tilewright.ops._gemm.kernels.arguments import (
    Exchange,
    Job,
    Ring,
    Schedule,
    Sizes,
    Tiled,
    Tiling,
)
from tilewright.ops._gemm.kernels.hopper_accumulators import indices
from tilewright.ops._gemm.kernels.hopper_ring import advance, allocate_tiles, fetch, wait_for_sums
from tilewright.ops._gemm.kernels.hopper_skeleton import Op, run
from tilewright.ops._gemm.kernels.schedule import find_job
from tilewright.ops._gemm.kernels.steps import Epilogue, Tile
from tilewright.ops._mixed.kernels.arguments import FinishNormEarly, GroupScales, Weights
from tilewright.ops._mixed.kernels.hopper_widen import (
    apply_by_group,
    load_by_group,
    load_words,
    widen,
)
from tilewright.ops._mixed.kernels.norms import norm_scales
from tilewright.ops._mixed.kernels.pointer import RUN


@gluon.jit
def mixed_hopper(
    weights: Weights,
    inputs: Tiled,
    groups: GroupScales,
    zeros: tma.tensor_descriptor,
    sizes: Sizes,
    schedule: Schedule,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
) -> None:
    PLACES: gl.constexpr = tiling.stages * tiling.groups * len(tiling.widths)
    input_tiles = allocate_tiles(inputs.descriptor, tiling.stages)
    tiles = (allocate_tiles(weights.source.descriptor, PLACES), (input_tiles,))
    scale_tiles = 0 if groups.group is None else allocate_tiles(groups.source, PLACES)
    zero_tiles = 0 if zeros is None else allocate_tiles(zeros, PLACES)
    run(
        "mixed_hopper",
        Op(
            _find,
            (),
            _load,
            (scale_tiles, zero_tiles, weights, groups, zeros, inputs),
            _multiply,
            (scale_tiles, zero_tiles, weights, groups, zeros),
        ),
        tiles,
        sizes,
        schedule,
        epilogue,
        exchange,
        tiling,
    )


@gluon.jit
def _find(
    index: gl.tensor, cursor: gl.tensor, sizes: Sizes, schedule: Schedule, tiling: Tiling
) -> gl.tuple:
    return find_job(index, cursor, sizes, schedule, tiling, tiling.widths[0])


@gluon.jit
def _load(
    ring: Ring,
    stage: gl.tensor,
    job: Job,
    step: gl.tensor,
    sizes: Sizes,
    tiling: Tiling,
    scale_tiles: gl.shared_memory_descriptor,
    zero_tiles: gl.shared_memory_descriptor,
    weights: Weights,
    groups: GroupScales,
    zeros: tma.tensor_descriptor,
    inputs: Tiled,
) -> None:
    SCALE_BYTES: gl.constexpr = 0 if groups.group is None else groups.source.block_type.nbytes
    ZERO_BYTES: gl.constexpr = 0 if zeros is None else zeros.block_type.nbytes
    GROUP_BYTES: gl.constexpr = (
        weights.source.descriptor.block_type.nbytes + SCALE_BYTES + ZERO_BYTES
    )
    HALVES: gl.constexpr = len(tiling.widths)
    TILES: gl.constexpr = tiling.groups * HALVES
    STAGE_BYTES: gl.constexpr = TILES * GROUP_BYTES + inputs.descriptor.block_type.nbytes
    # The weights are read as 16-bit words, which run along K unless they are N-major int8.
    ROWS_IN_WORD: gl.constexpr = 2 if weights.bits == 8 and not weights.source.k_major else 1
    WORDS: gl.constexpr = tiling.block_k * weights.bits * ROWS_IN_WORD // 16
    full = ring.full.index(stage)
    mbarrier.expect(full, STAGE_BYTES)
    for index in gl.static_range(TILES):
        row, place = job.top + index // HALVES * tiling.rows, stage * TILES + index
        if index % HALVES == 1:
            row += weights.up_start
        fetch(weights.source, 0, row // ROWS_IN_WORD, step * WORDS, full, ring.a.index(place))
        if groups.group is not None:
            first_group = step * tiling.block_k // groups.group
            tma_load(groups.source, [0, first_group, row], full, scale_tiles.index(place))
        if zeros is not None:
            tma_load(zeros, [0, first_group, row], full, zero_tiles.index(place))
    fetch(inputs, 0, job.left, step * tiling.block_k, full, ring.b[0].index(stage))


@gluon.jit
def _multiply(
    GROUP: gl.constexpr,
    accs: gl.tuple,
    ring: Ring,
    position: gl.tensor,
    steps: gl.tensor,
    tiling: Tiling,
    scale_tiles: gl.shared_memory_descriptor,
    zero_tiles: gl.shared_memory_descriptor,
    weights: Weights,
    groups: GroupScales,
    zeros: tma.tensor_descriptor,
) -> gl.tuple:
    stage, phase = position % tiling.stages, position // tiling.stages % 2
    for _ in range(steps):
        mbarrier.wait(ring.full.index(stage), phase)
        issued = ()
        for half in gl.static_range(len(accs)):
            place = (stage * tiling.groups + GROUP) * len(accs) + half
            at = (stage, place, scale_tiles, zero_tiles)
            issued += (_multiply_tile(accs[half], ring, *at, tiling, weights, groups, zeros),)
        # With registers still in flight here, ptxas would serialise every wgmma.
        accs = wait_for_sums(issued, 0)
        mbarrier.arrive(ring.empty.index(stage))
        stage, phase = advance(stage, phase, tiling.stages)
    return accs


@gluon.jit
def _multiply_tile(
    acc: gl.tensor,
    ring: Ring,
    stage: gl.tensor,
    place: gl.tensor,
    scale_tiles: gl.shared_memory_descriptor,
    zero_tiles: gl.shared_memory_descriptor,
    tiling: Tiling,
    weights: Weights,
    groups: GroupScales,
    zeros: tma.tensor_descriptor,
) -> gl.tensor:
    """Widen each run of K while the one before it is being multiplied. The last stays in flight."""
    RAISED: gl.constexpr = zeros is not None and weights.bits == 4 and zeros.dtype.is_int()
    like = gl.zeros([tiling.rows, RUN], ring.b[0].dtype, gl.DotOperandLayout(0, acc.type.layout, 2))
    packed = as_matrix(ring.a.index(place), not weights.source.k_major)
    inputs = as_matrix(ring.b[0].index(stage), False)
    words = load_words(weights, packed, 0, like)
    if groups.group is not None:
        factors = load_by_group(as_vectors(scale_tiles.index(place)), weights, like, False)
    if zeros is not None:
        offsets = load_by_group(as_vectors(zero_tiles.index(place)), weights, like, RAISED)
    for index in gl.static_range(tiling.block_k // RUN):
        widened = widen(words, weights, like, RAISED)
        if (index + 1) * RUN < tiling.block_k:
            words = load_words(weights, packed, index + 1, like)
        if zeros is not None:
            widened = apply_by_group("sub", widened, offsets, index * RUN, groups.span)
        if groups.group is not None:
            widened = apply_by_group("mul", widened, factors, index * RUN, groups.span)
        x = inputs.slice(index * RUN, RUN, dim=1).permute((1, 0))
        issued = hopper.warpgroup_mma(widened, x, acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(1, deps=(issued,))
    return acc


@gluon.jit
def fetch_norm_scales(
    step: FinishNormEarly, held: gl.tensor, accs: gl.tuple, tile: Tile
) -> gl.tuple:
    lanes, cols = indices(accs[0])
    scales, each = norm_scales(step, lanes, tile.left + cols, tile), ()
    for _ in gl.static_range(len(accs)):
        each += (scales,)
    return each
