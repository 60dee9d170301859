"""The dense space is the common one, with more of the Hopper kernel's variants.

There are too many tiles to offer them all, so a rough cost picks those that suit a problem's sizes.
"""

from collections.abc import Iterator
from functools import cache, lru_cache

import numpy as np

from tilewright._core.columns import cdiv, least
from tilewright._core.device import Device
from tilewright._core.search.space import Space, Table
from tilewright.ops._gemm import space as common
from tilewright.ops._gemm.families import COOPERATIVE, PING_PONG, POINTER, SPLIT_K, TMA
from tilewright.ops._gemm.families.base import Configs
from tilewright.ops._gemm.kernels.arguments import COLUMN_UNIT
from tilewright.ops._gemm.outline import MIN_TILE, Outline
from tilewright.ops._gemm.problem import Matmul
from tilewright.ops._matmul.config import NARROWED_ROW_BYTES, DenseConfig
from tilewright.ops._matmul.power import is_bound_by_power
from tilewright.ops._matmul.slicing import fixed_slices

# A family, its tile's height, its warpgroups, and the widest tile whose sums fit their registers.
HEIGHTS = (
    (COOPERATIVE, 64, 1, 256),
    (COOPERATIVE, 128, 2, 256),
    (COOPERATIVE, 192, 3, 192),
    (COOPERATIVE, 256, 2, 192),
    (PING_PONG, 128, 2, 192),
)
MAX_SWAPPED_ROWS = 4096  # beyond, the rows that pad the last tile no longer matter
MAX_STAGES = 12
FEW_STAGES = 4  # a fifth is worth slower stores
# How much worse than the best a tile's rough cost may be, by whether the space is wide.
SLACK = {False: 1.1, True: 1.25}
USEFUL_SLICES = 4  # of K: adding up more takes as long as they save
CLUSTERED_AREA = 128 * 192


@lru_cache(maxsize=16)  # one miss asks several times
def space(problem: Matmul, device: Device, effort: str) -> Space[DenseConfig]:
    if device.runs_hopper_kernel and problem.a.item_bytes == 2 and common.is_addressable(problem):
        configs = _for_hopper(problem, device, wide=effort == "exhaustive")
    else:
        configs = Table(DenseConfig, common.propose(problem, device, effort).data)
    slices = fixed_slices(problem)
    if slices > 1:
        unsliced = configs.without(SPLIT_K)
        configs = unsliced + unsliced.of_family(POINTER).having(SPLIT_K, split=slices)
    return Space(configs, common.rules(configs.columns, problem, device))


def lies_as_a_layer(problem: Matmul) -> bool:
    """As in a linear layer, all is aligned, and the rows of the input and output are contiguous."""
    weights = problem.b.has_aligned_rows or problem.b.transposed.has_aligned_rows
    return weights and problem.a.has_aligned_rows and problem.out.has_whole_vectors


def _for_hopper(problem: Matmul, device: Device, wide: bool) -> Configs:
    outline = Outline.of(problem, device, wide)
    usual = [common.tiles_of(family, outline, DenseConfig) for family in (COOPERATIVE, PING_PONG)]
    tiles = (_fitted_tiles(problem, device, wide) + usual[0] + usual[1]).distinct()
    tiles += _clustered(tiles, problem, device)
    configs = Table.of(DenseConfig, ())
    for family in (COOPERATIVE, PING_PONG):
        whole = family.configs(tiles.of_family(family), problem, device, wide)
        configs += common.with_sharing(family, whole, problem, device, wide)
    configs += _deeper(configs, problem, device)
    configs += common.offered(problem, device, wide, (TMA, POINTER))
    return common.tile_orders(configs, problem, device, wide)


def _fitted_tiles(problem: Matmul, device: Device, wide: bool) -> Configs:
    c = (tiles := _all_tiles(_may_swap(problem))).columns
    swaps, (m, n), count = c.swap > 0, c.sides(problem), c.tiles(problem)
    # A step of a tile under 128 x 128 takes as long as its loads.
    step = np.maximum(c.block_m * c.block_n, 64 * (c.block_m + c.block_n))
    whole = cdiv(count, device.sm_count) * step
    streamed = np.maximum(count / device.sm_count, 1 / USEFUL_SLICES) * step
    pays = whole <= SLACK[wide] * whole.min()
    pays |= swaps & (streamed <= SLACK[wide] * streamed.min())
    unit = np.where(swaps, COLUMN_UNIT, MIN_TILE)
    is_narrowest = (c.block_n == unit) | (cdiv(n, c.block_n) * (c.block_n - unit) < n)
    is_filled = (c.block_m - 64 < m) & (c.block_k <= problem.k)
    return tiles.where(pays & is_narrowest & is_filled & c.may_narrow(problem))


def _may_swap(problem: Matmul) -> bool:
    """An addend would be read down its columns."""
    addend = any(o and o.strides[1] for o in (problem.bias, problem.residual))
    is_ragged = problem.m < MAX_SWAPPED_ROWS and problem.m % 128 > 0
    return is_ragged and lies_as_a_layer(problem) and not addend


@cache
def _all_tiles(may_swap: bool) -> Configs:
    return Table.of(DenseConfig, (tile for tile in _each_tile() if may_swap or not tile.swap))


def _each_tile() -> Iterator[DenseConfig]:
    for family, block_m, groups, widest in HEIGHTS:
        for block_n in range(COLUMN_UNIT, widest + 1, COLUMN_UNIT):
            tile = DenseConfig(family, block_m, block_n, NARROWED_ROW_BYTES // 2, 4 * groups, 2)
            if block_n % MIN_TILE == 0:
                yield tile
            if block_n % 64:  # or else it is one of those, transposed
                yield tile._replace(swap=1)


def _clustered(tiles: Configs, problem: Matmul, device: Device) -> Configs:
    """L2 merges the requests of neighbouring programs by itself, so multicast saves only energy."""
    c, pays = tiles.columns, is_bound_by_power(problem) and device.sm_count % 2 == 0
    pays &= problem.b.transposed.has_aligned_rows  # other layouts are unchecked on a GPU
    is_large = (c.block_m * c.block_n >= CLUSTERED_AREA) & (c.block_m < problem.m) & (c.swap == 0)
    return tiles.where(pays & is_large).having(cluster=2)


def _deeper(configs: Configs, problem: Matmul, device: Device) -> Configs:
    """Small stages can be many, and a large tile may trade half its store buffers for one more."""
    stages = configs.columns.stages
    c = (configs := configs.having(staging=np.where(stages <= FEW_STAGES, 1, 2))).columns
    spare_bytes = device.smem_bytes - c.smem_bytes(problem, device)
    deepest = least(stages + spare_bytes // c.stage_bytes(problem), MAX_STAGES)
    return configs.having(stages=deepest).where((deepest > stages) & (stages < c.steps(problem)))
