"""This kernel has the dense Hopper kernel's ring and schedule, and widens the weights."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewright._triton.gluon import (
    as_matrix,
    as_vectors,
    prefetch_descriptor,
    start_roles,
    tma_load,
)
from tilewright.ops._gemm.kernels.arguments import (
    Epilogue,
    Exchange,
    Ring,
    Scales,
    Schedule,
    Sizes,
    Tiled,
    Tiling,
)
from tilewright.ops._gemm.kernels.hopper_exchange import collect, publish
from tilewright.ops._gemm.kernels.hopper_load import load_early, produce
from tilewright.ops._gemm.kernels.hopper_ring import (
    advance,
    allocate_tiles,
    fetch,
    open_ring,
)
from tilewright.ops._gemm.kernels.hopper_scaling import fetch_vector
from tilewright.ops._gemm.kernels.hopper_store import coalesced, cut, indices, zero_accumulator
from tilewright.ops._gemm.kernels.schedule import count_jobs, find_job
from tilewright.ops._gemm.kernels.tiles import locate, store_tile
from tilewright.ops._mixed.kernels.arguments import GroupScales, Weights
from tilewright.ops._mixed.kernels.hopper_widen import (
    apply_by_group,
    in_row_order,
    load_by_group,
    load_words,
    widen,
)
from tilewright.ops._mixed.kernels.pointer import RUN


@gluon.jit
def mixed_hopper(
    weights: Weights,
    inputs: Tiled,
    groups: GroupScales,
    zeros: tma.tensor_descriptor,
    sizes: Sizes,
    schedule: Schedule,
    scales: Scales,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
) -> None:
    for index in gl.static_range(2 + (groups.group is not None) + (zeros is not None)):
        prefetch_descriptor("mixed_hopper", index)
    ring = open_ring(weights.source, (inputs,), None, tiling)
    PLACES: gl.constexpr = tiling.stages * tiling.groups
    scale_tiles = gl.to_tensor(0) if groups.group is None else allocate_tiles(groups.source, PLACES)
    zero_tiles = gl.to_tensor(0) if zeros is None else allocate_tiles(zeros, PLACES)
    early = load_early(
        _load,
        (ring, scale_tiles, zero_tiles, weights, inputs, groups, zeros, tiling),
        sizes,
        schedule,
        tiling,
    )
    start_roles(
        (
            _consume,
            ring,
            scale_tiles,
            zero_tiles,
            weights,
            groups,
            zeros,
            sizes,
            schedule,
            scales,
            epilogue,
            exchange,
            tiling,
        ),
        (
            produce,
            _load,
            (ring, scale_tiles, zero_tiles, weights, inputs, groups, zeros, tiling),
            early,
            ring,
            sizes,
            schedule,
            tiling,
        ),
        tiling.groups,
    )


@gluon.jit
def _load(
    stage: gl.tensor,
    corner: gl.tuple,
    step: gl.tensor,
    ring: Ring,
    scale_tiles: gl.shared_memory_descriptor,
    zero_tiles: gl.shared_memory_descriptor,
    weights: Weights,
    inputs: Tiled,
    groups: GroupScales,
    zeros: tma.tensor_descriptor,
    tiling: Tiling,
) -> None:
    SCALE_BYTES: gl.constexpr = 0 if groups.group is None else groups.source.block_type.nbytes
    ZERO_BYTES: gl.constexpr = 0 if zeros is None else zeros.block_type.nbytes
    GROUP_BYTES: gl.constexpr = (
        weights.source.descriptor.block_type.nbytes + SCALE_BYTES + ZERO_BYTES
    )
    STAGE_BYTES: gl.constexpr = tiling.groups * GROUP_BYTES + inputs.descriptor.block_type.nbytes
    # The weights are read as 16-bit words, which run along K unless they are N-major int8.
    ROWS_IN_WORD: gl.constexpr = 2 if weights.bits == 8 and not weights.source.k_major else 1
    WORDS: gl.constexpr = tiling.block_k * weights.bits * ROWS_IN_WORD // 16
    _, top, left = corner
    full = ring.full.index(stage)
    mbarrier.expect(full, STAGE_BYTES)
    for group in gl.static_range(tiling.groups):
        row, place = top + group * tiling.rows, stage * tiling.groups + group
        fetch(weights.source, 0, row // ROWS_IN_WORD, step * WORDS, full, ring.a.index(place))
        if groups.group is not None:
            first_group = step * tiling.block_k // groups.group
            tma_load(groups.source, [0, first_group, row], full, scale_tiles.index(place))
        if zeros is not None:
            tma_load(zeros, [0, first_group, row], full, zero_tiles.index(place))
    fetch(inputs, 0, left, step * tiling.block_k, full, ring.b[0].index(stage))


@gluon.jit
def _consume(
    GROUP: gl.constexpr,
    ring: Ring,
    scale_tiles: gl.shared_memory_descriptor,
    zero_tiles: gl.shared_memory_descriptor,
    weights: Weights,
    groups: GroupScales,
    zeros: tma.tensor_descriptor,
    sizes: Sizes,
    schedule: Schedule,
    scales: Scales,
    epilogue: Epilogue,
    exchange: Exchange,
    tiling: Tiling,
) -> None:
    position = 0
    for job in range(count_jobs(schedule)):
        tile, first, last, slot, others = find_job(job, gl.cdiv(sizes.k, tiling.block_k), schedule)
        _, top, left = locate(tile, sizes, tiling.block_m, tiling.block_n)
        top += GROUP * tiling.rows
        acc = zero_accumulator(ring.b[0].dtype, tiling.rows, tiling.block_n)
        # Asked for now, so that they are there when the sum is.
        rows = top + indices(in_row_order(cut(acc, tiling.chunk)[0], weights))[0]
        scale = fetch_vector(scales.a, scales.a.row, rows, sizes.m)
        bias = fetch_vector(epilogue.bias, epilogue.bias.row, rows, sizes.m)
        acc = _multiply(
            GROUP,
            acc,
            ring,
            scale_tiles,
            zero_tiles,
            position,
            last - first,
            weights,
            groups,
            zeros,
            tiling,
        )
        position += last - first

        if exchange.partials is not None and others < 0:
            publish(GROUP, (acc,), slot, exchange, tiling)
        else:
            if exchange.partials is not None:
                acc = collect(GROUP, (acc,), slot, others, exchange, tiling)[0]
            chunks = cut(acc, tiling.chunk)
            for index in gl.static_range(len(chunks)):
                result = in_row_order(chunks[index], weights)
                if scales.a.ptr is not None:
                    result *= scale.to(gl.float32)
                result += bias.to(gl.float32)
                result = coalesced(result.to(epilogue.out.ptr.dtype.element_ty), tiling)
                down, across = indices(result)
                across += left + index * tiling.chunk
                store_tile(epilogue.out, sizes, 0, top + down, across, result)


@gluon.jit
def _multiply(
    GROUP: gl.constexpr,
    acc: gl.tensor,
    ring: Ring,
    scale_tiles: gl.shared_memory_descriptor,
    zero_tiles: gl.shared_memory_descriptor,
    position: gl.tensor,
    steps: gl.tensor,
    weights: Weights,
    groups: GroupScales,
    zeros: tma.tensor_descriptor,
    tiling: Tiling,
) -> gl.tensor:
    """Each run of K is widened while the one before it is being multiplied."""
    RAISED: gl.constexpr = zeros is not None and weights.bits == 4 and zeros.dtype.is_int()
    like = gl.zeros([tiling.rows, RUN], ring.b[0].dtype, gl.DotOperandLayout(0, acc.type.layout, 2))
    stage, phase = position % tiling.stages, position // tiling.stages % 2
    for _ in range(steps):
        mbarrier.wait(ring.full.index(stage), phase)
        place = stage * tiling.groups + GROUP
        packed = as_matrix(ring.a.index(place), not weights.source.k_major)
        inputs = as_matrix(ring.b[0].index(stage), False)
        words = load_words(weights, packed, 0, like)
        if groups.group is not None:
            factors = load_by_group(as_vectors(scale_tiles.index(place)), weights, like, False)
        if zeros is not None:
            offsets = load_by_group(as_vectors(zero_tiles.index(place)), weights, like, RAISED)
        for index in gl.static_range(tiling.block_k // RUN):
            run = widen(words, weights, like, RAISED)
            if (index + 1) * RUN < tiling.block_k:
                words = load_words(weights, packed, index + 1, like)
            if zeros is not None:
                run = apply_by_group("sub", run, offsets, index * RUN, groups.span)
            if groups.group is not None:
                run = apply_by_group("mul", run, factors, index * RUN, groups.span)
            x = inputs.slice(index * RUN, RUN, dim=1).permute((1, 0))
            issued = hopper.warpgroup_mma(run, x, acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(1, deps=(issued,))
        # With registers still in flight here, ptxas would serialise every wgmma.
        acc = hopper.warpgroup_mma_wait(0, deps=(acc,))
        mbarrier.arrive(ring.empty.index(stage))
        stage, phase = advance(stage, phase, tiling.stages)
    return acc
