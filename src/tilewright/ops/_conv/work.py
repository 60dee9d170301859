"""The model sees a convolution as a dense product whose taps share their input."""

import numpy as np

from tilewright._core.columns import Column, cdiv
from tilewright._core.device import Device
from tilewright._core.model.work import Engine, Work, resident_programs
from tilewright._core.problem import VECTOR_BYTES
from tilewright.ops._conv.config import ConvConfig
from tilewright.ops._conv.families import Sliding
from tilewright.ops._conv.packing import packing
from tilewright.ops._conv.problem import Conv
from tilewright.ops._gemm.families import Pointer
from tilewright.ops._gemm.work import describe_work

WINDOW_CLOCKS_PER_VECTOR = 0.1  # for a pointer kernel to place and mask 16 bytes of the input
CUT_ROW_BYTES = 100
DEPTHWISE_CLOCKS_PER_LOAD = 0.07  # of an element, with its conversion
DEPTHWISE_REGISTERS = 40  # beside the sums
# A sliding thread's instructions beside its multiply-adds: to move a value, and to fetch a tap.
VALUE_INSTRUCTIONS, TAP_INSTRUCTIONS = 5, 26
INSTRUCTIONS_PER_CLOCK = 3.2  # of an SM's four


def describe(c: ConvConfig, conv: Conv, device: Device, is_plain: bool = False) -> Work:
    """`is_plain` is as for the dense product."""
    if conv.plain_product and not is_plain:
        return describe_work(c, conv.plain_product[0], device)
    if conv.is_depthwise:
        pairs = zip(_sliding(c, conv, device), _depthwise(c, conv, device), strict=True)
        return Work(*(np.where(c.family.is_a(Sliding), *pair) for pair in pairs))
    work, copies = describe_work(c, conv.implicit, device, is_plain), packing(conv)
    by_pointer, item_bytes = c.family.is_a(Pointer), conv.x.item_bytes
    a_bytes = c.block_m * c.block_k * float(item_bytes)
    # How many loads stand in for one of 16 bytes.
    loads = np.where(c.pack_a, _loads_per_vector(copies.conv), _loads_per_vector(conv))
    loads = np.where(by_pointer, loads, 1)
    # TMA is as slow over a row that it has to finish with zeros as over one that is all zeros.
    depth = copies.conv.channels
    cut_share = (depth % c.block_k > 0) / np.ceil(depth / c.block_k)
    cut_rows = c.block_m + c.block_n * (not conv.folds)
    zero_bytes = ~by_pointer * (
        a_bytes * _padded_share(copies.conv) + cut_rows * cut_share * CUT_ROW_BYTES
    )
    return work._replace(
        stages=np.where(loads * 4 > VECTOR_BYTES, 1, work.stages),
        peeled_steps=0.0,
        step_math_clocks=work.step_math_clocks
        + by_pointer * loads * a_bytes / VECTOR_BYTES * WINDOW_CLOCKS_PER_VECTOR,
        step_load_bytes=work.step_load_bytes * loads,
        step_fill_bytes=work.step_fill_bytes + zero_bytes,
        step_usual_fill_bytes=work.step_usual_fill_bytes + zero_bytes,
        copy_bytes=c.pack_a * float(sum(copy.distinct_bytes for copy in copies[:2] if copy)),
    )


def _loads_per_vector(conv: Conv) -> float:
    if not (conv.x.is_aligned and conv.weight.is_aligned):
        return VECTOR_BYTES / conv.x.item_bytes
    return VECTOR_BYTES / float(np.gcd(conv.channels * conv.x.item_bytes, VECTOR_BYTES))


def _padded_share(conv: Conv) -> float:
    """This share of all the taps of all the pixels falls on padding."""
    inside = 1.0
    for axis in (0, 1):
        size, outputs, stride = conv.x.shape[2 + axis], conv.out.shape[2 + axis], conv.stride[axis]
        offsets = np.arange(conv.weight.shape[2 + axis]) * conv.dilation[axis] - conv.padding[axis]
        first, past = (np.clip(cdiv(edge - offsets, stride), 0, outputs) for edge in (0, size))
        inside *= float((past - first).mean()) / outputs
    return 1 - inside


def _depthwise(c: ConvConfig, conv: Conv, device: Device) -> Work:
    """A step is one column of taps."""
    (n, channels, height, width), (tall, wide) = conv.out.shape, conv.weight.shape[2:]
    area, threads = (c.block_m * c.block_n).astype(float), c.warps * device.target.warp_size
    lines: Column = np.minimum(c.lines(conv), c.block_k * tall)
    items = np.ceil(n * np.ceil(height / c.block_k) * width / c.block_m) * np.ceil(
        channels / c.block_n
    )
    load_bytes = lines * area * conv.x.item_bytes
    registers = DEPTHWISE_REGISTERS + (c.block_k + lines / 2) * area / threads
    return _without_products(c, conv, registers, device)._replace(
        stages=2,
        items=items,
        steps=wide,
        last_steps=wide,
        step_math_clocks=area
        * (lines * DEPTHWISE_CLOCKS_PER_LOAD + 2 * c.block_k * tall / device.fma_flops_per_clock),
        step_load_bytes=load_bytes / wide,
        step_l2_bytes=load_bytes / wide,
        tile_bytes=area * c.block_k * conv.out.item_bytes / 4,
    )


def _sliding(c: ConvConfig, conv: Conv, device: Device) -> Work:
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


def _without_products(c: ConvConfig, conv: Conv, registers: Column, device: Device) -> Work:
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
