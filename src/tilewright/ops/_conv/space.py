"""`space` lists the configs that exist for a convolution."""

from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

from tilewright._core.columns import Column, cdiv
from tilewright._core.device import Device
from tilewright._core.search.space import Space, Table
from tilewright.ops._conv.config import ConvConfig
from tilewright.ops._conv.families import DEPTHWISE, SLIDING, Sliding
from tilewright.ops._conv.packing import packing
from tilewright.ops._conv.problem import Conv
from tilewright.ops._gemm import space as dense
from tilewright.ops._gemm.families import COOPERATIVE, PING_PONG, POINTER
from tilewright.ops._gemm.families.pointer import MIN_FLOPS_TO_PACK
from tilewright.ops._gemm.outline import Outline, most_warps, shrunk

MAX_ROWS = 2**30 - 1024  # that a Divisor can divide
MAX_STRIP_LINES = 64  # of the input; the loop over them is unrolled
MAX_SLIDING_REGISTERS = 160  # addresses take the rest
THREADS_PER_SM = (256, 512, 1024, 2048)
# What TMA's im2col mode can encode, and what `_triton/im2col.py` can pack.
MAX_CORNER = 127
MAX_TAP_OFFSET = 120
MAX_STRIDE = 8
MAX_SIDE = 2**15 - 256


@lru_cache(maxsize=16)
def space(conv: Conv, device: Device, effort: str) -> Space[Any]:
    if conv.plain_product:
        return dense.space(conv.plain_product[0], device, effort)
    problem, wide = conv.implicit, effort == "exhaustive"
    configs: Table[Any] = Table.of(ConvConfig, ())
    is_addressable = max(problem.m, 8 * problem.k) <= MAX_ROWS and dense.is_addressable(problem)
    if conv.is_transposed or not is_addressable:
        return Space(configs, {})
    if conv.is_depthwise:
        configs = _depthwise(conv, device, wide)
    elif conv.groups == 1:
        configs = _pointer(conv, device, wide)
        if COOPERATIVE.runs_on(problem, device) and _fits_im2col(conv):
            configs += _hopper(conv, device, wide)
        configs = dense.tile_orders(configs, problem, device, wide)
    return Space(configs, rules(configs.columns, conv, device))


def rules(c: Any, conv: Conv, device: Device) -> dict[str, Column]:
    if conv.plain_product:
        return dense.rules(c, conv.plain_product[0], device)
    if not conv.is_depthwise:
        return dense.rules(c, conv.implicit, device)
    return {
        "the device has this type": conv.x.dtype != "bf16" or device.has_bf16,
        "a strip reads few lines": c.family.is_a(Sliding) | (c.lines(conv) <= MAX_STRIP_LINES),
        "the grid fits 32 bits": c.tiles(conv.implicit) < dense.MAX_TILES,
    }


def _needs_copies(conv: Conv) -> bool:
    return any(packing(conv)[:2])


def _pointer(conv: Conv, device: Device, wide: bool) -> Table[Any]:
    problem = conv.implicit
    whole = Table(ConvConfig, dense.plain_configs(problem, device, wide).data)
    if _needs_copies(conv):
        copying = whole.having(pack_a=1)
        whole = whole + copying if problem.flops >= MIN_FLOPS_TO_PACK else whole
    return dense.with_sharing(POINTER, whole, problem, device, wide)


def _fits_im2col(conv: Conv) -> bool:
    packed = packing(conv).conv
    offsets = [
        (taps - 1) * d for taps, d in zip(packed.weight.shape[2:], packed.dilation, strict=True)
    ]
    fits = max(packed.padding) <= MAX_CORNER and max(offsets) <= MAX_TAP_OFFSET
    return fits and max(packed.stride) <= MAX_STRIDE and max(packed.x.shape[1:]) <= MAX_SIDE


def _hopper(conv: Conv, device: Device, wide: bool) -> Table[Any]:
    problem, packed = conv.implicit, packing(conv).conv
    one_tap = replace(packed.implicit, a=replace(problem.a, shape=(1, problem.m, packed.channels)))
    outline, configs = Outline.of(one_tap, device, wide), Table.of(ConvConfig, ())
    for family in (COOPERATIVE, PING_PONG):
        tiles = dense.tiles_of(family, outline, ConvConfig).having(pack_a=int(_needs_copies(conv)))
        whole = family.with_stages(tiles, problem, device, wide)
        configs += dense.with_sharing(family, whole, problem, device, wide)
    return configs


def _depthwise(conv: Conv, device: Device, wide: bool) -> Table[Any]:
    problem, is_last = conv.implicit, conv.x.strides[1] == 1
    widths = shrunk((32, 64, 128) if is_last else (1, 4), problem.n, smallest=1)
    areas = (256, 512, 1024, 2048) if wide else (512,) if is_last else (256, 512)
    sizes = (1, 2, 4, 8) if wide else (4, 8) if is_last else (2, 4, 8)
    warps = {area: min(4, most_warps(4 * area, device.target.warp_size)) for area in areas}
    tiles = (
        ConvConfig(DEPTHWISE, area // width, width, lines, warps[area], 1, group_m=1)
        for area, width, lines in product(areas, widths, _lengths(conv.out.shape[2], sizes))
    )
    # With the weights copied so that channels are contiguous, they too are loaded by vector.
    configs = Table.of(ConvConfig, tiles).each("pack_b", (0, int(is_last)))
    if is_last and _can_slide(conv):
        configs += _sliding(conv, device, wide)
    return configs


def _can_slide(conv: Conv) -> bool:
    """Its windows must overlap downwards, and its filter's taps be evenly spaced in memory."""
    (*_, tall, wide), (*_, line, pixel) = conv.weight.shape, conv.weight.strides
    overlaps = conv.dilation == (1, 1) and tall > conv.stride[0]
    return overlaps and wide > 1 and line == wide * pixel and not conv.needs_wide_index


def _sliding(conv: Conv, device: Device, wide: bool) -> Table[Any]:
    """The image is cut into bands only as far as it takes to fill the card."""
    _, _, height, width = conv.out.shape
    strips, size = _lengths(width, (4, 7, 14)), device.target.warp_size
    tiles = product((2, 4, 8) if wide else (4,), strips)
    configs = Table.of(ConvConfig, (ConvConfig(SLIDING, 1, w * size, n, w, 1, 1) for w, n in tiles))
    c = configs.columns
    configs = configs.where(
        (c.sliding_registers(conv) <= MAX_SLIDING_REGISTERS) & (c.strips(conv) <= MAX_ROWS)
    )
    filling = (cdiv(n * device.sm_count, configs.columns.strips(conv)) for n in THREADS_PER_SM)
    return configs.each("split", [1, *(cdiv(height, cdiv(height, bands)) for bands in filling)])


def _lengths(extent: int, sizes: tuple[int, ...]) -> list[int]:
    """These are the longest strips that cover the outputs as evenly as those of each size would."""
    return sorted({cdiv(extent, cdiv(extent, size)) for size in sizes})
