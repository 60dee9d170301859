"""These walk a program's jobs, and have `LOAD(stage, corner, step, *operands)` fill the ring."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright._triton.clusters import wait_for_peers_barriers
from tilewright._triton.gluon import keep_constants
from tilewright.ops._gemm.kernels.arguments import Ring, Schedule, Sizes, Tiling
from tilewright.ops._gemm.kernels.hopper_ring import advance
from tilewright.ops._gemm.kernels.schedule import count_jobs, find_job
from tilewright.ops._gemm.kernels.tiles import locate_in_cluster

EARLY_STEPS = gl.constexpr(2)  # more would only hold the other warps up


@gluon.jit
def load_early(
    LOAD: gl.constexpr, operands: gl.tuple, sizes: Sizes, schedule: Schedule, tiling: Tiling
) -> gl.tensor:
    """Giving the warps their roles takes half a microsecond, which the first loads need not wait.

    The result counts the steps that were loaded.
    """
    keep_constants(operands)
    if tiling.cluster > 1:
        return gl.to_tensor(0)  # the peer's barriers may not be ready
    else:
        tile, first, last, _, _ = find_job(0, gl.cdiv(sizes.k, tiling.block_k), schedule)
        corner = locate_in_cluster(tile, sizes, tiling)
        count = gl.minimum(last - first, EARLY_STEPS)
        for stage in range(count):
            LOAD(stage, corner, first + stage, *operands)
        return count


@gluon.jit
def produce(
    LOAD: gl.constexpr,
    operands: gl.tuple,
    early: gl.tensor,
    ring: Ring,
    sizes: Sizes,
    schedule: Schedule,
    tiling: Tiling,
) -> None:
    keep_constants(operands)
    if tiling.cluster > 1:
        wait_for_peers_barriers()
    # A fresh barrier counts as having just finished phase 1.
    stage, phase = advance(early - 1, 1, tiling.stages)
    for job in range(count_jobs(schedule)):
        tile, first, last, _, _ = find_job(job, gl.cdiv(sizes.k, tiling.block_k), schedule)
        corner = locate_in_cluster(tile, sizes, tiling)
        for step in range(first + gl.where(job == 0, early, 0), last):
            mbarrier.wait(ring.empty.index(stage), phase)
            LOAD(stage, corner, step, *operands)
            stage, phase = advance(stage, phase, tiling.stages)
    if tiling.cluster > 1:  # a program must outlive its peer's last arrival at its barriers
        for _ in range(tiling.stages):
            mbarrier.wait(ring.empty.index(stage), phase)
            stage, phase = advance(stage, phase, tiling.stages)
