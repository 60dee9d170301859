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

from tilewright.ops._gemm.kernels.arguments import Schedule
from tilewright.ops._gemm.kernels.tiles import divide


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
def find_job(job: tl.tensor, steps: tl.tensor, schedule: Schedule) -> tl.tuple:
    """A job is a tile, a range of its steps, a slot for partial sums, and a count of other parts.

    A count of -1 means: leave the sum in that slot. Otherwise add that many slots from there on.
    """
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
