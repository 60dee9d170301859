"""The Hopper kernel does whole tiles, then a last wave that may be shared out along K.

Stream-K gives every SM an equal share of a last wave that has too few tiles. Cutting the steps
into one run a program, as is usual, leaves each at a different K; that measured slower, probably
because they no longer share reads from L2. So here the cuts are the same in every tile:

    | slice 0 | slice 1 | ... | last slice | tail |

Each slice of each tile has a program. The programs left over are helpers: each does the tails of
several tiles. The last slice's program adds the other parts, in a fixed order, and finishes the
tile. It waits only for programs that started before it and that never wait themselves, so this
cannot deadlock, even when another stream holds some of the SMs.
"""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import Job, Schedule, Sizes, Tiling
from tilewright.ops._gemm.kernels.tiles import divide, locate


@triton.jit
def count_jobs(schedule: Schedule) -> tl.tensor:
    program, leftover = tl.program_id(0), schedule.leftover.value
    if schedule.slices is None:
        extra = (program < leftover).to(tl.int32)
    elif program < schedule.helpers:
        extra = tl.cdiv(leftover - program, schedule.helpers)
    else:
        extra = (program < schedule.helpers + leftover * schedule.slices).to(tl.int32)
    return schedule.waves + extra


@triton.jit
def find_job(
    index: tl.tensor,
    cursor: tl.tensor,
    sizes: Sizes,
    schedule: Schedule,
    tiling: Tiling,
    COLUMNS: tl.constexpr = None,
) -> tl.tuple:
    """Find one of this program's jobs. A tile covers COLUMNS of the output, or else its width."""
    WIDTH: tl.constexpr = tiling.block_n if COLUMNS is None else COLUMNS
    tile, first, last, slot, others = _share(index, tl.cdiv(sizes.k, tiling.block_k), schedule)
    if tiling.cluster == 1:
        batch, top, left = locate(tile, sizes, tiling.block_m, WIDTH)
    else:  # tiles 2i and 2i + 1 belong to one cluster, and `sizes` counts them as one
        batch, top, left = locate(tile >> 1, sizes, 2 * tiling.block_m, WIDTH)
        top += (tile & 1) * tiling.block_m
    return Job(batch, top, left, sizes.m, first, last, slot, others), cursor


@triton.jit
def _share(job: tl.tensor, steps: tl.tensor, schedule: Schedule) -> tl.tuple:
    """Give a job's tile, its range of steps, its slot, and its count of other parts."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    tile, first, last, slot, others = program + job * programs, 0, steps, 0, 0
    if schedule.slices is not None and job >= schedule.waves:
        final = schedule.slices - 1
        if program < schedule.helpers:
            shared = program + (job - schedule.waves) * schedule.helpers
            first, slot, others = schedule.tail_start, final, -1
        else:
            part, shared = divide(program - schedule.helpers, schedule.leftover)
            first = part * schedule.slice_steps
            if part < final:
                last, slot, others = first + schedule.slice_steps, part, -1
            else:
                last, others = schedule.tail_start, final + tl.minimum(schedule.helpers, 1)
        tile = schedule.waves * programs + shared
        slot += shared * schedule.slices
    return tile, first, last, slot, others
