"""A grouped product's configs never share a tile: there are many tiles, of unknown cost."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from tilewright._core.columns import Column, cdiv, least
from tilewright._core.device import Device
from tilewright._core.search.space import Space, Table
from tilewright.ops._gemm import space as dense
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import COOPERATIVE, PING_PONG
from tilewright.ops._gemm.families.pointer import MIN_FLOPS_TO_PACK
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK
from tilewright.ops._gemm.outline import MIN_TILE, Outline
from tilewright.ops._gemm.problem import Matmul
from tilewright.ops._gemm.promotion import promotion_rules
from tilewright.ops._grouped.families import KERNELS
from tilewright.ops._grouped.problem import Grouped

ROOM = 2  # tiles are offered for groups of up to this many times the mean size
MIN_WIDTH = 64


@lru_cache(maxsize=16)
def space(problem: Grouped, device: Device, effort: str) -> Space[Config]:
    roomy, wide = _roomy(problem), effort == "exhaustive"
    configs = Table.of(Config, ())
    if dense.is_addressable(problem):
        configs = _pointer(roomy, problem, device, wide)
        if device.runs_hopper_kernel and _suits_tma(problem):
            configs += _hopper(roomy, problem, device, wide).having(**_packing(problem))
    if problem.along_k and problem.alignment:
        depth = least(configs.columns.block_k, problem.alignment & -problem.alignment)
        configs = configs.having(block_k=depth).distinct()
    if problem.by_block:
        configs = configs.having(block_k=least(configs.columns.block_k, SCALE_BLOCK)).distinct()
    c = configs.columns
    # Some group may be tall, whatever the mean is.
    rows = cdiv(problem.m, c.block_m)
    configs = configs.each("group_m", [least(8, rows), least(KERNELS.of(c).tallest_band, rows)])
    return Space(configs, rules(configs.columns, problem, device))


def rules(c: Config, problem: Grouped, device: Device) -> dict[str, Column]:
    found = dense.rules(c, problem.typical, device)
    found["the grid fits 32 bits"] = most_tiles(c, problem) < dense.MAX_TILES
    if problem.has_bytes:
        found["the device has this type"] = dense.has_eight_bit_types(problem, device)
    found |= promotion_rules(c, problem, device)
    if problem.alignment and not problem.along_k:
        found["the M tile divides the alignment"] = problem.alignment % c.block_m == 0
    return found


def most_tiles(c: Config, problem: Grouped) -> int:
    """With offsets, each group may end in a tile of its own."""
    ragged = 0 if problem.along_k or problem.alignment else min(problem.groups, problem.m)
    return c.tiles(problem) + ragged * cdiv(problem.n, c.block_n)  # type: ignore[no-any-return]


def _roomy(problem: Grouped) -> Matmul:
    typical = problem.typical
    size = min(ROOM * cdiv(problem.rows, problem.groups), problem.rows)
    batch, m, k = typical.a.shape
    m, k = (m, size) if problem.along_k else (size, k)
    if problem.alignment and not problem.along_k:
        m = min(m, problem.alignment)
    a = replace(typical.a, shape=(batch, m, k))
    return replace(typical, a=a, out=replace(typical.out, shape=(batch, m, problem.n)))


def _suits_tma(problem: Grouped) -> bool:
    """wgmma transposes only 16-bit weights, and cp.async copies nothing under 32 bits."""
    is_k_major_bytes = problem.a.item_bytes == 1 and problem.b.transposed.has_aligned_rows
    scales = (problem.scale_a, problem.scale_b) if problem.by_block else ()
    return (
        (problem.a.item_bytes == 2 or is_k_major_bytes)
        and all(scale and scale.dtype == "fp32" for scale in scales)
        and not problem.gathered
        and problem.out.has_whole_vectors
    )


def _packing(problem: Grouped) -> dict[str, Any]:
    """A group may start anywhere, so wide loads cannot run along the axis that is split."""
    a, b = problem.a, problem.b
    if problem.along_k:
        fit = (a.transposed.has_aligned_rows, b.has_aligned_rows)
    else:
        fit = (a.has_aligned_rows, b.has_aligned_rows or b.transposed.has_aligned_rows)
    return {"pack_a": int(not fit[0]), "pack_b": int(not fit[1])}


def _pointer(roomy: Matmul, problem: Grouped, device: Device, wide: bool) -> Table[Config]:
    configs, packing = dense.plain_configs(roomy, device, wide), _packing(problem)
    if not any(packing.values()) or problem.flops < MIN_FLOPS_TO_PACK:
        return configs
    # Along K, the copies are small beside the output.
    return configs.having(**packing) if problem.along_k else configs + configs.having(**packing)


def _hopper(roomy: Matmul, problem: Grouped, device: Device, wide: bool) -> Table[Config]:
    outline = Outline.of(roomy, device, wide)
    tiles = dense.tiles_of(COOPERATIVE, outline) + dense.tiles_of(PING_PONG, outline)
    c = tiles.columns
    is_wide = (c.block_n >= min(MIN_WIDTH, roomy.n)) & (c.block_n % MIN_WIDTH == 0)
    tiles = tiles.where(is_wide | (roomy.n <= MIN_WIDTH) | wide)
    if problem.along_k:  # a group's last step is filled up with zeros, which is slow
        depth = tiles.columns.block_k
        tiles = tiles.each("block_k", [least(depth, 64), least(depth, 2 * MIN_TILE)]).distinct()
    if problem.by_block:
        tiles = tiles.having(block_k=least(tiles.columns.block_k, SCALE_BLOCK))
    # The count of tiles is not known, so ping-pong is offered wherever the other is.
    return COOPERATIVE.with_stages(tiles, roomy, device, wide)
