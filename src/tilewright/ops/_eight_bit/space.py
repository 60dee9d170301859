"""The space is the dense one, less what cannot hold a second sum or keep to the scales' blocks."""

from functools import lru_cache

from tilewright._core.columns import Column, least, pick, power_of_two_in
from tilewright._core.device import Device
from tilewright._core.search.space import Space
from tilewright.ops._eight_bit.problem import EightBit
from tilewright.ops._gemm import space as dense
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.kernels.arguments import SCALE_BLOCK


@lru_cache(maxsize=16)
def space(problem: EightBit, device: Device, effort: str) -> Space[Config]:
    configs = dense.propose(problem, device, effort)
    if problem.promotes:
        c = configs.columns
        is_large = c.family.is_plain_tma & (c.block_m * c.block_n >= 128 * 128)
        configs = configs.having(warps=pick(is_large, 8, c.warps))
    c = configs.columns
    rules = dense.rules(c, problem, device) | {
        "the device has this type": dense.has_eight_bit_types(problem, device)
    }
    if problem.promotes:
        rules["two sums fit the registers"] = _holds_two_sums(c, device)
        rules["the tensor cores have work during a promotion"] = ~c.family.takes_turns
    if problem.by_block:
        rules["a piece lies in one block of N"] = c.block_n == power_of_two_in(c.block_n)
    return Space(configs, rules)


def _holds_two_sums(c: Config, device: Device) -> Column:
    """The Hopper kernel sums one piece at a time."""
    for_hopper = (c.block_n + least(power_of_two_in(c.block_n), SCALE_BLOCK)) // 2
    fits_hopper = (c.group_rows == 64) & (for_hopper <= pick(c.groups == 3, 128, 192))
    return pick(c.family.is_specialised, fits_hopper, dense.holds_two_sums(c, device))
