"""Two programs form a cluster, in which TMA can multicast a tile to both.

Triton sees two ordinary programs, 2i and 2i + 1. The cluster is written into their PTX.
"""

import re

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright._triton.gluon import tma_load
from tilewright._triton.ptx import Instruction, at_entry, emit, replace_marked

DIRECTIVES = ".explicitcluster\n.reqnctapercluster 2, 1, 1"
# The cluster's barrier counts every warp, and only the first four run the kernel's own opening.
OTHER_WARPS_ARRIVE = """{
    .reg .b32 thread; .reg .pred is_other;
    mov.u32 thread, %tid.x; setp.ge.u32 is_other, thread, 128;
    @is_other barrier.cluster.arrive.relaxed.aligned;
}"""
LOAD = Instruction(
    "cp.async.bulk.tensor",
    re.compile(
        r"cp\.async\.bulk\.tensor\.(?P<rank>\dd)\.shared::\w+\.global\.mbarrier::complete_tx::bytes\s+"
        r"(?P<operands>[^;]+);"
    ),
)
MULTICAST = (
    "cp.async.bulk.tensor.{rank}.shared::cluster.global.mbarrier::complete_tx::bytes"
    ".multicast::cluster {operands}, 3;"
)
ARRIVAL = Instruction(
    "mbarrier.arrive",
    re.compile(r"(?P<guard>@!?%\w+\s+)mbarrier\.arrive\.\S+\s+_,\s*\[(?P<barrier>[^\]]+)\];"),
)
ARRIVALS = """{{
    .reg .b32 peer, theirs;
    mov.u32 peer, %cluster_ctarank; xor.b32 peer, peer, 1;
    mapa.shared::cluster.u32 theirs, {barrier}, peer;
    {guard}mbarrier.arrive.shared::cta.b64 _, [{barrier}];
    {guard}mbarrier.arrive.shared::cluster.b64 _, [theirs];
}}"""


@gluon.jit
def announce_barriers() -> None:
    """The first four warps call this once they have initialised the barriers."""
    emit("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;")


@gluon.jit
def wait_for_peers_barriers() -> None:
    emit("barrier.cluster.wait.aligned;")


@gluon.jit
def multicast(
    descriptor: gl.tensor,
    place: gl.tuple,
    barrier: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
    pred: gl.tensor,
) -> None:
    """The load fills `tile` and counts towards `barrier` in both programs."""
    emit("/* multicast begins */")
    tma_load(descriptor, place, barrier, tile, pred)
    emit("/* multicast ends */")


@gluon.jit
def arrive_in_both(barrier: gl.shared_memory_descriptor, pred: gl.tensor) -> None:
    emit("/* arrival begins */")
    mbarrier.arrive(barrier, pred=pred)
    emit("/* arrival ends */")


def rewrite(ptx: str) -> str:
    if "/* multicast begins */" not in ptx:
        return ptx
    ptx = replace_marked(ptx, "multicast", LOAD, MULTICAST)
    ptx = replace_marked(ptx, "arrival", ARRIVAL, ARRIVALS)
    return at_entry(ptx, OTHER_WARPS_ARRIVE, DIRECTIVES)
