"""The Hopper kernel's schedule: whole tiles, after an even share of the K steps of the first few.

The steps of the first `exchange.count` tiles are laid end to end and cut into one equal range a
program. With a grid that is a multiple of that count, this is plain split-K. Whoever holds a tile's
last step finishes it. A program works through its range backwards, so it publishes before it waits,
and waits only for programs that were started before it: this cannot deadlock, even when another
stream holds some of the SMs. Partial sums are added in a fixed order.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.ops._matmul.kernels.arguments import Exchange, Sizes, Tiling
from tilewright.ops._matmul.kernels.hopper_store import tile_indices
from tilewright.ops._matmul.kernels.tiles import count_tiles


@gluon.jit
def _share(steps: gl.tensor, exchange: Exchange) -> gl.tuple:
    """This program's range of steps, and how many tiles it touches."""
    total = exchange.count * steps
    begin = gl.program_id(0) * total // gl.num_programs(0)
    end = (gl.program_id(0) + 1) * total // gl.num_programs(0)
    return begin, end, (end - 1) // steps - begin // steps + 1


@gluon.jit
def count_jobs(sizes: Sizes, exchange: Exchange, tiling: Tiling) -> gl.tensor:
    whole = count_tiles(sizes, tiling.block_m, tiling.block_n)
    shared = 0
    if exchange is not None:
        whole -= exchange.count
        _, _, shared = _share(gl.cdiv(sizes.k, tiling.block_k), exchange)
    return shared + gl.cdiv(whole - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def find_job(job: gl.tensor, sizes: Sizes, exchange: Exchange, tiling: Tiling) -> gl.tuple:
    """The tile of this program's job number `job`, and the range of its K steps to do."""
    steps = gl.cdiv(sizes.k, tiling.block_k)
    tile, first, last = gl.program_id(0) + job * gl.num_programs(0), 0, steps
    if exchange is not None:
        begin, end, shared = _share(steps, exchange)
        if job < shared:
            tile = (end - 1) // steps - job
            first = gl.maximum(begin - tile * steps, 0)
            last = gl.minimum(end - tile * steps, steps)
        else:
            tile += exchange.count - shared * gl.num_programs(0)
    return tile, first, last


@gluon.jit
def _partial_sums(
    acc: gl.tensor, PIECE: gl.constexpr, owner: gl.tensor, exchange: Exchange, tiling: Tiling
) -> gl.tensor:
    rows, cols = tile_indices(acc)
    start = (owner * tiling.block_n + PIECE * tiling.widths[0]) * tiling.rows
    # In panels 8 columns wide, as wgmma holds them: each warp's access is then contiguous.
    return exchange.partials + start + (cols // 8 * (8 * tiling.rows) + cols % 8 + rows * 8)


@gluon.jit
def publish(GROUP: gl.constexpr, accs: gl.tuple, exchange: Exchange, tiling: Tiling) -> None:
    owner = gl.program_id(0) * tiling.groups + GROUP
    for piece in gl.static_range(len(accs)):
        gl.store(_partial_sums(accs[piece], piece, owner, exchange, tiling), accs[piece])
    tl.debug_barrier()  # one thread signals for all, so all must have stored
    gl.atomic_xchg(exchange.counters + owner, 1, sem="release")


@gluon.jit
def collect(
    GROUP: gl.constexpr,
    accs: gl.tuple,
    tile: gl.tensor,
    sizes: Sizes,
    exchange: Exchange,
    tiling: Tiling,
) -> gl.tuple:
    """Adds what earlier programs summed of this tile, if any did."""
    steps = gl.cdiv(sizes.k, tiling.block_k)
    shared_tile = gl.minimum(tile, exchange.count)
    first_peer = ((shared_tile * steps + 1) * gl.num_programs(0) - 1) // (exchange.count * steps)
    for peer in range(first_peer, gl.program_id(0)):
        owner = peer * tiling.groups + GROUP
        while gl.atomic_xchg(exchange.counters + owner, 0, sem="acquire") == 0:
            pass
        sums = ()
        for piece in gl.static_range(len(accs)):
            partial = _partial_sums(accs[piece], piece, owner, exchange, tiling)
            sums += (accs[piece] + gl.load(partial, cache_modifier=".cg"),)
        accs = sums
    return accs
