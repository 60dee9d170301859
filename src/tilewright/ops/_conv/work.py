"""The model sees a convolution as a dense product whose taps share their input."""

from functools import cache

import numpy as np

from tilewright._core.device import Device
from tilewright._core.model.price import roofline_us
from tilewright._core.model.work import Work
from tilewright._core.trial import Candidate
from tilewright.ops._conv.config import KERNELS, ConvConfig
from tilewright.ops._conv.families import as_product
from tilewright.ops._conv.problem import Conv
from tilewright.ops._gemm.work import VENDOR_START_US, describe_work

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
    dense = cache(lambda: as_product(c, conv, device, is_plain))
    return Work(*np.broadcast_arrays(*KERNELS.of(c).work(c, conv, device, dense)))
