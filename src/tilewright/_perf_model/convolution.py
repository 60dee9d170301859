"""`estimate_conv_time` prices someone else's convolution."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright._core.model.calibration import constants_for
from tilewright._core.model.price import Price
from tilewright._core.search.space import Table
from tilewright._gpu.probe import find_card
from tilewright._perf_model import gemm
from tilewright._perf_model.estimate import in_milliseconds
from tilewright.ops._conv.config import ConvConfig
from tilewright.ops._conv.problem import Conv, Images
from tilewright.ops._conv.work import describe

SIZES = ("BATCH", "IN_C", "IN_H", "IN_W", "KERNEL_N", "KERNEL_H", "KERNEL_W", "OUT_H", "OUT_W")


def estimate_conv_time(
    num_warps: int,
    num_stages: int,
    x: Any = None,
    BATCH: int | None = None,
    IN_C: int | None = None,
    IN_H: int | None = None,
    IN_W: int | None = None,
    KERNEL_N: int | None = None,
    KERNEL_H: int | None = None,
    KERNEL_W: int | None = None,
    OUT_H: int | None = None,
    OUT_W: int | None = None,
    BLOCK_M: int | None = None,
    BLOCK_K: int | None = None,
    BLOCK_N: int | None = None,
    debug: bool = False,
    device: str | None = None,
    **kwargs: Any,
) -> float:
    """This gives an implicit GEMM's time in milliseconds, or infinity if the config cannot fit.

    A tile is BLOCK_M output pixels by BLOCK_N of the KERNEL_N filters. Of `x`, only the dtype and
    the strides are read. `debug` prints the breakdown.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    values = given.pop("kwargs") | given
    card, config = find_card(device)[0], ConvConfig(*gemm.config_of(values))
    conv = _problem_of(values, card)
    if not gemm.fits(config, conv.implicit, card):
        return math.inf
    work = describe(Table.of(ConvConfig, [config]).columns, conv, card, is_plain=True)
    return in_milliseconds(Price(work, card, constants_for(card)), card, debug)


def _problem_of(values: Mapping[str, Any], device: Device) -> Conv:
    """Stride and padding hardly matter beyond what the sizes already say."""
    sizes = (
        gemm.positive(name, 1 if (size := gemm.find(values, name)) == 0 else size) for name in SIZES
    )
    n, c, h, w, filters, tall, wide, out_h, out_w = sizes
    if not hasattr(x := gemm.find(values, "x", "x_ptr", "input", "input_ptr"), "dtype"):
        raise ArgumentError("x must be a tensor: the model reads its dtype")
    dtype, is_last = (gemm.type_name(x.dtype), True)  # for a mock tensor, which has only a dtype
    if torch.is_tensor(x) and x.dim() == 4:
        is_last = x.stride(1) == 1 or (x.shape[1:] == (h, w, c) != (c, h, w) and x.stride(3) == 1)
    shapes = ((n, c, h, w), (filters, c, tall, wide), (n, filters, out_h, out_w))
    x, weight, out = (Images.dense(dtype, shape, is_last) for shape in shapes)
    return Conv(x, weight, out, channels_last=is_last, tf32=gemm.uses_tf32(values, dtype, device))
