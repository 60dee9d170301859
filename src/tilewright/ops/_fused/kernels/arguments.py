"""The fused kernels take these groups of arguments, beside those of the dense ones.

In a called function, Triton 3.6 loses the constants of an inner group if the outer one has run-time
members and no constant of its own. So such a group holds no `Matrix`, or comes in a plain tuple.
"""

from typing import Any, NamedTuple

ROTATED_WEIGHTS = 2  # Q and K come first


class Part(NamedTuple):
    """One weight has these columns. Unless the weights are paired, they begin at `start`."""

    bias: Any
    head_norm: Any
    start: Any
    n: Any


class Norm(NamedTuple):
    """This RMS norm comes ahead of the products. Slices of K leave their sums in `partials`."""

    weight: Any = None
    stride: Any = None
    eps: Any = None
    partials: Any = None


class Finish(NamedTuple):
    """It takes the weights' sums to the values that are stored. `fusions.py` explains the flags."""

    combine: Any  # one of `combine.py`, or None
    activation: Any
    with_slope: Any
    maxima: Any  # [M, tiles], as is `totals`
    totals: Any
    eps: Any  # of the heads' norms
    head_size: int  # 0 unless the tiles get a rotary embedding
    weights: int
    is_paired: bool
    keeps_sums: bool
    reads_kept: bool
    halves: tuple[int, ...]  # for each value, its place in an output that holds two


class Inbox(NamedTuple):
    """TMA brings the Hopper kernel's other tiles here, a chunk at a time for each warpgroup."""

    sources: Any
    tiles: Any
    full: Any
