"""`space` lists the configs that exist for a convolution."""

from dataclasses import replace
from functools import cache, lru_cache
from itertools import product
from math import gcd
from typing import Any

from tilewright._core.columns import Column, cdiv
from tilewright._core.device import Device
from tilewright._core.problem import VECTOR_BYTES
from tilewright._core.search.buckets import power_of_two
from tilewright._core.search.space import Space, Table
from tilewright.ops._conv.config import KERNELS, ConvConfig
from tilewright.ops._conv.depthwise import DEPTHWISE, SLIDING
from tilewright.ops._conv.packing import packing
from tilewright.ops._conv.problem import Conv, Implicit
from tilewright.ops._gemm import space as dense
from tilewright.ops._gemm.families import COOPERATIVE, PING_PONG, POINTER
from tilewright.ops._gemm.families.pointer import MIN_FLOPS_TO_PACK
from tilewright.ops._gemm.outline import Outline, most_warps, shrunk

MAX_ROWS = 2**30 - 1024  # that a Divisor can divide
MAX_SLIDING_REGISTERS = 160  # addresses take the rest
THREADS_PER_SM = (256, 512, 1024, 2048)
# What TMA's im2col mode can encode, and what `_triton/im2col.py` can pack.
MAX_CORNER = {2: 127, 3: 15}  # by dimensions. It holds for a tap's offset too
MAX_STRIDE = 8
MAX_STEP, SHALLOW_ROW_BYTES = 256, 64
MAX_SIDE = 2**15 - 256


@lru_cache(maxsize=16)
def space(conv: Conv, device: Device, effort: str) -> Space[Any]:
    if conv.plain_product:
        return dense.space(conv.plain_product[0], device, effort)
    configs: Table[Any] = Table.of(ConvConfig, ())
    if not is_addressable(conv):
        return Space(configs, {})
    problem, wide = conv.implicit, effort == "exhaustive"
    if conv.is_depthwise:
        configs = _depthwise(conv.upright, device, wide)
    else:
        configs = _pointer(conv, device, wide)
        has_store = conv.phases == 1 or not conv.residual
        if COOPERATIVE.runs_on(problem, device) and fits_im2col(conv) and has_store:
            configs += _hopper(conv, device, wide)
        configs = dense.tile_orders(configs, problem, device, wide)
    return Space(configs, rules(configs.columns, conv, device))


def is_addressable(conv: Conv) -> bool:
    if not conv.few_phases:
        return False
    problem = conv.implicit
    fits_divisors = max(problem.m * problem.batch, 8 * conv.taps * conv.group_channels) <= MAX_ROWS
    return fits_divisors and dense.is_addressable(problem)


def rules(c: Any, conv: Conv, device: Device) -> dict[str, Column]:
    if conv.plain_product:
        return dense.rules(c, conv.plain_product[0], device)
    if not conv.few_phases:
        return {"a kernel's table holds the phases": False}
    return KERNELS.of(c).rules(
        c, conv, device, cache(lambda: dense.rules(c, conv.implicit, device))
    )


def one_group(problem: Implicit) -> Implicit:
    """Give the product whose tiles suit each group."""
    shape = (1, problem.m, problem.source.group_filters)
    return replace(problem, out=replace(problem.out, shape=shape))


def _needs_copies(conv: Conv) -> bool:
    return any(packing(conv)[:2])


def _pointer(conv: Conv, device: Device, wide: bool) -> Table[Any]:
    problem = conv.implicit
    whole = Table(ConvConfig, dense.plain_configs(one_group(problem), device, wide).data)
    if _needs_copies(conv):
        copying = whole.having(pack_a=1)
        whole = whole + copying if problem.flops >= MIN_FLOPS_TO_PACK else whole
    return dense.with_sharing(POINTER, whole, problem, device, wide)


def fits_im2col(conv: Conv) -> bool:
    packed = packing(conv).conv
    walks, (images, channels, *sides) = packed.walks, packed.x.shape
    limit = MAX_CORNER[len(walks)]
    fits = all(max(abs(w.padding), abs(w.last_corner), w.reach) <= limit for w in walks)
    halved = {1: [], 2: sides, 3: [images, *sides]}[len(packed.moving_walks)]  # to 16 bits each
    fits &= max([channels, *halved]) <= MAX_SIDE and max(w.stride for w in walks) <= MAX_STRIDE
    return fits and (
        conv.groups == 1 or conv.group_channels * conv.x.item_bytes % VECTOR_BYTES == 0
    )


def _hopper(conv: Conv, device: Device, wide: bool) -> Table[Any]:
    problem, packed = conv.implicit, packing(conv).conv
    outline = narrowed(Outline.of(one_group(packed.implicit), device, wide), conv)
    configs: Table[Any] = Table.of(ConvConfig, ())
    for family in (COOPERATIVE, PING_PONG):
        tiles: Table[Any] = Table.of(ConvConfig, ())
        for depth in _step_limits(packed):
            tiles += dense.tiles_of(family, outline._replace(k=depth), ConvConfig)
        tiles = tiles.having(pack_a=int(_needs_copies(conv)))
        whole = family.with_stages(tiles, problem, device, wide)
        configs += dense.with_sharing(family, whole, problem, device, wide)
    return configs


def _step_limits(conv: Conv) -> list[int]:
    """A step is of one tap. Beside the usual depth, offer a shallower one that divides it."""
    dividing = gcd(conv.group_channels, MAX_STEP)
    if conv.groups > 1:
        return [dividing]
    is_worth_it = dividing * conv.x.item_bytes == SHALLOW_ROW_BYTES and dividing < conv.channels
    return [min(power_of_two(conv.channels), MAX_STEP), *[dividing] * is_worth_it]


def narrowed(outline: Outline, conv: Conv) -> Outline:
    """Have the Hopper families offer widths such as 48, if only those fit a group."""
    return (
        outline._replace(m=min(outline.m, 128))
        if conv.group_filters % 32 and conv.groups > 1
        else outline
    )


def _depthwise(conv: Conv, device: Device, wide: bool) -> Table[Any]:
    problem, is_last = conv.implicit, conv.x.strides[1] == 1
    widths = shrunk((32, 64, 128) if is_last else (1, 4), problem.n, smallest=1)
    areas = (256, 512, 1024, 2048) if wide else (512,) if is_last else (256, 512)
    sizes = (1, 2, 4, 8) if wide else (4, 8) if is_last else (2, 4, 8)
    warps = {area: min(4, most_warps(4 * area, device.target.warp_size)) for area in areas}
    tiles = (
        ConvConfig(DEPTHWISE, area // width, width, lines, warps[area], 1, group_m=1)
        for area, width, lines in product(areas, widths, _lengths(conv.walks[0].outputs, sizes))
    )
    # With the weights copied so that channels are contiguous, they too are loaded by vector.
    configs = Table.of(ConvConfig, tiles).each("pack_b", (0, int(is_last)))
    if is_last and _can_slide(conv):
        configs += sliding(conv, device, wide)
    return configs


def _can_slide(conv: Conv) -> bool:
    """Its windows must overlap downwards, and its filter's taps be evenly spaced in memory."""
    (*_, tall, wide), (*_, line, pixel) = conv.weight.shape, conv.weight.strides
    overlaps = conv.dilation == (1, 1) and tall > conv.stride[0]
    overlaps &= conv.phases == 1 and min(walk.padding for walk in conv.walks) >= 0
    return overlaps and wide > 1 and line == wide * pixel and not conv.needs_wide_index


def sliding(
    conv: Conv, device: Device, wide: bool, kind: type[ConvConfig] = ConvConfig
) -> Table[Any]:
    """The image is cut into bands only as far as it takes to fill the card."""
    _, _, height, width = conv.out.shape
    strips, size = _lengths(width, (4, 7, 14)), device.target.warp_size
    tiles = product((2, 4, 8) if wide else (4,), strips)
    configs = Table.of(kind, (kind(SLIDING, 1, w * size, n, w, 1, 1) for w, n in tiles))
    c = configs.columns
    configs = configs.where(
        (c.sliding_registers(conv) <= MAX_SLIDING_REGISTERS) & (c.strips(conv) <= MAX_ROWS)
    )
    filling = (cdiv(n * device.sm_count, configs.columns.strips(conv)) for n in THREADS_PER_SM)
    return configs.each("split", [1, *(cdiv(height, cdiv(height, bands)) for bands in filling)])


def _lengths(extent: int, sizes: tuple[int, ...]) -> list[int]:
    """These are the longest strips that cover the outputs as evenly as those of each size would."""
    return sorted({cdiv(extent, cdiv(extent, size)) for size in sizes})
