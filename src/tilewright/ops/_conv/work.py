"""The model sees a convolution as a dense product whose taps share their input."""

import numpy as np

from tilewright._core.columns import Column, cdiv
from tilewright._core.device import Device
from tilewright._core.model.price import roofline_us
from tilewright._core.model.work import Engine, Work, resident_programs
from tilewright._core.problem import VECTOR_BYTES
from tilewright._core.trial import Candidate
from tilewright.ops._conv.config import ConvConfig
from tilewright.ops._conv.families import Sliding
from tilewright.ops._conv.packing import lies_along_filters, packing
from tilewright.ops._conv.problem import Conv
from tilewright.ops._gemm.families import Pointer
from tilewright.ops._gemm.work import VENDOR_START_US, describe_work

WINDOW_CLOCKS_PER_VECTOR = 0.1  # for a pointer kernel to place and mask 16 bytes of the input
CUT_ROW_BYTES = 100
DEPTHWISE_CLOCKS_PER_LOAD = 0.07  # of an element, with its conversion
DEPTHWISE_REGISTERS = 40  # beside the sums
# A sliding thread's instructions beside its multiply-adds: to move a value, and to fetch a tap.
VALUE_INSTRUCTIONS, TAP_INSTRUCTIONS = 5, 26
INSTRUCTIONS_PER_CLOCK = 3.2  # of an SM's four
# cuDNN's time against the roofline, channels-last. Our kernels win a close call.
VENDOR_SLOWDOWN = 1.6
STEM_SLOWDOWN = 5
DEPTHWISE_SLOWDOWN = 4  # against the time of the sums alone
CONVERSION_PASSES = 3  # over the input and the output, for the other layout


def vendor_times_us(
    conv: Conv, device: Device, candidates: list[Candidate], epilogue_steps: int = 0
) -> dict[Candidate, float]:
    """Guess the times of PyTorch's candidates, which make a pass for each step of an epilogue."""
    floor_us = roofline_us(conv.flops, conv.dram_bytes, conv.precision, device)
    time_us = VENDOR_START_US + floor_us * (STEM_SLOWDOWN if conv.channels % 8 else VENDOR_SLOWDOWN)
    if conv.is_depthwise:  # which has no use for the tensor cores
        sums_us = conv.flops / device.peak_flops_per_us("fp32")
        time_us = max(time_us, VENDOR_START_US + DEPTHWISE_SLOWDOWN * sums_us)
    time_us += 2 * epilogue_steps * conv.out.distinct_bytes / device.dram_bytes_per_us
    converting_us = CONVERSION_PASSES * conv.dram_bytes / device.dram_bytes_per_us
    time_us += converting_us * (not conv.channels_last)
    return {candidate: time_us + converting_us * len(candidate.params) for candidate in candidates}


def describe(c: ConvConfig, conv: Conv, device: Device, is_plain: bool = False) -> Work:
    """`is_plain` is as for the dense product."""
    if conv.plain_product and not is_plain:
        return describe_work(c, conv.plain_product[0], device)
    if conv.is_depthwise:
        conv = conv.upright
        pairs = zip(sliding(c, conv, device), _depthwise(c, conv, device), strict=True)
        return Work(*(np.where(c.family.is_a(Sliding), *pair) for pair in pairs))
    work, copies = describe_work(c, conv.implicit, device, is_plain), packing(conv)
    by_pointer, item_bytes = c.family.is_a(Pointer), conv.x.item_bytes
    a_bytes = c.block_m * c.block_k * float(item_bytes)
    # How many loads stand in for one of 16 bytes.
    loads = np.where(c.pack_a, _loads_per_vector(copies.conv), _loads_per_vector(conv))
    loads = np.where(by_pointer, loads, 1)
    # TMA is as slow over a row that it has to finish with zeros as over one that is all zeros.
    depth = copies.conv.group_channels
    cut_share = (depth % c.block_k > 0) / np.ceil(depth / c.block_k)
    cut_rows = c.block_m + c.block_n * (not conv.folds)
    zero_bytes = ~by_pointer * (
        a_bytes * _padded_share(copies.conv) + cut_rows * cut_share * CUT_ROW_BYTES
    )
    return through_windows(work, c, conv, loads)._replace(
        step_fill_bytes=work.step_fill_bytes + zero_bytes,
        step_usual_fill_bytes=work.step_usual_fill_bytes + zero_bytes,
        copy_bytes=c.pack_a * float(sum(copy.distinct_bytes for copy in copies[:2] if copy)),
    )


def through_windows(work: Work, c: ConvConfig, conv: Conv, loads: Column) -> Work:
    """Add the cost of finding the input's places, with so many `loads` for each 16 bytes."""
    a_bytes = c.block_m * c.block_k * float(conv.x.item_bytes)
    placing_clocks = loads * a_bytes / VECTOR_BYTES * WINDOW_CLOCKS_PER_VECTOR
    return work._replace(
        stages=np.where(loads * 4 > VECTOR_BYTES, 1, work.stages),
        peeled_steps=0.0,
        step_math_clocks=work.step_math_clocks + c.family.is_a(Pointer) * placing_clocks,
        step_load_bytes=work.step_load_bytes * loads,
        # The tiles of different groups share no input.
        step_l2_bytes=np.maximum(work.step_l2_bytes, a_bytes * (conv.groups > 1)),
    )


def _loads_per_vector(conv: Conv) -> float:
    if not (conv.x.is_aligned and (conv.filters.is_aligned or lies_along_filters(conv))):
        return VECTOR_BYTES / conv.x.item_bytes
    return VECTOR_BYTES / float(np.gcd(conv.group_channels * conv.x.item_bytes, VECTOR_BYTES))


def _padded_share(conv: Conv) -> float:
    """This share of all the taps of all the pixels falls on padding."""
    inside = 1.0
    for size, outputs, taps, stride, padding, dilation, *_ in conv.walks:
        offsets = np.arange(taps) * dilation - padding
        first, past = (np.clip(cdiv(edge - offsets, stride), 0, outputs) for edge in (0, size))
        inside *= float((past - first).mean()) / outputs
    return 1 - inside


def _depthwise(c: ConvConfig, conv: Conv, device: Device) -> Work:
    """A step is one column of taps."""
    (n, channels, _, _), (down, across) = conv.out.shape, conv.walks
    height, width, tall, wide = down.outputs, across.outputs, down.taps, across.taps
    area, threads = (c.block_m * c.block_n).astype(float), c.warps * device.target.warp_size
    lines: Column = np.minimum(c.lines(conv), c.block_k * tall)
    items = np.ceil(n * np.ceil(height / c.block_k) * width / c.block_m) * np.ceil(
        channels / c.block_n
    )
    load_bytes = lines * area * conv.x.item_bytes
    registers = DEPTHWISE_REGISTERS + (c.block_k + lines / 2) * area / threads
    return _without_products(c, conv, registers, device)._replace(
        stages=2,
        items=items * conv.phases,
        steps=wide,
        last_steps=wide,
        step_math_clocks=area
        * (lines * DEPTHWISE_CLOCKS_PER_LOAD + 2 * c.block_k * tall / device.fma_flops_per_clock),
        step_load_bytes=load_bytes / wide,
        step_l2_bytes=load_bytes / wide,
        tile_bytes=area * c.block_k * conv.out.item_bytes / 4,
    )


def sliding(c: ConvConfig, conv: Conv, device: Device) -> Work:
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
