"""The epilogue's own inputs come by TMA, a chunk ahead. Loads into registers would spill."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright._triton.gluon import as_matrix, tma_load
from tilewright.ops._fused.kernels.arguments import Finish, Inbox
from tilewright.ops._gemm.kernels.arguments import Tiling
from tilewright.ops._gemm.kernels.hopper_ring import allocate_tiles


@gluon.jit
def open_inbox(sources: gl.tuple, finish: Finish, tiling: Tiling) -> gl.tuple:
    if finish.reads_kept:
        full = gl.allocate_shared_memory(gl.int64, [tiling.groups, 1], mbarrier.MBarrierLayout())
        for group in gl.static_range(tiling.groups):
            mbarrier.init(full.index(group), count=1)
        return Inbox(sources, allocate_tiles(sources[0], 2 * tiling.groups), full)
    else:
        return gl.to_tensor(0)  # a partition's arguments need a value


@gluon.jit
def request(
    GROUP: gl.constexpr, inbox: Inbox, top: gl.tensor, left: gl.tensor, tiling: Tiling
) -> None:
    full = inbox.full.index(GROUP)
    mbarrier.expect(full, 2 * tiling.rows * tiling.chunk * 2)
    for index in gl.static_range(2):
        tma_load(inbox.sources[index], [0, top, left], full, inbox.tiles.index(2 * GROUP + index))


@gluon.jit
def receive(GROUP: gl.constexpr, inbox: Inbox, earlier: gl.tensor, like: gl.tensor) -> gl.tuple:
    """`earlier` counts this warpgroup's requests before this one. The next may follow at once."""
    mbarrier.wait(inbox.full.index(GROUP), earlier % 2)
    tiles = ()
    for index in gl.static_range(2):
        tile = as_matrix(inbox.tiles.index(2 * GROUP + index), False)
        tiles += (tile.load(like.type.layout).to(gl.float32),)
    hopper.fence_async_shared()
    tl.debug_barrier()
    return tiles
