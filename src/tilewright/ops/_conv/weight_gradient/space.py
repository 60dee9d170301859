"""`space` lists the configs that exist for the weights' gradient."""

from functools import cache, lru_cache
from typing import Any

from tilewright._core.columns import Column
from tilewright._core.device import Device
from tilewright._core.search.space import Space, Table
from tilewright.ops._conv import space as forward
from tilewright.ops._conv.packing import packing
from tilewright.ops._conv.weight_gradient.config import WeightConfig
from tilewright.ops._conv.weight_gradient.families import KERNELS, SLICED
from tilewright.ops._conv.weight_gradient.problem import WeightGradient
from tilewright.ops._gemm import space as dense
from tilewright.ops._gemm.families import COOPERATIVE, POINTER
from tilewright.ops._gemm.families.pointer import MAX_PARTIALS_BYTES
from tilewright.ops._gemm.kernels.arguments import PARTIAL_BYTES
from tilewright.ops._gemm.outline import Outline


@lru_cache(maxsize=16)
def space(conv: WeightGradient, device: Device, effort: str) -> Space[Any]:
    configs: Table[Any] = Table.of(WeightConfig, ())
    if not forward.is_addressable(conv):
        return Space(configs, {})
    problem, wide = conv.product, effort == "exhaustive"
    if _can_slide(conv):
        configs = forward.sliding(conv, device, wide, WeightConfig)
        configs = Space(configs, rules(configs.columns, conv, device)).table
    if not configs:
        tiles = dense.plain_configs(forward.one_group(problem), device, wide)
        configs = dense.with_sharing(
            POINTER, Table(WeightConfig, tiles.data), problem, device, wide
        )
        if _suits_hopper(conv, device):
            configs += _hopper(conv, device, wide)
    return Space(configs, rules(configs.columns, conv, device))


def rules(c: WeightConfig, conv: WeightGradient, device: Device) -> dict[str, Column]:
    kernel, room_bytes = KERNELS.of(c), min(max(MAX_PARTIALS_BYTES, conv.x.distinct_bytes), 2**32)
    found = kernel.rules(c, conv, device, cache(lambda: dense.rules(c, conv.product, device)))
    return found | {
        "the device has this type": conv.x.dtype != "bf16" or device.has_bf16,
        "its slices fit the workspace": kernel.partial_sums(c, conv) * PARTIAL_BYTES <= room_bytes,
    }


def _can_slide(conv: WeightGradient) -> bool:
    is_last = conv.x.strides[1] == conv.out.strides[1] == 1
    return conv.is_depthwise and is_last and conv.dilation == (1, 1) and not conv.needs_wide_index


def _suits_hopper(conv: WeightGradient, device: Device) -> bool:
    """Both operands lie across K, which wgmma allows only for 16 bits."""
    is_transposable = conv.x.item_bytes == 2
    return (
        is_transposable and COOPERATIVE.runs_on(conv.product, device) and forward.fits_im2col(conv)
    )


def _hopper(conv: WeightGradient, device: Device, wide: bool) -> Table[Any]:
    problem, packed = conv.product, packing(conv)
    outline = Outline.of(forward.one_group(problem), device, wide)
    outline = outline._replace(m=min(packed.conv.taps * conv.padded_channels, 256))
    tiles = dense.tiles_of(COOPERATIVE, forward.narrowed(outline, conv), WeightConfig)
    tiles = tiles.having(pack_a=int(packed.x is not None), pack_b=int(conv.out_copy is not None))
    whole = COOPERATIVE.with_stages(tiles, problem, device, wide)
    sliced = SLICED.sharing(whole, problem, device, wide)
    return sliced + dense.with_sharing(COOPERATIVE, whole, problem, device, wide)
