"""`matmul_configs` offers our pointer kernel's tiles to anyone's GEMM."""

import math
from collections.abc import Callable
from numbers import Real
from types import SimpleNamespace
from typing import Any

import triton

from tilewright._core import settings
from tilewright._core.columns import least, most, power_of_two_in
from tilewright._core.errors import ArgumentError
from tilewright._core.search.space import Table
from tilewright._gpu.probe import find_card
from tilewright._perf_model import gemm
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.outline import MIN_TILE, most_warps
from tilewright.ops._gemm.space import plain_configs

QUICK_COUNT = 8


def matmul_configs(
    m: int,
    n: int,
    k: int,
    dtype: Any,
    device: str | None = None,
    *,
    effort: str = "default",
    scale: float = 1,
    exclude: Callable[[int, int, int], bool] | None = None,
    limit: int | None = None,
) -> list[triton.Config]:
    """These configs of BLOCK_M, BLOCK_N and BLOCK_K suit the problem and the card, best first.

    effort: "quick" gives the first 8 of "default", and "exhaustive" a wider space.
    scale: multiplies the block sizes, as 0.5 does for a kernel that holds two tiles.
    exclude: takes the three block sizes, and says whether to leave them out.
    limit: at most this many.
    """
    sizes = [gemm.positive(name, size) for name, size in zip("mnk", (m, n, k), strict=True)]
    _check(effort, scale, exclude, limit)
    card = find_card(device)[0]
    problem = gemm.problem_of({"A": SimpleNamespace(dtype=dtype)}, sizes, card)
    tiles = plain_configs(problem, card, wide=effort == "exhaustive")
    if scale != 1:
        tiles = _scaled(tiles, scale, sizes, depth_floor=32 // problem.a.item_bytes)
        c = tiles.columns
        tiles = tiles.having(
            warps=least(c.warps, most_warps(c.block_m * c.block_n, card.target.warp_size))
        )
    tiles = tiles.where(tiles.columns.smem_bytes(problem, card) <= card.smem_bytes)
    configs = [c for c in dict.fromkeys(tiles.rows()) if not (exclude and exclude(*c[1:4]))]
    order = gemm.price(configs, problem, card).time_us.argsort(kind="stable")
    count = QUICK_COUNT if effort == "quick" else None
    return [_for_triton(configs[index]) for index in order[:count][:limit]]


def _check(effort: Any, scale: Any, exclude: Any, limit: Any) -> None:
    if effort not in settings.EFFORTS:
        raise ArgumentError(f"effort must be one of {', '.join(settings.EFFORTS)}, not {effort!r}")
    if not (isinstance(scale, Real) and 0 < float(scale) < math.inf):
        raise ArgumentError(f"scale must be a positive number, not {scale!r}")
    if exclude is not None and not callable(exclude):
        raise ArgumentError(f"exclude must be a function of three block sizes, not {exclude!r}")
    if limit is not None:
        gemm.positive("limit", limit)


def _scaled(
    tiles: Table[Config], scale: float, sizes: list[int], depth_floor: int
) -> Table[Config]:
    floors = (MIN_TILE, MIN_TILE, max(MIN_TILE, depth_floor))
    for name, size, floor in zip(("block_m", "block_n", "block_k"), sizes, floors, strict=True):
        covering = least(getattr(tiles.columns, name) * float(scale), 2 * size - 1)
        tiles = tiles.having(None, **{name: power_of_two_in(most(covering, floor))})
    return tiles


def _for_triton(c: Config) -> triton.Config:
    kwargs = {"BLOCK_M": c.block_m, "BLOCK_N": c.block_n, "BLOCK_K": c.block_k}
    if c.kpack:
        kwargs |= {"matrix_instr_nonkdim": c.matrix_instr_nonkdim, "kpack": c.kpack}
    return triton.Config(kwargs, num_warps=c.warps, num_stages=c.stages)
