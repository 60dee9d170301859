"""What each tiled kernel of a convolution allows and costs, beyond what its family does."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tilewright._core.columns import Column, cdiv, pick
from tilewright._core.device import Device
from tilewright._core.model.work import Work
from tilewright._core.problem import VECTOR_BYTES
from tilewright.ops._conv.packing import lies_along_filters, packing
from tilewright.ops._conv.problem import Conv
from tilewright.ops._gemm.families.by_kernel import Rules
from tilewright.ops._gemm.work import describe_work

if TYPE_CHECKING:
    from tilewright.ops._conv.config import ConvConfig

WINDOW_CLOCKS_PER_VECTOR = 0.1  # for a pointer kernel to place and mask 16 bytes of the input
CUT_ROW_BYTES = 100

# The product's own, which is computed once for all the kernels, and only if one of them asks.
DenseRules = Callable[[], Rules]
DenseWork = Callable[[], Work]


class OnPointer:
    """It places and masks each load of the input, and its steps run on from tap to tap."""

    def steps(self, c: "ConvConfig", conv: Conv) -> Column:
        return cdiv(pick(c.pack_a > 0, packing(conv).conv.depth, conv.depth), c.block_k)

    def rules(self, c: "ConvConfig", conv: Conv, device: Device, dense: DenseRules) -> Rules:
        is_uncut = (conv.phases == 1) | (c.split + c.tail == 1)
        return dense() | {"phases differ in length, so K is not cut": is_uncut}

    def work(self, c: "ConvConfig", conv: Conv, device: Device, dense: DenseWork) -> Work:
        loads = np.where(c.pack_a, _loads_per_vector(packing(conv).conv), _loads_per_vector(conv))
        return through_pointers(dense(), c, conv, loads)


class OnHopper(OnPointer):
    """TMA reads one tap at a time, and fills the last step of each up with zeros."""

    def steps(self, c: "ConvConfig", conv: Conv) -> Column:
        packed = packing(conv).conv
        return cdiv(packed.taps * cdiv(packed.group_channels, c.block_k), packed.phases)

    def rules(self, c: "ConvConfig", conv: Conv, device: Device, dense: DenseRules) -> Rules:
        # A step that ran on into the next group would bring its infinities into this one.
        is_whole = (conv.group_channels % c.block_k == 0) & (conv.group_filters % c.block_n == 0)
        found = super().rules(c, conv, device, dense)
        return found | {"TMA's tiles end where a group does": is_whole | (conv.groups == 1)}

    def work(self, c: "ConvConfig", conv: Conv, device: Device, dense: DenseWork) -> Work:
        work, packed = dense(), packing(conv).conv
        # TMA is as slow over a row that it has to finish with zeros as over one that is all zeros.
        depth = packed.group_channels
        cut_share = (depth % c.block_k > 0) / np.ceil(depth / c.block_k)
        cut_rows = c.block_m + c.block_n * (not conv.folds)
        zero_bytes = (
            _a_bytes(c, conv) * _padded_share(packed) + cut_rows * cut_share * CUT_ROW_BYTES
        )
        return through_windows(work, c, conv)._replace(
            step_fill_bytes=work.step_fill_bytes + zero_bytes,
            step_usual_fill_bytes=work.step_usual_fill_bytes + zero_bytes,
        )


def through_windows(work: Work, c: "ConvConfig", conv: Conv) -> Work:
    """Amend a product's work for an input that is read through a convolution's windows."""
    # The tiles of different groups share no input.
    own_bytes = _a_bytes(c, conv) * (conv.groups > 1)
    return work._replace(peeled_steps=0.0, step_l2_bytes=np.maximum(work.step_l2_bytes, own_bytes))


def through_pointers(work: Work, c: "ConvConfig", conv: Conv, loads: Column) -> Work:
    """Also add the cost of finding the input's places, with so many `loads` for each 16 bytes."""
    placing_clocks = loads * _a_bytes(c, conv) / VECTOR_BYTES * WINDOW_CLOCKS_PER_VECTOR
    return through_windows(work, c, conv)._replace(
        stages=np.where(loads * 4 > VECTOR_BYTES, 1, work.stages),
        step_math_clocks=work.step_math_clocks + placing_clocks,
        step_load_bytes=work.step_load_bytes * loads,
    )


def as_product(c: "ConvConfig", conv: Conv, device: Device, is_plain: bool) -> Work:
    copy_bytes = float(sum(copy.distinct_bytes for copy in packing(conv)[:2] if copy))
    work = describe_work(c, conv.implicit, device, is_plain)
    return work._replace(copy_bytes=c.pack_a * copy_bytes)


def _a_bytes(c: "ConvConfig", conv: Conv) -> Column:
    return c.block_m * c.block_k * float(conv.x.item_bytes)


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
