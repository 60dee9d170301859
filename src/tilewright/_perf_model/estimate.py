"""`estimate_matmul_time` prices someone else's GEMM."""

import math
from typing import Any

from tilewright._core.device import Device
from tilewright._core.model.price import Price
from tilewright._gpu.probe import find_card
from tilewright._perf_model import gemm


def estimate_matmul_time(
    num_warps: int,
    num_stages: int,
    A: Any = None,
    B: Any = None,
    C: Any = None,
    M: int | None = None,
    N: int | None = None,
    K: int | None = None,
    BLOCK_M: int | None = None,
    BLOCK_N: int | None = None,
    BLOCK_K: int | None = None,
    SPLIT_K: int = 1,
    debug: bool = False,
    device: str | None = None,
    **kwargs: Any,
) -> float:
    """C = A @ B takes so many milliseconds with one program a tile; infinity if it cannot fit.

    Of the tensors, only dtypes and strides are read. `debug` prints the breakdown.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    values = given.pop("kwargs") | given
    card, config = find_card(device)[0], gemm.config_of(values)
    problem = gemm.problem_of(values, gemm.sizes_of(values), card)
    if not gemm.fits(config, problem, card):
        return math.inf
    return in_milliseconds(gemm.price([config], problem, card), card, debug)


def in_milliseconds(price: Price, card: Device, debug: bool) -> float:
    if debug:
        (parts,) = price.breakdowns()
        print(
            f"{price.time_us[0]:.1f} us on {card.name}: compute {parts.compute_us:.1f}, "
            f"load {parts.load_us:.1f}, store {parts.store_us:.1f}; bound by {parts.bound}; "
            f"the GPU is {parts.fullness:.0%} full"
        )
    return float(price.time_us[0]) / 1e3
