"""A fused product has the configs of its dense one, less those that its kernels cannot run."""

from functools import lru_cache

from tilewright._core.columns import Column
from tilewright._core.device import Device
from tilewright._core.search.space import Space
from tilewright.ops._fused.families import KERNELS
from tilewright.ops._fused.problem import Fused
from tilewright.ops._gemm import space as dense
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import COOPERATIVE, PING_PONG, POINTER
from tilewright.ops._gemm.families.base import Configs


@lru_cache(maxsize=16)  # one miss asks several times
def space(problem: Fused, device: Device, effort: str) -> Space[Config]:
    """`pack_a` gives a norm a launch of its own, and `pack_b` a rotary embedding."""
    configs = dense.propose(problem.product, device, effort, (POINTER, COOPERATIVE, PING_PONG))
    c = configs.columns
    configs = configs.where((c.slide + c.pack_a + c.pack_b == 0) & KERNELS.of(c).is_worth_trying(c))
    if problem.fusion.rotates:
        c = configs.columns
        in_epilogue = configs.where(KERNELS.of(c).rotates_in_epilogue(c, problem))
        configs = _with_room_for_inbox(in_epilogue, problem, device) + configs.having(pack_b=1)
    elif problem.kept:
        configs = _with_room_for_inbox(configs, problem, device)
    if problem.norm:
        c = configs.columns
        in_loop = configs.where(KERNELS.of(c).normalises_in_loop(c, problem, device))
        configs = in_loop + configs.having(pack_a=1)
    return Space(configs, rules(configs.columns, problem, device))


def _with_room_for_inbox(configs: Configs, problem: Fused, device: Device) -> Configs:
    c = configs.columns
    return configs.having(stages=KERNELS.of(c).stages_beside_inbox(c, problem, device))


def rules(c: Config, problem: Fused, device: Device) -> dict[str, Column]:
    found = KERNELS.of(c).rules(c, problem, dense.rules(c, problem.product, device))
    if problem.fusion.is_paired:
        return found
    overhang = sum(width % c.block_n for width in problem.widths[:-1])
    return found | {"no tile spans two weights": overhang == 0}
