"""The Hopper kernel's warpgroups hand partial sums to one another through L2."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.ops._gemm.kernels.arguments import Exchange, Tiling


@gluon.jit
def _in_register_order(acc: gl.tensor) -> gl.tensor:
    """No value moves, yet each thread then holds runs of four, and each warp a long run."""
    # wgmma's rows are (repeat, warp, half, lane // 4) and its columns (repeat, lane % 4, pair).
    axes = acc.reshape([acc.shape[0] // 64, 4, 2, 8, acc.shape[1] // 8, 4, 2])
    return axes.permute([0, 4, 1, 3, 5, 2, 6]).reshape([acc.shape[0] * acc.shape[1]])


@gluon.jit
def _in_tile_order(flat: gl.tensor, acc: gl.tensor) -> gl.tensor:
    axes = flat.reshape([acc.shape[0] // 64, acc.shape[1] // 8, 4, 8, 4, 2, 2])
    tile = axes.permute([0, 2, 5, 3, 1, 4, 6]).reshape(acc.shape)
    return gl.convert_layout(tile, acc.type.layout, assert_trivial=True)


@gluon.jit
def _partial_sums(
    flat: gl.tensor, PIECE: gl.constexpr, index: gl.tensor, exchange: Exchange, tiling: Tiling
) -> gl.tensor:
    PITCH: gl.constexpr = tiling.chunk if tiling.narrowed else tiling.widths[0]
    WIDTH: gl.constexpr = tiling.block_n + (-tiling.block_n & tiling.chunk - 1)  # in whole chunks
    start = (index * WIDTH + PIECE * PITCH) * tiling.rows
    return exchange.partials + start + gl.arange(0, flat.shape[0], flat.type.layout)


@gluon.jit
def _add(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """The sum is opaque to LLVM, which would spend a second trying to vectorise it."""
    if x.dtype == gl.int32:
        return gl.inline_asm_elementwise("add.s32 $0, $1, $2;", "=r,r,r", [x, y], x.dtype, True, 1)
    else:
        return gl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [x, y], x.dtype, True, 1)


@gluon.jit
def publish(
    GROUP: gl.constexpr, accs: gl.tuple, slot: gl.tensor, exchange: Exchange, tiling: Tiling
) -> None:
    index = slot * tiling.groups + GROUP
    for piece in gl.static_range(len(accs)):
        flat = _in_register_order(accs[piece])
        gl.store(_partial_sums(flat, piece, index, exchange, tiling), flat)
    tl.debug_barrier()  # one thread signals for all, so all must have stored
    gl.atomic_xchg(exchange.counters + index, 1, sem="release")


@gluon.jit
def collect(
    GROUP: gl.constexpr,
    accs: gl.tuple,
    first_slot: gl.tensor,
    count: gl.tensor,
    exchange: Exchange,
    tiling: Tiling,
) -> gl.tuple:
    for slot in range(first_slot, first_slot + count):
        index = slot * tiling.groups + GROUP
        while gl.atomic_xchg(exchange.counters + index, 0, sem="acquire") == 0:
            pass
        sums = ()
        for piece in gl.static_range(len(accs)):
            flat = _in_register_order(accs[piece])
            theirs = _partial_sums(flat, piece, index, exchange, tiling)
            flat = _add(flat, gl.load(theirs, cache_modifier=".cg"))
            sums += (_in_tile_order(flat, accs[piece]),)
        accs = sums
    return accs
