"""A space has the configs that each family offers for a problem, less those that break a rule."""

from collections.abc import Iterable
from functools import lru_cache

from tilewright._core.columns import Column, least, most, pick
from tilewright._core.device import Device
from tilewright._core.search.space import Space, Table
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import (
    COOPERATIVE,
    PING_PONG,
    POINTER,
    SPLIT_K,
    STREAM_K,
    TMA,
    Family,
)
from tilewright.ops._gemm.families.base import Configs
from tilewright.ops._gemm.outline import MAX_AREA, Outline, most_warps
from tilewright.ops._gemm.problem import Matmul

MAX_EXTENT = 2**31 - 1024
MAX_TILES = 2**30
USUAL_GROUP_M, OTHER_GROUP_MS = 8, (1, 4, 16, 32)
# Each family that has tiles of its own, with the one that adds slices of K to its configs.
SHARED_BY: dict[Family, Family | None] = {
    POINTER: SPLIT_K,
    TMA: None,
    COOPERATIVE: STREAM_K,
    PING_PONG: None,
}


@lru_cache(maxsize=16)  # one miss asks several times
def space(problem: Matmul, device: Device, effort: str) -> Space[Config]:
    """`quick` tries fewer of the default space's configs; `exhaustive` tries all of a wider one."""
    proposals = propose(problem, device, effort)
    return Space(proposals, rules(proposals.columns, problem, device))


def propose(
    problem: Matmul, device: Device, effort: str, families: Iterable[Family] = SHARED_BY
) -> Configs:
    if not is_addressable(problem):
        return Table.of(Config, ())
    wide = effort == "exhaustive"
    return tile_orders(offered(problem, device, wide, families), problem, device, wide)


def offered(problem: Matmul, device: Device, wide: bool, families: Iterable[Family]) -> Configs:
    """List the configs of those families that can run here, in the usual order of tiles."""
    configs, outline = Table.of(Config, ()), Outline.of(problem, device, wide)
    for family in families:
        if family.runs_on(problem, device):
            whole = family.configs(tiles_of(family, outline), problem, device, wide)
            configs += with_sharing(family, whole, problem, device, wide)
    return configs


def is_addressable(problem: Matmul) -> bool:
    sizes = (problem.batch, problem.m, problem.n, problem.k)
    return max(sizes) <= MAX_EXTENT and problem.batch * problem.m * problem.n < MAX_TILES * MAX_AREA


@lru_cache(maxsize=1024)
def tiles_of(family: Family, outline: Outline, kind: type[Config] = Config) -> Configs:
    return Table.of(kind, (kind(family, *tile, stages=2) for tile in family.tiles(outline)))


def plain_configs(problem: Matmul, device: Device, wide: bool) -> Configs:
    """List those that any kernel with one program a tile can run."""
    tiles = tiles_of(POINTER, Outline.of(problem, device, wide))
    return POINTER.with_stages(tiles, problem, device, wide)


def with_sharing(
    family: Family, whole: Configs, problem: Matmul, device: Device, wide: bool
) -> Configs:
    """Add to a family's configs those that share its tiles out along K."""
    sharer = SHARED_BY[family]
    return whole + sharer.sharing(whole, problem, device, wide) if sharer else whole


def rules(c: Config, problem: Matmul, device: Device) -> dict[str, Column]:
    """Say which configs obey each rule. A stored winner is checked against these too."""
    feeds_warps = c.warps <= most_warps(c.block_m * c.block_n, device.target.warp_size)
    found = {
        "the device has this type": problem.a.dtype != "bf16" or device.has_bf16,
        "the device runs this family": c.family.runs_on(problem, device),
        "the grid fits 32 bits": c.tiles(problem) < MAX_TILES,
        "the tile feeds every warp": feeds_warps,
        **c.family.rules(c, problem, device),
        "fits shared memory": c.smem_bytes(problem, device) <= device.smem_bytes,
    }
    if problem.batch_invariant:
        found["batch invariance"] = _sums_in_one_way(c, problem, device)
    return found


def _sums_in_one_way(c: Config, problem: Matmul, device: Device) -> Column:
    """Whether a config adds up K in the others' order, by instructions that round as theirs do."""
    allowed = c.sums_in_fixed_order(problem, device)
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


def tile_orders(configs: Configs, problem: Matmul, device: Device, wide: bool) -> Configs:
    """Order matters once there is more than one wave."""
    c = configs.columns
    rows, cols = c.grid(problem)
    matters = (c.tiles(problem) > device.sm_count) & (cols > 1)
    heights = [USUAL_GROUP_M]
    for height in OTHER_GROUP_MS:
        is_offered = matters & c.family.walks(c, cols, height, wide)
        heights.append(pick(is_offered, height, USUAL_GROUP_M))
    # Programs that share weights must be neighbours, or each takes its own from DRAM.
    heights = [pick(c.swap > 0, 1, height) for height in heights]
    return configs.each("group_m", [most(least(height, rows), c.cluster) for height in heights])
