"""The fused kernels take these groups of arguments, beside those of the dense ones."""

from typing import Any, NamedTuple

ROTATED_WEIGHTS = 2  # Q and K come first


class Part(NamedTuple):
    """One weight has `n` columns. Unless it is one of a pair, they begin at `start`."""

    start: Any
    n: Any
    half: Any  # of each tile, if it is one of a pair, and else None


class Norm(NamedTuple):
    """This RMS norm comes ahead of the products. Slices of K leave their sums in `partials`."""

    weight: Any = None
    stride: Any = None
    eps: Any = None
    partials: Any = None
    adds_one: Any = False  # to the weight


class Pairs(NamedTuple):
    """The columns at the start of a head that a rotary embedding turns."""

    number: int
    block: int  # that, rounded up to a power of two
    interleaved: bool  # a pair's columns are neighbours, and else `number` apart
