"""A fused product has the configs of its dense one, less those that its kernels cannot run."""

from functools import lru_cache

from tilewright._core.columns import Column, least, pick
from tilewright._core.device import Device
from tilewright._core.search.space import Space
from tilewright.ops._fused.problem import BIASES, Fused
from tilewright.ops._gemm import space as dense
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families import COOPERATIVE, PING_PONG, POINTER, Hopper, Pointer
from tilewright.ops._gemm.families.base import Configs
from tilewright.ops._gemm.families.pointer import MIN_ASYNC_BYTES

MAX_NORM_ROWS = 64  # of a tile with the norm in its main loop
MIN_CHUNK = 16  # columns that the Hopper kernel stores at a time


@lru_cache(maxsize=16)  # one miss asks several times
def space(problem: Fused, device: Device, effort: str) -> Space[Config]:
    """`pack_a` gives a norm a launch of its own, and `pack_b` a rotary embedding."""
    configs = dense.propose(problem.product, device, effort, (POINTER, COOPERATIVE, PING_PONG))
    c = configs.columns
    # Timed briefly, a 256x128 tile ties with a 128x256 one. At the power limit it loses 3 to 5%.
    is_tall = c.family.is_a(Hopper) & (c.block_m > 128) & (c.group_rows > 64)
    configs = configs.where((c.slide + c.pack_a + c.pack_b == 0) & ~is_tall)
    if problem.fusion.rotates:
        in_epilogue = configs.where(_rotation_suits_epilogue(configs.columns, problem))
        configs = _with_room_for_inbox(in_epilogue, problem, device) + configs.having(pack_b=1)
    elif problem.kept:
        configs = _with_room_for_inbox(configs, problem, device)
    if problem.norm:
        in_loop = configs.where(_norm_suits_loop(configs.columns, problem, device))
        configs = in_loop + configs.having(pack_a=1)
    return Space(configs, rules(configs.columns, problem, device))


def _with_room_for_inbox(configs: Configs, problem: Fused, device: Device) -> Configs:
    c, product = configs.columns, problem.product
    inbox_bytes = len(problem.kept) * c.groups * c.group_rows * c.chunk(product) * 2
    spare_bytes = device.smem_bytes - inbox_bytes - c.smem_bytes(product, device)
    stages = least(c.stages, c.most_stages(spare_bytes, product, device))
    return configs.having(stages=pick(c.family.is_a(Pointer), c.stages, stages))


def _rotation_suits_epilogue(c: Config, problem: Fused) -> Column:
    """A tile must hold whole heads, and a chunk only columns that are turned alike."""
    has_heads = (c.block_n % problem.head_size == 0) & (problem.rotary_run % MIN_CHUNK == 0)
    norms = {norm and norm.dtype for norm in (problem.head_norm0, problem.head_norm1)}
    return c.family.is_a(Hopper) & has_heads & (len(norms) == 1)


def _norm_suits_loop(c: Config, problem: Fused, device: Device) -> Column:
    """The input times the norm's weight is not yet normalised, and so could overflow fp16."""
    threads, k = c.warps * device.target.warp_size, problem.product.k
    is_pipelined = c.block_k * problem.a.item_bytes >= MIN_ASYNC_BYTES * threads
    suits = (
        c.family.is_a(Pointer) & (c.block_m <= MAX_NORM_ROWS) & (is_pipelined | (c.block_k >= k))
    )
    return suits & (problem.a.dtype != "fp16")


def rules(c: Config, problem: Fused, device: Device) -> dict[str, Column]:
    found = dense.rules(c, problem.product, device)
    found["TMA can reach every operand"] = c.family.is_a(Pointer) | _suits_tma(problem)
    if problem.batch_invariant and problem.operands.keys() & BIASES:  # Hopper's adds them first
        found["batch invariance"] &= c.family.is_a(Pointer)
    if problem.fusion.is_paired:
        halves = (c.block_n & (c.block_n - 1) == 0) & (c.block_n >= 2 * MIN_CHUNK)
        return found | {"the tile has two equal halves": c.family.is_a(Pointer) | halves}
    overhang = sum(width % c.block_n for width in problem.widths[:-1])
    return found | {"no tile spans two weights": overhang == 0}


def _suits_tma(problem: Fused) -> bool:
    along_k = all(weight.transposed.has_aligned_rows for weight in problem.weights)
    along_n = all(weight.has_aligned_rows for weight in problem.weights)
    stores = all(out.has_whole_vectors for out in problem.outputs)
    loads = (along_k or along_n) and all(kept.has_aligned_rows for kept in problem.kept.values())
    return problem.a.item_bytes == 2 and loads and stores
