"""A depthwise convolution has two families of its own, which use no tensor cores."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright._core.columns import Column, cdiv
from tilewright._core.device import Device
from tilewright._core.model.work import Engine, Work, resident_programs
from tilewright.ops._conv.families import DenseRules, DenseWork, OnPointer
from tilewright.ops._conv.problem import Conv
from tilewright.ops._gemm.families import Pointer
from tilewright.ops._gemm.families.by_kernel import Rules
from tilewright.ops._gemm.space import MAX_TILES

if TYPE_CHECKING:
    from tilewright.ops._conv.config import ConvConfig

MAX_STRIP_LINES = 64  # of the input; the loop over them is unrolled
DEPTHWISE_CLOCKS_PER_LOAD = 0.07  # of an element, with its conversion
DEPTHWISE_REGISTERS = 40  # beside the sums
# A sliding thread's instructions beside its multiply-adds: to move a value, and to fetch a tap.
VALUE_INSTRUCTIONS, TAP_INSTRUCTIONS = 5, 26
INSTRUCTIONS_PER_CLOCK = 3.2  # of an SM's four


class Depthwise(Pointer):
    """A thread makes a strip of outputs, and reads each of their inputs once."""

    name = kernel = "depthwise"

    def arguments(self, planner: Any) -> dict[str, Any]:
        return dict(planner.depthwise_args())


class Sliding(Pointer):
    """A thread holds one channel's filter, and moves down the image."""

    name = kernel = "sliding"

    def arguments(self, planner: Any) -> dict[str, Any]:
        return dict(planner.sliding_args())


DEPTHWISE, SLIDING = Depthwise(), Sliding()


class OnDepthwise(OnPointer):
    def rules(self, c: "ConvConfig", conv: Conv, device: Device, dense: DenseRules) -> Rules:
        is_short = c.lines(conv.upright) <= MAX_STRIP_LINES
        return _rules(c, conv, device) | {"a strip reads few lines": is_short}

    def work(self, c: "ConvConfig", conv: Conv, device: Device, dense: DenseWork) -> Work:
        """A step is one column of taps."""
        conv = conv.upright
        (n, channels, _, _), (down, across) = conv.out.shape, conv.walks
        height, width, tall, wide = down.outputs, across.outputs, down.taps, across.taps
        area, threads = (c.block_m * c.block_n).astype(float), c.warps * device.target.warp_size
        lines: Column = np.minimum(c.lines(conv), c.block_k * tall)
        items = np.ceil(n * np.ceil(height / c.block_k) * width / c.block_m) * np.ceil(
            channels / c.block_n
        )
        load_bytes = lines * area * conv.x.item_bytes
        sum_clocks = 2 * c.block_k * tall / device.fma_flops_per_clock
        registers = DEPTHWISE_REGISTERS + (c.block_k + lines / 2) * area / threads
        return _without_products(c, conv, registers, device)._replace(
            stages=2,
            items=items * conv.phases,
            steps=wide,
            last_steps=wide,
            step_math_clocks=area * (lines * DEPTHWISE_CLOCKS_PER_LOAD + sum_clocks),
            step_load_bytes=load_bytes / wide,
            step_l2_bytes=load_bytes / wide,
            tile_bytes=area * c.block_k * conv.out.item_bytes / 4,
        )


class OnSliding(OnPointer):
    def rules(self, c: "ConvConfig", conv: Conv, device: Device, dense: DenseRules) -> Rules:
        return _rules(c, conv, device)

    def work(self, c: "ConvConfig", conv: Conv, device: Device, dense: DenseWork) -> Work:
        return sliding_work(c, conv.upright, device)


def sliding_work(c: "ConvConfig", conv: Conv, device: Device) -> Work:
    """A step is one turn. Fetching the filter counts as some more."""
    tall, stride = conv.weight.shape[2], conv.stride[0]
    inputs = stride * c.reach(conv)
    instructions = c.block_k * conv.taps + VALUE_INSTRUCTIONS * (inputs + c.block_k)
    turns = cdiv(conv.out.shape[2], c.split) + (tall - 1) // stride * (c.split - 1) / c.split
    steps = turns + TAP_INSTRUCTIONS * conv.taps / instructions
    load_bytes = c.block_n * inputs * float(conv.x.item_bytes)
    registers = DEPTHWISE_REGISTERS + c.sliding_registers(conv)
    return _without_products(c, conv, registers, device)._replace(
        stages=3,
        items=cdiv(c.strips(conv), c.block_n) * c.split,
        steps=steps,
        last_steps=steps,
        step_math_clocks=c.warps * instructions / INSTRUCTIONS_PER_CLOCK,
        step_load_bytes=load_bytes,
        step_l2_bytes=load_bytes,
    )


def _rules(c: "ConvConfig", conv: Conv, device: Device) -> Rules:
    return {
        "each filter reads one channel": conv.is_depthwise,
        "the device has this type": conv.x.dtype != "bf16" or device.has_bf16,
        "the grid fits 32 bits": c.tiles(conv.implicit) < MAX_TILES,
    }


def _without_products(c: "ConvConfig", conv: Conv, registers: Column, device: Device) -> Work:
    input_bytes = float(conv.dram_bytes - conv.out.distinct_bytes)
    return Work(*[0.0] * len(Work._fields))._replace(
        engine=Engine.GROUP_MMA,
        warps=c.warps,
        resident=resident_programs(c.warps, 0, registers, device),
        row_bytes=128.0,
        wave_input_bytes=input_bytes,
        dram_input_bytes=input_bytes,
        output_bytes=float(conv.out.distinct_bytes),
    )
