"""The model sees a convolution as a dense product whose taps share their input."""

import numpy as np

from tilewright._core.columns import Column, cdiv
from tilewright._core.device import Device
from tilewright._core.model.work import Engine, Work, resident_programs
from tilewright._core.problem import VECTOR_BYTES
from tilewright.ops._conv.config import ConvConfig
from tilewright.ops._conv.packing import packing
from tilewright.ops._conv.problem import Conv
from tilewright.ops._gemm.work import describe_work

WINDOW_CLOCKS_PER_VECTOR = 0.1  # for a pointer kernel to place and mask 16 bytes of the input
CUT_ROW_BYTES = 100
DEPTHWISE_CLOCKS_PER_LOAD = 0.07  # of an element, with its conversion
ACROSS_CLOCKS_PER_LOAD = 0.035  # not fitted: that one's, by the count of their instructions
DEPTHWISE_REGISTERS = 40  # beside the sums


def describe(c: ConvConfig, conv: Conv, device: Device, is_plain: bool = False) -> Work:
    """`is_plain` is as for the dense product."""
    if conv.plain_product and not is_plain:
        return describe_work(c, conv.plain_product[0], device)
    if conv.is_depthwise:
        return _depthwise(c, conv, device)
    work, copies = describe_work(c, conv.implicit, device, is_plain), packing(conv)
    by_pointer, item_bytes = c.family.by_pointer, conv.x.item_bytes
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
    """A step is one column of taps. For strips that run across, the image is seen transposed."""
    (n, channels, *sides), taps = conv.out.shape, conv.weight.shape[2:]
    height, width, tall, wide = map(c.along_strip, (sides, sides[::-1], taps, taps[::-1]))
    area, threads = (c.block_m * c.block_n).astype(float), c.warps * device.target.warp_size
    lines: Column = np.minimum(c.strip_reach(conv), c.block_k * tall)
    load_clocks = np.where(c.family.runs_across, ACROSS_CLOCKS_PER_LOAD, DEPTHWISE_CLOCKS_PER_LOAD)
    items = np.ceil(n * np.ceil(height / c.block_k) * width / c.block_m) * np.ceil(
        channels / c.block_n
    )
    load_bytes, zeros = lines * area * conv.x.item_bytes, np.zeros(len(area))
    registers = DEPTHWISE_REGISTERS + (c.block_k + lines / 2) * area / threads
    input_bytes = float(conv.dram_bytes - conv.out.distinct_bytes)
    return Work(*[zeros] * len(Work._fields))._replace(
        engine=zeros + Engine.GROUP_MMA,
        warps=c.warps,
        stages=zeros + 2,
        resident=resident_programs(c.warps, 0, registers, device),
        items=items,
        steps=zeros + wide,
        last_steps=zeros + wide,
        step_math_clocks=area
        * (lines * load_clocks + 2 * c.block_k * tall / device.fma_flops_per_clock),
        step_load_bytes=load_bytes / wide,
        step_l2_bytes=load_bytes / wide,
        row_bytes=zeros + 128,
        tile_bytes=area * c.block_k * conv.out.item_bytes / 4,
        wave_input_bytes=input_bytes,
        dram_input_bytes=input_bytes,
        output_bytes=float(conv.out.distinct_bytes),
    )
