"""The tiles that a family offers depend on so little of a problem that they can be cached."""

from typing import NamedTuple

from tilewright._core.columns import Column, cdiv, most
from tilewright._core.device import Device
from tilewright._core.search.buckets import power_of_two
from tilewright.ops._gemm.problem import Matmul

MIN_TILE = 16
MAX_SIDE = 256
SHORT_K = 1024
MAX_AREA = 128 * 256
ELEMENTS_PER_THREAD = 8


class Outline(NamedTuple):
    """Sizes are rounded up to the next that changes which tiles are worth offering."""

    m: int
    n: int
    k: int
    item_bytes: int
    by_fma: bool
    warp_size: int
    has_tma: bool
    wide: bool

    @classmethod
    def of(cls, problem: Matmul, device: Device, wide: bool) -> "Outline":
        return cls(
            min(power_of_two(problem.m), MAX_SIDE),
            min(cdiv(problem.n, MIN_TILE) * MIN_TILE, MAX_SIDE),
            min(power_of_two(problem.step_limit), 2 * SHORT_K),
            problem.a.item_bytes,
            problem.multiplies_by_fma(device),
            device.target.warp_size,
            device.has_tma,
            wide,
        )

    def depths(self, row_bytes: tuple[int, ...]) -> list[int]:
        """Give the `block_k` of rows of each of these lengths."""
        sizes = tuple(size // self.item_bytes for size in row_bytes)
        return shrunk(sizes, self.k, smallest=32 if self.item_bytes == 1 else MIN_TILE)


def most_warps(area: Column, warp_size: int) -> Column:
    return most(area // (ELEMENTS_PER_THREAD * warp_size), 1)


def shrunk(sizes: tuple[int, ...], extent: int, smallest: int = MIN_TILE) -> list[int]:
    """No tile is larger than the first power of two that covers the problem."""
    return sorted({max(min(size, power_of_two(extent)), smallest) for size in sizes})
