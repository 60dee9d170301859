"""The model sees the weights' gradient as a dense product, and a pass that adds up its slices."""

import numpy as np

from tilewright._core.device import Device
from tilewright._core.model.work import Work
from tilewright._core.problem import VECTOR_BYTES
from tilewright.ops._conv import work as forward
from tilewright.ops._conv.families import Sliding
from tilewright.ops._conv.packing import packing
from tilewright.ops._conv.weight_gradient.config import Sliced, WeightConfig
from tilewright.ops._conv.weight_gradient.problem import WeightGradient
from tilewright.ops._conv.weight_gradient.space import partial_sums
from tilewright.ops._gemm.families import Pointer
from tilewright.ops._gemm.kernels.arguments import PARTIAL_BYTES
from tilewright.ops._gemm.work import describe_work

PASS_SHARE = 0.5  # of the time of a copy of the partial sums, which are only read


def describe(c: WeightConfig, conv: WeightGradient, device: Device) -> Work:
    pass_bytes = PASS_SHARE * PARTIAL_BYTES * partial_sums(c, conv)
    if c.family.is_a(Sliding).any():  # and then all are
        sliding = forward.sliding(c, conv, device)
        read = dict.fromkeys(("wave_input_bytes", "dram_input_bytes"), float(conv.dram_bytes))
        sliding = sliding._replace(
            **read, output_bytes=pass_bytes / PASS_SHARE, copy_bytes=pass_bytes
        )
        return Work(*np.broadcast_arrays(*sliding))
    work, item_bytes = describe_work(c, conv.product, device), conv.x.item_bytes
    is_sliced = c.family.is_a(Sliced)
    is_aligned = conv.x.is_aligned and conv.out.is_aligned
    width_bytes = (
        np.gcd(conv.group_channels * item_bytes, VECTOR_BYTES) if is_aligned else item_bytes
    )
    copies = (packing(conv).x, conv.out_copy)
    x_bytes, out_bytes = (float(copy.distinct_bytes) if copy else 0.0 for copy in copies)
    loads = np.where(c.family.is_a(Pointer), VECTOR_BYTES / width_bytes, 1)
    return forward.through_windows(work, c, conv, loads)._replace(
        partials=work.partials * ~is_sliced,
        tile_bytes=work.tile_bytes * np.where(is_sliced, PARTIAL_BYTES / item_bytes, 1),
        stores_slowly=~is_sliced,
        copy_bytes=c.pack_a * x_bytes + c.pack_b * out_bytes + pass_bytes,
    )
