"""The ways to run a tiled product. `base.py` says what each one answers for."""

from tilewright.ops._gemm.families.base import Family
from tilewright.ops._gemm.families.by_kernel import ByKernel
from tilewright.ops._gemm.families.hopper import Cooperative, PingPong, StreamK
from tilewright.ops._gemm.families.pointer import Pointer, SplitK
from tilewright.ops._gemm.families.tma import Tma

POINTER, SPLIT_K, TMA = Pointer(), SplitK(), Tma()
COOPERATIVE, PING_PONG, STREAM_K = Cooperative(), PingPong(), StreamK()
FAMILIES: tuple[Family, ...] = (POINTER, SPLIT_K, TMA, COOPERATIVE, PING_PONG, STREAM_K)

__all__ = [
    "COOPERATIVE",
    "FAMILIES",
    "PING_PONG",
    "POINTER",
    "SPLIT_K",
    "STREAM_K",
    "TMA",
    "ByKernel",
    "Cooperative",
    "Family",
    "Pointer",
]
