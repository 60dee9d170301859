"""These start the Hopper kernel's accumulators, and take them to the output."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewright._triton.gluon import as_matrix, tma_store
from tilewright.ops._gemm.kernels.arguments import Epilogue, Sizes, Tiled, Tiling
from tilewright.ops._gemm.kernels.epilogue import finish
from tilewright.ops._gemm.kernels.tiles import addresses, load_addend


@gluon.jit
def indices(tile: gl.tensor) -> gl.tuple:
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    cols = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    return rows[:, None], cols[None, :]


@gluon.jit
def initial_accumulators(
    a: Tiled,
    epilogue: Epilogue,
    sizes: Sizes,
    batch: gl.tensor,
    left: gl.tensor,
    starts_tile: gl.tensor,
    tiling: Tiling,
) -> gl.tuple:
    """Starting from the bias hides its load behind the wait for the first stage."""
    accs = ()
    for piece in gl.static_range(len(tiling.widths)):
        acc = zero_accumulator(a.descriptor.dtype, tiling.rows, tiling.widths[piece])
        if tiling.bias_first:
            rows, cols = indices(acc)
            cols = left + piece * tiling.widths[0] + cols
            acc = gl.where(starts_tile, load_addend(epilogue.bias, sizes, batch, rows, cols), acc)
        accs += (acc,)
    return accs


@gluon.jit
def zero_accumulator(INPUT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    INSTRUCTION_K: gl.constexpr = 256 // INPUT.primitive_bitwidth
    WIDEST: gl.constexpr = 128 if gl.int8 == INPUT else 256  # that Triton will emit
    INSTRUCTION: gl.constexpr = [16, min(WIDTH, WIDEST), INSTRUCTION_K]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], INSTRUCTION)
    return gl.zeros([ROWS, WIDTH], gl.int32 if gl.int8 == INPUT else gl.float32, LAYOUT)


@gluon.jit
def trimmed(accs: gl.tuple, tiling: Tiling) -> gl.tuple:
    """Of a narrowed accumulator, only the chunks with real columns are kept."""
    if tiling.narrowed:
        chunks, kept = cut(accs[0], tiling.chunk), ()
        for index in gl.static_range((tiling.block_n - 1) // tiling.chunk + 1):
            kept += (chunks[index],)
        return kept
    else:
        return accs


@gluon.jit
def store_accumulator(
    GROUP: gl.constexpr,
    accs: gl.tuple,
    staging: gl.shared_memory_descriptor,
    out: tma.tensor_descriptor,
    epilogue: Epilogue,
    sizes: Sizes,
    batch: gl.tensor,
    top: gl.tensor,
    first_row: gl.tensor,
    left: gl.tensor,
    tiling: Tiling,
    rest: tma.tensor_descriptor = None,
) -> None:
    """`accs` begin at `first_row`; rows above `top` belong to another tile."""
    chunks = ()
    for piece in gl.static_range(len(accs)):
        chunks += cut(accs[piece], tiling.chunk)
    for index in gl.static_range(len(chunks)):
        start = left + index * tiling.chunk
        rows, cols = indices(chunks[index])
        result = finish(chunks[index], epilogue, sizes, batch, first_row + rows, start + cols)
        if out is None:
            _store_by_pointer(result, epilogue, sizes, batch, top, first_row, start, tiling)
        else:
            buffer = staging.index(GROUP * tiling.buffers + index % tiling.buffers)
            # The last tile's stores are long done, and may have ended on any buffer.
            if index == 0:
                tma.store_wait(0)
            elif index >= tiling.buffers:
                tma.store_wait(tiling.buffers - 1)
            tl.debug_barrier()
            as_matrix(buffer, tiling.column_major).store(result)
            hopper.fence_async_shared()
            tl.debug_barrier()
            place = (batch, start, top) if tiling.column_major else (batch, top, start)
            tma_store(rest if rest is not None and index == len(chunks) - 1 else out, place, buffer)


@gluon.jit
def cut(acc: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """The cut is by columns, and no value leaves its register."""
    if acc.shape[1] == WIDTH:
        return (acc,)
    else:
        ROWS: gl.constexpr = acc.shape[0]
        HALF: gl.constexpr = acc.shape[1] // 2
        LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 16])
        low, high = gl.split(acc.reshape([ROWS, 2, HALF]).permute([0, 2, 1]))
        low = gl.convert_layout(low, LAYOUT, assert_trivial=True)
        high = gl.convert_layout(high, LAYOUT, assert_trivial=True)
        return cut(low, WIDTH) + cut(high, WIDTH)


@gluon.jit
def coalesced(tile: gl.tensor, tiling: Tiling) -> gl.tensor:
    """The result is in the layout for storing it by pointer."""
    if tiling.column_major:
        VECTOR: gl.constexpr = min(tiling.vector, tile.numel // 128)
        LANES: gl.constexpr = min(32, tile.shape[0] // VECTOR)
        LAYOUT: gl.constexpr = gl.BlockedLayout([VECTOR, 1], [LANES, 32 // LANES], [1, 4], [0, 1])
    else:
        LANES: gl.constexpr = min(32, tile.shape[1] // tiling.vector)
        LAYOUT: gl.constexpr = gl.BlockedLayout(
            [1, tiling.vector], [32 // LANES, LANES], [4, 1], [1, 0]
        )
    return gl.convert_layout(tile, LAYOUT)


@gluon.jit
def _store_by_pointer(
    result: gl.tensor,
    epilogue: Epilogue,
    sizes: Sizes,
    batch: gl.tensor,
    top: gl.tensor,
    first_row: gl.tensor,
    left: gl.tensor,
    tiling: Tiling,
) -> None:
    result = coalesced(result, tiling)
    rows, cols = indices(result)
    rows += first_row
    cols += left
    ours = (rows >= top) & (rows < sizes.m) & (cols < sizes.n)
    gl.store(addresses(epilogue.out, batch, rows, cols), result, mask=ours)
