"""The pointer families give each tile, or each slice of one, a program. They run on any card."""

from collections.abc import Hashable, Iterator
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright._core.columns import Column, least, most, pick, power_of_two_in
from tilewright._core.device import MIB, Device
from tilewright._core.launch import COUNTER_COUNT
from tilewright._core.model.work import Engine, resident_programs
from tilewright._core.problem import VECTOR_BYTES
from tilewright.ops._gemm.families.base import Configs, Family, Step, Tile
from tilewright.ops._gemm.kernels.arguments import PARTIAL_BYTES
from tilewright.ops._gemm.outline import MAX_AREA, SHORT_K, Outline, most_warps, shrunk
from tilewright.ops._gemm.problem import Matmul, Operand

if TYPE_CHECKING:
    from tilewright.ops._gemm.config import Config

# Below this, launching a copy takes longer than reading an operand one element at a time.
MIN_FLOPS_TO_PACK = 2**24
MAX_PARTIALS_BYTES = 64 * MIB
MIN_ASYNC_BYTES = 4  # a narrower load is not pipelined
BASE_REGISTERS = 22
REGISTERS_PER_LOAD = 2.5  # its address, and its place in shared memory
MMA_DEPTH_BYTES = 32
ROUNDING_PASSES = 4  # over shared memory, for operands that are rounded to TF32 in registers


class Pointer(Family):
    name = kernel = "pointer"
    engine = Engine.GROUP_MMA

    def tiles(self, outline: Outline) -> Iterator[Tile]:
        sides, wide = (16, 32, 64, 128) if outline.by_fma else (16, 32, 64, 128, 256), outline.wide
        for block_m, block_n in product(shrunk(sides, outline.m), shrunk(sides, outline.n)):
            area = block_m * block_n
            if area > MAX_AREA or (not wide and max(block_m, block_n) > 8 * min(block_m, block_n)):
                continue
            wanted = [8] if area > 128 * 128 else [4, 8] if area == 128 * 128 or wide else [4]
            counts = sorted({min(warps, most_warps(area, outline.warp_size)) for warps in wanted})
            for block_k, warps in product(outline.depths(_row_bytes(area, outline)), counts):
                yield block_m, block_n, block_k, warps

    def configs(self, tiles: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
        configs = self.with_stages(tiles, problem, device, wide)
        pack_a, pack_b = (int(not x.loads_by_vector) for x in (problem.a, problem.b.transposed))
        if (pack_a or pack_b) and problem.flops >= MIN_FLOPS_TO_PACK:
            configs += configs.having(pack_a=pack_a, pack_b=pack_b)
        return configs

    def with_stages(self, tiles: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
        c = tiles.columns
        used = self.smem_bytes(c, problem, device)
        alone, paired = (
            c.most_stages(device.smem_bytes // n - used, problem, device) for n in (1, 2)
        )
        is_slight = (c.block_m * c.block_n <= 4096) & (c.block_k * problem.a.item_bytes == 128)
        counts = [least(alone, 5), least(alone, 4), least(paired, 3)]
        counts.append(pick(is_slight, alone, counts[0]))
        if wide:
            counts += [alone, paired, least(alone, 3)]
        useful = c.steps(problem) + 1
        configs = tiles.each("stages", [most(least(count, useful), 2) for count in counts])
        if not device.is_amd:
            return configs
        configs = configs.each("matrix_instr_nonkdim", (16, 32) if wide else (16,))
        configs = configs.each("kpack", (1, 2))
        c = configs.columns
        fits_tile = c.matrix_instr_nonkdim <= least(c.block_m, c.block_n)
        return configs.where(fits_tile & (16 * c.kpack <= c.block_k))

    def walks(self, c: "Config", cols: Column, height: int, wide: bool) -> Column:
        return (c.block_m * c.block_n >= 128 * 128) & (height == 16)

    def sums_in_slices(self, c: "Config", slices: int, block_k: int) -> Column:
        return ((c.split == 1) | (c.split == slices)) & (c.block_k == block_k)

    def programs(self, c: "Config", problem: Matmul, device: Device) -> Column:
        return c.tiles(problem) * c.split

    def smem_bytes(self, c: "Config", problem: Matmul, device: Device) -> Column:
        # wgmma and its successor read shared memory while the next tile is being written.
        is_blocking = (c.block_m < 64) | (c.warps < 4) | (device.capability not in (90, 100))
        return c.stage_bytes(problem) * most(c.stages - is_blocking, 1)

    def resident(self, c: "Config", problem: Matmul, device: Device) -> Column:
        stage_bytes = (c.block_m + c.block_n) * c.block_k * float(problem.a.item_bytes)
        held = c.block_m * c.block_n + REGISTERS_PER_LOAD / VECTOR_BYTES * stage_bytes
        registers = BASE_REGISTERS + held / (c.warps * device.target.warp_size)
        return resident_programs(c.warps, c.smem_bytes(problem, device), registers, device)

    def tile_name(self, c: "Config") -> Hashable:
        return "pointer", c.block_m, c.block_n, c.swap

    def slices(self, c: "Config") -> Column:
        return c.split

    def work(
        self, c: "Config", problem: Matmul, device: Device, step: Step, is_plain: bool
    ) -> dict[str, Column]:
        # Before Hopper the warp's instruction is the only one, so it carries no penalty.
        has_groups = device.has_tma and not problem.multiplies_by_fma(device)
        by_warp = ((c.block_m < 64) | (c.warps < 4)) & has_groups
        passes = 1 + ROUNDING_PASSES * (problem.tf32 and not is_plain)
        smem_rows = _smem_rows(c, problem, device, by_warp) + passes * (c.block_m + c.block_n)
        # Every thread loads a vector of each operand, even of a tile that has fewer.
        fewest = c.warps * (device.target.warp_size * VECTOR_BYTES) / step.row_bytes
        a_rows = np.maximum(c.block_m, fewest) if is_plain else step.real_height
        b_rows = np.maximum(step.real_width, fewest)
        a_load = _load_bytes(problem.a, c.pack_a)
        b_load = _load_bytes(problem.b.transposed, c.pack_b)
        return {
            "engine": Engine.GROUP_MMA - by_warp,
            "stages": np.where(np.minimum(a_load, b_load) < MIN_ASYNC_BYTES, 1, c.stages),
            "last_steps": np.ceil(step.count),
            "peeled_steps": 0.0 if is_plain else problem.k % c.block_k > 0,
            "step_chain": by_warp * step.row_bytes / MMA_DEPTH_BYTES,
            "step_is_wide": ~by_warp & (c.block_n == 256) & (c.warps == 8) & has_groups,
            "step_smem_bytes": smem_rows * step.row_bytes,
            "step_load_bytes": (a_rows / a_load + b_rows / b_load) * VECTOR_BYTES * step.row_bytes,
            "step_fill_bytes": np.zeros_like(step.row_bytes),
            "step_usual_fill_bytes": np.zeros_like(step.row_bytes),
            "stores_slowly": True,
            "hides_epilogue": False,
            "partial_bytes": step.real_height * c.block_n * PARTIAL_BYTES,
            "partial_rounds": np.ceil(step.partials / c.partials_at_once(device)),
        }

    def arguments(self, planner: Any) -> dict[str, Any]:
        return dict(planner.pointer_args())


class SplitK(Pointer):
    """Shares every tile out along K."""

    name = "split_k"

    def tiles(self, outline: Outline) -> Iterator[Tile]:
        return iter(())  # see `sharing`

    def sharing(self, whole: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
        """The counts of slices about fill the SMs once or twice, or up to four times if `wide`."""
        c = whole.columns
        tiles, limit = c.tiles(problem), least(problem.k // 2 // c.block_k, 64)
        limit *= c.block_m * c.block_n <= 128 * 128
        residents = (1, 2, 3, 4) if wide else (1, 2)
        fills = [most(least(n * device.sm_count // tiles, limit), 1) for n in residents]
        sliced = whole.each("split", [*fills, *map(power_of_two_in, fills)])
        return sliced.where(sliced.columns.split > 1).having(self)

    def rules(self, c: "Config", problem: Matmul, device: Device) -> dict[str, Column]:
        tiles = c.tiles(problem)
        fits = (tiles <= COUNTER_COUNT) & (c.split * c.steps(problem) < 2**30)
        fits &= tiles * c.split * c.block_m * c.block_n <= MAX_PARTIALS_BYTES // PARTIAL_BYTES
        found = super().rules(c, problem, device) | {"partial sums fit the workspace": fits}
        return found | {"only a family that shares tiles cuts K": True}

    def sums_in_order(self, problem: Matmul) -> bool:
        return False

    def partial_tiles(self, c: "Config", problem: Matmul, device: Device) -> Column:
        return c.programs(problem, device)


def _row_bytes(area: int, outline: Outline) -> tuple[int, ...]:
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


def _smem_rows(c: "Config", problem: Matmul, device: Device, by_warp: Column) -> Column:
    """Count the rows that the multipliers read in a step."""
    if problem.multiplies_by_fma(device):  # each thread reads both edges of its patch of the tile
        return 2 * np.sqrt(c.block_m * c.block_n * c.warps * device.target.warp_size)
    # So does each warp, and Triton makes their patches about square.
    down = np.sqrt(c.warps * c.block_m / c.block_n)
    down = np.maximum(np.minimum(down, np.minimum(c.block_m >> 4, c.warps)), 1)
    for_warps = c.block_m * c.warps / down + np.maximum(c.block_n * down, 8 * c.warps)
    # Warpgroups that have no rows share out b.
    return np.where(by_warp, for_warps, c.wgmma_rows(np.maximum(c.groups / c.slabs, 1)))


def _load_bytes(operand: Operand, packed: Column) -> Column:
    """Give the width of one load from an [M or N, K] operand."""
    if operand.loads_by_vector:
        return VECTOR_BYTES
    widest = max(operand.row_alignment_bytes, operand.transposed.vector * operand.item_bytes)
    return np.where(packed, VECTOR_BYTES, widest)
