"""The Hopper families run `kernels/hopper_skeleton.py`: one warp loads, and warpgroups multiply."""

from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, Any

from tilewright._core.columns import Column, cdiv, least, most, pick, power_of_two_in
from tilewright._core.device import Device
from tilewright._core.launch import Int, descriptor_places
from tilewright._core.model.work import Engine
from tilewright.ops._gemm.families.base import Configs, Tile
from tilewright.ops._gemm.families.persistent import Persistent
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK, Schedule
from tilewright.ops._gemm.outline import Outline
from tilewright.ops._gemm.problem import Matmul

if TYPE_CHECKING:
    from tilewright.ops._gemm.config import Config

MIN_STAGES = 3
MAX_SLICES = 8  # one program adds them up, one after another
LAUNCH_REGISTERS = {1: 168, 2: 168, 3: 128, 4: 96}  # a thread, by multiplying warpgroups
# For which a warpgroup leaves the tensor cores after a block: a wait, then an addition a register.
PROMOTION_CLOCKS = 90
PROMOTION_COST = 1.1  # even if another warpgroup fills the gap
HANDOFF_CLOCKS = 320  # in a step, over the warpgroups that can hide it


class Hopper(Persistent):
    kernel = "hopper"
    engine = Engine.SPECIALISED

    def runs_on(self, problem: Matmul, device: Device) -> bool:
        return device.runs_hopper_kernel and super().runs_on(problem, device)

    def tiles(self, outline: Outline) -> Iterator[Tile]:
        for groups, rows, block_n in _shapes(outline):
            if block_m := self._height(groups, rows, block_n, outline):
                is_small = block_m + block_n <= (320 if outline.wide else 192)
                for block_k in outline.depths((128, 256) if is_small else (128,)):
                    yield block_m, block_n, block_k, 4 * groups

    def _height(self, groups: int, rows: int, block_n: int, outline: Outline) -> int:
        """Give the height of its tile whose warpgroups have this shape, or 0 if it has none."""
        return 0

    def _loading(self, tiles: Configs, problem: Matmul) -> Configs:
        c = tiles.columns
        is_ragged = (problem.m % c.block_m > 0) & (problem.m > c.group_rows) & (c.swap == 0)
        return tiles.each("slide", [0, is_ragged & c.reads_a_along_k(problem)])

    def with_stages(self, tiles: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
        stages = self.deepest(tiles.columns, problem, device)
        return tiles.having(stages=stages).where(stages >= MIN_STAGES)

    def rules(self, c: "Config", problem: Matmul, device: Device) -> dict[str, Column]:
        limit = {"stages within the device's limit": c.stages >= 2}  # which is Triton's pipeliner's
        return super().rules(c, problem, device) | limit

    def staged_columns(self, c: "Config", problem: Matmul) -> Column:
        return c.chunk(problem) * pick(c.stores_by_tma(problem), c.store_buffers(problem), 1)

    def skipped_rows(self, c: "Config", problem: Matmul) -> Column:
        return c.group_rows - c.loaded_rows(problem)

    def promotion_rules(self, c: "Config", device: Device) -> dict[str, Column]:
        """It sums one piece of a tile at a time."""
        registers = (c.block_n + least(power_of_two_in(c.block_n), SCALE_BLOCK)) // 2
        fits = (c.group_rows == 64) & (registers <= pick(c.groups == 3, 128, 192))
        return {
            "two sums fit the registers": fits,
            "the tensor cores have work during a promotion": c.family.turns == 1,
        }

    def promoted_clocks(self, c: "Config", math_clocks: Column, by_block: bool) -> Column:
        blocks, pieces = cdiv(c.block_k, SCALE_BLOCK), cdiv(c.block_n, SCALE_BLOCK)
        gaps = blocks * (PROMOTION_CLOCKS * pieces + c.block_n / 2)
        shared = PROMOTION_COST * math_clocks + HANDOFF_CLOCKS / most(c.groups, 2)
        return most(shared, math_clocks / c.groups + gaps)

    def arguments(self, planner: Any) -> dict[str, Any]:
        args = dict(planner.hopper_args())
        return args | {"tiling": args["tiling"]._replace(descriptors=descriptor_places(args))}

    def options(self, c: "Config", device: Device) -> dict[str, int]:
        """The first warpgroup starts the others, and they then trade registers."""
        return {"num_warps": 4, "maxnreg": LAUNCH_REGISTERS[c.groups]}


class Cooperative(Hopper):
    """The warpgroups share each tile by rows."""

    name = "cooperative"

    def _height(self, groups: int, rows: int, block_n: int, outline: Outline) -> int:
        is_filled = rows * (groups - 1) < outline.m
        return groups * rows if is_filled and (rows == 64 or groups == 2) else 0


class PingPong(Hopper):
    """Two warpgroups take turns on whole tiles."""

    name, turns = "ping_pong", 2

    def _height(self, groups: int, rows: int, block_n: int, outline: Outline) -> int:
        is_ample = rows * block_n >= 64 * 128
        return rows if groups == 2 and is_ample and rows - 64 < outline.m else 0

    def with_stages(self, tiles: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
        has_second_tile = tiles.columns.tiles(problem) > device.sm_count
        return super().with_stages(tiles.where(has_second_tile), problem, device, wide)


class StreamK(Hopper):
    """As `Cooperative`, with the last wave shared out along K. `kernels/schedule.py` says how."""

    name = "stream_k"

    def sharing(self, whole: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
        whole = whole.having(self)
        c = whole.columns
        leftover, handover = c.last_wave(problem, device), c.handover_steps(problem)
        split = least(device.sm_count // leftover, MAX_SLICES)
        sliced = whole.each("split", [split, split - 1, least(split, 2)])
        # A helper's tails, each with its handover, should take as long as a last slice.
        spare = device.sm_count - leftover * split
        turns = split * cdiv(leftover, most(spare, 1))
        tail = (c.steps(problem) + (split - 1 - turns) * handover) // (turns + 1)
        helped = whole.having(split=split, tail=tail).where((spare > 0) & (tail > 0))
        return sliced.where(sliced.columns.split > 1) + helped

    def rules(self, c: "Config", problem: Matmul, device: Device) -> dict[str, Column]:
        in_last_wave = c.last_wave(problem, device) * c.split + (c.tail > 0)
        return super().rules(c, problem, device) | {
            "only a family that shares tiles cuts K": True,
            "the last wave's slices run at once": in_last_wave <= device.sm_count,
            "a slice of K outlasts its handover": c.slice_steps(problem) > 0,
        }

    def sums_in_order(self, problem: Matmul) -> bool:
        return False

    def partial_tiles(self, c: "Config", problem: Matmul, device: Device) -> Column:
        return c.programs(problem, device)

    def schedule(self, whole: Schedule, c: "Config", problem: Matmul, device: Device) -> Schedule:
        return whole._replace(
            slices=Int(c.split),
            slice_steps=Int(c.slice_steps(problem)),
            helpers=Int(c.helpers(problem, device)),
            tail_start=Int(c.steps(problem) - c.tail),
        )


def _shapes(outline: Outline) -> Iterator[tuple[int, int, int]]:
    """List counts of warpgroups, each with the rows and columns of sums that fit its registers."""
    # Narrow tiles spread a problem with few rows evenly over the SMs.
    narrow = (16, 48, 80) if outline.m <= 128 else ()
    widths = sorted((32, 64, 96, 128, 160, 192, 256, *narrow))
    widths = widths[: 1 + sum(width < outline.n for width in widths)]
    for groups, rows, block_n in product((1, 2, 3), (64, 128), widths):
        fits = rows * block_n // 128 <= (96 if groups == 3 else 160)
        is_too_narrow = (rows > 64 and block_n < 64) or (groups > 1 and block_n in narrow)
        if fits and not is_too_narrow:
            yield groups, rows, block_n
