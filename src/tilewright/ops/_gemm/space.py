"""A space starts from each tile's variants for a problem, and then applies the rules."""

from functools import lru_cache
from typing import Any

from tilewright._core.columns import Column, cdiv, least, most, pick, power_of_two_in
from tilewright._core.device import MIB, Device
from tilewright._core.launch import COUNTER_COUNT
from tilewright._core.model.traffic import NEIGHBOURS
from tilewright._core.search.space import Space, Table
from tilewright.ops._gemm.config import PARTIAL_BYTES, Config
from tilewright.ops._gemm.families import SPLIT_K, STREAM_K
from tilewright.ops._gemm.problem import Matmul, Operand
from tilewright.ops._gemm.tile_shapes import (
    MAX_AREA,
    Outline,
    most_warps,
    persistent_tiles,
    pointer_tiles,
)
from tilewright.ops._gemm.work import loads_by_vector

Configs = Table[Any]  # of Config, or of an op's own kind of it

MAX_PARTIALS_BYTES = 64 * MIB
MAX_STREAM_K_SLICES = 8  # one program adds them up, one after another
MAX_EXTENT = 2**31 - 1024
MAX_TILES = 2**30
# Below this, launching a copy takes longer than reading an operand one element at a time.
MIN_FLOPS_TO_PACK = 2**24


@lru_cache(maxsize=16)  # one miss asks several times
def space(problem: Matmul, device: Device, effort: str) -> Space[Config]:
    """`quick` tries fewer of the default space's configs; `exhaustive` tries all of a wider one."""
    proposals = propose(problem, device, effort)
    return Space(proposals, rules(proposals.columns, problem, device))


def propose(problem: Matmul, device: Device, effort: str) -> Configs:
    if not is_addressable(problem):
        return Table.of(Config, ())
    wide = effort == "exhaustive"
    proposals = pointer(problem, device, wide)
    if device.has_tma and problem.precision != "fp32":
        tiles = persistent_tiles(Outline.of(problem, device, wide), device.runs_hopper_kernel)
        proposals += persistent(tiles, problem, device, wide)
    return tile_orders(proposals, problem, device, wide)


def is_addressable(problem: Matmul) -> bool:
    sizes = (problem.batch, problem.m, problem.n, problem.k)
    return max(sizes) <= MAX_EXTENT and problem.batch * problem.m * problem.n < MAX_TILES * MAX_AREA


def plain_configs(problem: Matmul, device: Device, wide: bool) -> Configs:
    """Any kernel with one program a tile can vary these."""
    tiles = pointer_tiles(Outline.of(problem, device, wide))
    c = tiles.columns
    used = c.pointer_smem_bytes(problem, device)
    alone, paired = (most_stages(c, device.smem_bytes // n - used, problem, device) for n in (1, 2))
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
    c = (configs := configs.each("kpack", (1, 2))).columns
    fits_tile = c.matrix_instr_nonkdim <= least(c.block_m, c.block_n)
    return configs.where(fits_tile & (16 * c.kpack <= c.block_k))


def rules(c: Config, problem: Matmul, device: Device) -> dict[str, Column]:
    """Say which configs obey each rule. A stored winner is checked against these too."""
    tiles, area = c.tiles(problem), c.block_m * c.block_n
    has_tma = device.has_tma and problem.precision != "fp32"
    runs_family = pick(c.family.is_specialised, has_tma and device.runs_hopper_kernel, has_tma)
    in_last_wave = c.last_wave(problem, device) * c.split + (c.tail > 0)
    can_split = (tiles <= COUNTER_COUNT) & (c.split * c.steps(problem) < 2**30)
    can_split &= tiles * c.split * area <= MAX_PARTIALS_BYTES // PARTIAL_BYTES
    return {
        "the device has this type": problem.a.dtype != "bf16" or device.has_bf16,
        "the device runs this family": c.family.by_pointer | (runs_family > 0),
        "the grid fits 32 bits": tiles < MAX_TILES,
        "the tile feeds every warp": c.warps <= most_warps(area, device.target.warp_size),
        "stages within the device's limit": (c.stages >= 2)
        & ((c.stages <= device.max_stages) | c.family.is_specialised),
        "fits shared memory": c.smem_bytes(problem, device) <= device.smem_bytes,
        "partial sums fit the workspace": can_split | ~c.family.splits_k,
        "only a family that shares tiles cuts K": c.family.shares_tiles | (c.split + c.tail == 1),
        "the last wave's slices run at once": (in_last_wave <= device.sm_count)
        | ~c.family.streams_k,
        "a slice of K outlasts its handover": (c.slice_steps(problem) > 0) | ~c.family.streams_k,
        "batch invariance": _sums_in_one_way(c, problem, device) | (not problem.batch_invariant),
    }


def _sums_in_one_way(c: Config, problem: Matmul, device: Device) -> Column:
    """Whether a config adds up K in the others' order, by instructions that round as theirs do."""
    allowed = c.sums_in_fixed_order(problem, device)
    # TMA and pointer loads each have their own way to round to TF32.
    allowed = allowed & (c.family.by_pointer | (problem.a.item_bytes == 2))
    if device.is_amd:
        return allowed & (c.matrix_instr_nonkdim == 16) & (c.kpack == 1)
    if 100 <= device.capability < 120:  # whose taller tiles go to another kind of tensor core
        return allowed & (c.block_m < 64)
    return allowed


def has_eight_bit_types(problem: Matmul, device: Device) -> bool:
    dtypes = {operand.dtype for operand in problem.operands.values()}
    if "bf16" in dtypes and not device.has_bf16:
        return False
    # Triton has no int8 product for Turing.
    return device.has_fp8 or (problem.a.dtype == "i8" and device.capability != 75)


def most_stages(c: Config, spare_bytes: Column, problem: Matmul, device: Device) -> Column:
    """This many stages fit, if so much shared memory is left beside the present ones."""
    return least(c.stages + spare_bytes // c.stage_bytes(problem), device.max_stages)


def _readable(operand: Operand, problem: Matmul, by_tma: bool) -> bool:
    """The answer is yes if wide loads can read an [M or N, K] operand where it lies."""
    if not by_tma:
        return loads_by_vector(operand)
    transposable = problem.a.item_bytes == 2  # by wgmma
    return operand.has_aligned_rows or (transposable and operand.transposed.has_aligned_rows)


def _packing(problem: Matmul, by_tma: bool) -> dict[str, Any]:
    return {
        "pack_a": int(not _readable(problem.a, problem, by_tma)),
        "pack_b": int(not _readable(problem.b.transposed, problem, by_tma)),
    }


def pointer(problem: Matmul, device: Device, wide: bool) -> Configs:
    whole, packing = plain_configs(problem, device, wide), _packing(problem, by_tma=False)
    if any(packing.values()) and problem.flops >= MIN_FLOPS_TO_PACK:
        whole += whole.having(**packing)
    return whole + split_k(whole, problem, device, residents=4 if wide else 2)


def split_k(whole: Configs, problem: Matmul, device: Device, residents: int) -> Configs:
    """The slice counts about fill the SMs once, or up to `residents` times."""
    c = whole.columns
    tiles, limit = c.tiles(problem), least(problem.k // 2 // c.block_k, 64)
    limit *= c.block_m * c.block_n <= 128 * 128
    fills = [most(least(n * device.sm_count // tiles, limit), 1) for n in range(1, residents + 1)]
    sliced = whole.each("split", [*fills, *map(power_of_two_in, fills)])
    return sliced.where(sliced.columns.split > 1).having(SPLIT_K)


def persistent(tiles: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
    c = (tiles := tiles.having(**_packing(problem, by_tma=True))).columns
    is_ragged = (problem.m % c.block_m > 0) & (problem.m > c.group_rows) & (c.swap == 0)
    tiles = tiles.each(
        "slide", [0, is_ragged & c.reads_a_along_k(problem) & ~c.family.is_plain_tma]
    )
    c = tiles.columns
    deepest = most_stages(c, device.smem_bytes - c.tma_smem_bytes(problem), problem, device)
    is_tma = c.family.is_plain_tma
    counts = range(3, device.max_stages + 1) if wide else (6,)
    configs = tiles.each("stages", [pick(is_tma, least(deepest, n), deepest) for n in counts])
    c = configs.columns
    # Two warpgroups can take turns only if an SM has a second tile.
    takes_turns = ~c.family.takes_turns | (c.tiles(problem) > device.sm_count)
    configs = configs.where(c.family.is_plain_tma | ((c.stages >= 3) & takes_turns))
    return configs + stream_k(configs.where(configs.columns.family.is_specialised), problem, device)


def stream_k(whole: Configs, problem: Matmul, device: Device) -> Configs:
    """Of the specialised configs in `whole`, those that share their tiles can stream."""
    whole = whole.where(~whole.columns.family.takes_turns).having(STREAM_K)
    c = whole.columns
    leftover, handover = c.last_wave(problem, device), c.handover_steps(problem)
    split = least(device.sm_count // leftover, MAX_STREAM_K_SLICES)
    sliced = whole.each("split", [split, split - 1, least(split, 2)])
    # A helper's tails, each with its handover, should take as long as a last slice.
    spare = device.sm_count - leftover * split
    turns = split * cdiv(leftover, most(spare, 1))
    tail = (c.steps(problem) + (split - 1 - turns) * handover) // (turns + 1)
    helped = whole.having(split=split, tail=tail).where((spare > 0) & (tail > 0))
    return sliced.where(sliced.columns.split > 1) + helped


def tile_orders(configs: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
    """Order matters once there is more than one wave."""
    c = configs.columns
    (rows, cols), is_persistent = c.grid(problem), ~c.family.by_pointer
    matters = (c.tiles(problem) > device.sm_count) & (cols > 1)
    offered = {16: is_persistent | (c.block_m * c.block_n >= 128 * 128), 4: is_persistent}
    # Walking along rows pays if neighbouring programs then cover whole rows.
    offered[1] = is_persistent & (wide | (cols <= NEIGHBOURS))
    if wide:
        offered[32] = is_persistent
    heights = [8, *(pick(matters & allowed, group_m, 8) for group_m, allowed in offered.items())]
    # Programs that share weights must be neighbours, or each takes its own from DRAM.
    heights = [pick(c.swap > 0, 1, height) for height in heights]
    return configs.each("group_m", [most(least(height, rows), c.cluster) for height in heights])
