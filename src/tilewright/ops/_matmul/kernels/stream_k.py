"""The Hopper kernel's schedule: whole tiles, after an even share of the K steps of the first few.

The steps of the first few tiles are laid end to end and cut into one equal range a program.
With a grid that is a multiple of their number, this is plain split-K. Whoever holds a tile's
last step finishes it. A program works through its range backwards, so it publishes before it waits,
and waits only for programs that were started before it: this cannot deadlock, even when another
stream holds some of the SMs. Partial sums are added in a fixed order.

Tiles of one column read the same weights, and only read them once from DRAM if they keep in step.
So the unit of all this is a gang: a few neighbouring tiles, and as many neighbouring programs.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.ops._matmul.kernels.arguments import Exchange, Sizes, Tiling
from tilewright.ops._matmul.kernels.tiles import count_tiles


@gluon.jit
def _share(steps: gl.tensor, exchange: Exchange) -> gl.tuple:
    """This program's range of steps, and how many tiles it touches."""
    total = exchange.count * steps
    ours, gangs = gl.program_id(0) // exchange.gang, gl.num_programs(0) // exchange.gang
    begin, end = ours * total // gangs, (ours + 1) * total // gangs
    return begin, end, (end - 1) // steps - begin // steps + 1


@gluon.jit
def count_jobs(sizes: Sizes, exchange: Exchange, tiling: Tiling) -> gl.tensor:
    whole = count_tiles(sizes, tiling.block_m, tiling.block_n)
    shared = 0
    if exchange.count is not None:
        whole -= exchange.count * exchange.gang
        _, _, shared = _share(gl.cdiv(sizes.k, tiling.block_k), exchange)
    return shared + gl.cdiv(whole - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def find_job(job: gl.tensor, sizes: Sizes, exchange: Exchange, tiling: Tiling) -> gl.tuple:
    """The tile of this program's job number `job`, and the range of its K steps to do."""
    steps = gl.cdiv(sizes.k, tiling.block_k)
    tile, first, last = gl.program_id(0) + job * gl.num_programs(0), 0, steps
    if exchange.count is not None:
        begin, end, shared = _share(steps, exchange)
        if job < shared:
            unit = (end - 1) // steps - job
            tile = unit * exchange.gang + gl.program_id(0) % exchange.gang
            first = gl.maximum(begin - unit * steps, 0)
            last = gl.minimum(end - unit * steps, steps)
        else:
            tile += exchange.count * exchange.gang - shared * gl.num_programs(0)
    return tile, first, last


@gluon.jit
def _in_register_order(acc: gl.tensor) -> gl.tensor:
    """Flattens, moving nothing, so that each thread holds runs of four and each warp a long run."""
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
    flat: gl.tensor, PIECE: gl.constexpr, owner: gl.tensor, exchange: Exchange, tiling: Tiling
) -> gl.tensor:
    start = (owner * tiling.block_n + PIECE * tiling.widths[0]) * tiling.rows
    return exchange.partials + start + gl.arange(0, flat.shape[0], flat.type.layout)


@gluon.jit
def _add(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """Opaque to LLVM, which would spend a second trying to vectorise the sum."""
    return gl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [x, y], gl.float32, True, 1)


@gluon.jit
def publish(GROUP: gl.constexpr, accs: gl.tuple, exchange: Exchange, tiling: Tiling) -> None:
    owner = gl.program_id(0) * tiling.groups + GROUP
    for piece in gl.static_range(len(accs)):
        flat = _in_register_order(accs[piece])
        gl.store(_partial_sums(flat, piece, owner, exchange, tiling), flat)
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
    first_step = gl.minimum(tile // exchange.gang, exchange.count) * steps
    gangs = gl.num_programs(0) // exchange.gang
    first_gang = ((first_step + 1) * gangs - 1) // (exchange.count * steps)
    first_peer = first_gang * exchange.gang + gl.program_id(0) % exchange.gang
    for peer in range(first_peer, gl.program_id(0), exchange.gang):
        owner = peer * tiling.groups + GROUP
        while gl.atomic_xchg(exchange.counters + owner, 0, sem="acquire") == 0:
            pass
        sums = ()
        for piece in gl.static_range(len(accs)):
            flat = _in_register_order(accs[piece])
            theirs = _partial_sums(flat, piece, owner, exchange, tiling)
            flat = _add(flat, gl.load(theirs, cache_modifier=".cg"))
            sums += (_in_tile_order(flat, accs[piece]),)
        accs = sums
    return accs
