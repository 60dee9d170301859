"""The space is the dense one, less what cannot hold a second sum or keep to the scales' blocks."""

from functools import lru_cache

from tilewright._core.columns import Column
from tilewright._core.device import Device
from tilewright._core.search.space import Space
from tilewright.ops._eight_bit.problem import EightBit
from tilewright.ops._gemm import space as dense
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.promotion import promotion_rules


@lru_cache(maxsize=16)
def space(problem: EightBit, device: Device, effort: str) -> Space[Config]:
    configs = dense.propose(problem, device, effort)
    if problem.promotes:
        c = configs.columns
        configs = configs.having(warps=c.family.warps_to_promote(c))
    return Space(configs, rules(configs.columns, problem, device))


def rules(c: Config, problem: EightBit, device: Device) -> dict[str, Column]:
    found = dense.rules(c, problem, device)
    found["the device has this type"] = dense.has_eight_bit_types(problem, device)
    return found | promotion_rules(c, problem, device)
