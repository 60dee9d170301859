"""The fused kernels take these groups of arguments, beside those of the dense ones."""

from typing import Any, NamedTuple


class Part(NamedTuple):
    """One weight has these columns. Unless the weights are paired, they begin at `start`."""

    bias: Any
    start: Any
    n: Any


class Norm(NamedTuple):
    """This RMS norm comes ahead of the products. Slices of K leave their sums in `partials`."""

    weight: Any
    eps: Any
    partials: Any = None


class Finish(NamedTuple):
    """It takes the weights' sums to the values that are stored. `fusions.py` explains the flags."""

    combine: Any  # one of `combine.py`, or None
    activation: Any
    with_slope: Any
    maxima: Any  # [M, tiles], as is `totals`
    totals: Any
    weights: int
    is_paired: bool
    keeps_sums: bool
    reads_kept: bool
    halves: tuple[int, ...]  # for each value, its place in an output that holds two


class Inbox(NamedTuple):
    """TMA brings the Hopper kernel's kept sums here, a chunk at a time for each warpgroup."""

    sources: Any
    tiles: Any
    full: Any
