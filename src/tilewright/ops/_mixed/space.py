"""`space` lists the configs that exist for quantised weights."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any

from tilewright._core.columns import Column, least
from tilewright._core.device import Device
from tilewright._core.problem import VECTOR_BYTES
from tilewright._core.search.space import Space, Table
from tilewright.ops._gemm import space as dense
from tilewright.ops._gemm.families import COOPERATIVE, POINTER
from tilewright.ops._gemm.outline import MIN_TILE, most_warps, shrunk
from tilewright.ops._mixed.config import MixedConfig
from tilewright.ops._mixed.families import KERNELS
from tilewright.ops._mixed.kernels.arguments import RUN
from tilewright.ops._mixed.problem import Mixed, Swapped

# That the accumulator and two runs of widened weights may take, by warpgroups.
REGISTERS = {1: 192, 2: 192, 3: 96, 4: 64}


@lru_cache(maxsize=16)
def space(problem: Mixed, device: Device, effort: str) -> Space[Any]:
    swapped, wide = problem.swapped, effort == "exhaustive"
    configs: Table[Any] = Table.of(MixedConfig, ())
    if dense.is_addressable(swapped):
        configs = _pointer(swapped, device, wide)
        if (
            COOPERATIVE.runs_on(swapped, device)
            and _hopper_widens(problem)
            and _tma_reads_weights(problem)
        ):
            configs += _hopper(swapped, device)
    configs = dense.tile_orders(configs, swapped, device, wide)
    return Space(configs, rules(configs.columns, problem, device))


def rules(c: MixedConfig, problem: Mixed, device: Device) -> dict[str, Column]:
    swapped = problem.swapped
    found = KERNELS.of(c).rules(c, swapped, dense.rules(c, swapped, device))
    if problem.is_fp8:
        found["the device has fp8"] = device.has_fp8
    return found


def _hopper_widens(problem: Mixed) -> bool:
    """It subtracts zero points by group, and in the inputs' type, which must not round them."""
    if (zero := problem.zero) is None or problem.is_fp8:
        return not problem.is_fp8
    is_exact = zero.dtype in ("i8", "i16", "i32", problem.a.dtype)
    return is_exact and problem.group is not None and zero.has_aligned_rows


def _tma_reads_weights(problem: Mixed) -> bool:
    """TMA reads them as 16-bit words, which may not reach past the end of a row."""
    b, scale = problem.b, problem.scale
    if scale and problem.group and not scale.has_aligned_rows:
        return False
    if problem.is_gated and problem.n // 2 % VECTOR_BYTES:  # the second half starts unaligned
        return False
    if problem.bits == 4:
        return b.has_aligned_rows
    if b.transposed.has_aligned_rows:
        return problem.k % 2 == 0
    return b.has_aligned_rows and problem.n % 2 == 0


def _pointer(swapped: Swapped, device: Device, wide: bool) -> Table[Any]:
    smallest = MIN_TILE * (1 + swapped.source.is_gated)
    heights = shrunk((32, 64, 128) if wide else (64, 128), swapped.m, smallest)
    widths = shrunk((32, 64, 128) if wide else (64, 128), swapped.n)
    tiles = (
        MixedConfig(POINTER, height, width, depth, 8 if height * width > 8192 else 4, stages)
        for height, width in product(heights, widths)
        for depth in shrunk((64, 128, 256), swapped.k, smallest=RUN)
        for stages in sorted({min(n, device.max_stages) for n in ((2, 3, 4, 6) if wide else (4,))})
        if depth == RUN or (height * depth <= 16384 and width * depth <= 8192)
    )
    whole = Table.of(MixedConfig, tiles)
    if device.is_amd:
        whole = whole.having(matrix_instr_nonkdim=16, kpack=1)
    c = whole.columns
    whole = whole.having(
        warps=least(c.warps, most_warps(c.block_m * c.block_n, device.target.warp_size))
    )
    return dense.with_sharing(POINTER, whole, swapped, device, wide=True)


def _hopper(swapped: Swapped, device: Device) -> Table[Any]:
    tiles = Table.of(MixedConfig, _hopper_tiles(swapped))
    tiles = tiles.having(pack_b=int(not swapped.source.a.has_aligned_rows))
    whole = COOPERATIVE.with_stages(tiles, swapped, device, wide=False)
    return dense.with_sharing(COOPERATIVE, whole, swapped, device, wide=False)


def _hopper_tiles(swapped: Swapped) -> Iterator[MixedConfig]:
    widths = shrunk((64, 128, 256), swapped.n, smallest=8)
    halves = 1 + swapped.source.is_gated  # which are widened one after the other
    heights = (128,) if swapped.source.is_gated else (64, 128)
    for (groups, limit), rows, width in product(REGISTERS.items(), heights, widths):
        if rows * (width + RUN // halves) // 128 > limit or rows * (groups - 1) >= swapped.m:
            continue
        # A step has at least two runs, so that one can be widened while the other is in use.
        for depth in shrunk((128, 256, 512) if width <= 64 else (128,), swapped.k, 2 * RUN):
            config = MixedConfig(COOPERATIVE, groups * rows, width, depth, 4 * groups, 2)
            is_ample = config.weight_bytes(swapped) >= 8192 or width > 64 or 2 * depth > swapped.k
            if (rows == 64 * halves or groups == 2) and (is_ample or depth == 2 * RUN):
                yield config
