"""Each family offers these tiles. They depend on so little of a problem that they are cached."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from tilewright._core.columns import Column, cdiv, most
from tilewright._core.device import Device
from tilewright._core.search.buckets import power_of_two
from tilewright._core.search.space import Table
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import COOPERATIVE, PING_PONG, POINTER, TMA, Family
from tilewright.ops._gemm.problem import Matmul
from tilewright.ops._gemm.work import multiplies_by_fma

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
            multiplies_by_fma(problem, device),
            device.target.warp_size,
            device.has_tma,
            wide,
        )


def most_warps(area: Column, warp_size: int) -> Column:
    return most(area // (ELEMENTS_PER_THREAD * warp_size), 1)


@lru_cache(maxsize=256)
def pointer_tiles(outline: Outline) -> Table[Config]:
    return Table.of(Config, _pointer(outline))


@lru_cache(maxsize=256)
def persistent_tiles(outline: Outline, with_hopper: bool) -> Table[Config]:
    return Table.of(Config, [*_tma(outline), *(_hopper(outline) if with_hopper else ())])


def shrunk(sizes: tuple[int, ...], extent: int, smallest: int = MIN_TILE) -> list[int]:
    """No tile is larger than the first power of two that covers the problem."""
    return sorted({max(min(size, power_of_two(extent)), smallest) for size in sizes})


def _depths(row_bytes: tuple[int, ...], outline: Outline) -> list[int]:
    sizes = tuple(size // outline.item_bytes for size in row_bytes)
    return shrunk(sizes, outline.k, smallest=32 if outline.item_bytes == 1 else MIN_TILE)


def _pointer(outline: Outline) -> Iterator[Config]:
    sides, wide = (16, 32, 64, 128) if outline.by_fma else (16, 32, 64, 128, 256), outline.wide
    for block_m, block_n in product(shrunk(sides, outline.m), shrunk(sides, outline.n)):
        area = block_m * block_n
        if area > MAX_AREA or (not wide and max(block_m, block_n) > 8 * min(block_m, block_n)):
            continue
        wanted = [8] if area > 128 * 128 else [4, 8] if area == 128 * 128 or wide else [4]
        warp_counts = sorted({min(warps, most_warps(area, outline.warp_size)) for warps in wanted})
        depths = _depths(_pointer_row_bytes(area, outline), outline)
        for block_k, warps in product(depths, warp_counts):
            yield Config(POINTER, block_m, block_n, block_k, warps, 2)


def _pointer_row_bytes(area: int, outline: Outline) -> tuple[int, ...]:
    if outline.by_fma:
        # The multiply is unrolled in full, so deep steps spill.
        return tuple(k * outline.item_bytes for k in ((16,) if area > 4096 else (16, 32)))
    if outline.wide:
        return (64, 128, 256, 512, 1024)
    if area >= 128 * 128:
        # Half a cache line a row pays only where shared memory is scarce.
        return (128,) if outline.has_tma else (64, 128)
    if area > 4096:
        return (128, 256)
    # Small tiles are bound by latency, and need deep steps to keep enough bytes in flight.
    # A short K, though, may leave a deep step half empty.
    return (256, 512) if outline.k > SHORT_K else (128, 256, 512)


def _tma(outline: Outline) -> Iterator[Config]:
    heights = shrunk((64, 128, 256), outline.m, smallest=64)
    widths = shrunk((32, 64, 128, 256), outline.n, smallest=32)
    for block_m, block_n in product(heights, widths):
        area = block_m * block_n
        row_bytes = (128, 256) if outline.wide else (128,) if area >= 128 * 128 else (256,)
        for block_k in _depths(row_bytes, outline) if area <= MAX_AREA else ():
            yield Config(TMA, block_m, block_n, block_k, 8 if area > 128 * 128 else 4, 2)


def _hopper(outline: Outline) -> Iterator[Config]:
    for family, block_m, block_n, groups in _hopper_shapes(outline):
        row_bytes = (128, 256) if block_m + block_n <= (320 if outline.wide else 192) else (128,)
        for block_k in _depths(row_bytes, outline):
            yield Config(family, block_m, block_n, block_k, 4 * groups, 2)


def _hopper_shapes(outline: Outline) -> Iterator[tuple[Family, int, int, int]]:
    """wgmma gives a warpgroup 64 or 128 rows, and its accumulator must fit its registers."""
    # Narrow tiles spread a problem with few rows evenly over the SMs.
    narrow = (16, 48, 80) if outline.m <= 128 else ()
    widths = sorted((32, 64, 96, 128, 160, 192, 256, *narrow))
    widths = widths[: 1 + sum(width < outline.n for width in widths)]
    for groups, rows, block_n in product((1, 2, 3), (64, 128), widths):
        registers = rows * block_n // 128
        if registers > (96 if groups == 3 else 160):
            continue
        if (rows > 64 and block_n < 64) or (groups > 1 and block_n in narrow):
            continue
        if rows * (groups - 1) < outline.m and (rows == 64 or groups == 2):
            yield COOPERATIVE, groups * rows, block_n, groups
        if groups == 2 and registers >= 64 and rows - 64 < outline.m:
            yield PING_PONG, rows, block_n, groups
