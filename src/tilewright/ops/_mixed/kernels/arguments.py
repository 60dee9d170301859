"""The kernels take their arguments in these groups. A member that is None is compiled out."""

from typing import Any, NamedTuple

from tilewright._core.launch import Function
from tilewright.ops._gemm.kernels.steps import ColumnVector

# Each run of 64 rows of int4 weights is packed into 16 rows of int16. Row j of those holds rows j,
# j + 16, j + 32 and j + 48, from the lowest bits up: one shift and mask then frees two weights
# that the tensor cores want side by side.
RUN = 64
PLANES = 4
SQUARES_RUN = 16  # outputs whose squares make one partial sum: those of one warp


class Weights(NamedTuple):
    """The source is [N, K] in int8 or [N, K / 4] packed: a Matrix, or for Hopper a Tiled."""

    source: Any
    up_start: Any  # for a gate: the row at which the up projection's weights follow the gate's
    bits: Any


class GroupScales(NamedTuple):
    """The source is a Matrix of [N, groups] or, for Hopper, a descriptor of [1, groups, N]."""

    source: Any
    group: Any  # weights along K that share a scale
    span: Any  # ... as far as one step can rely on it


# For N-major int8 weights: takes a row of the accumulator to the one that it stands for.
INTERLEAVED_ROW = Function(f"{__package__}.hopper_widen:interleaved_row")


class InterleaveRows(NamedTuple):
    """A step that moves each row of such an accumulator to its place."""

    on_tile: Any = Function(f"{__package__}.hopper_widen:interleave_rows")


class PrepareNorm(NamedTuple):
    """A step that does the part of the next layer's RMS norm that needs no whole row.

    It stores the values times the norm's weight, and partial sums of their squares.
    """

    weight: Any
    weighted: Any
    squares: Any  # [runs, tokens]
    adds_one: bool  # to the weight
    on_chunk: Any = Function(f"{__package__}.norms:prepare_norm")


class FinishNorm(NamedTuple):
    """A step that does the rest in that layer: a token's scale commutes with the product."""

    squares: Any
    eps: Any
    width: int  # of a normalised row
    on_chunk: Any = Function(f"{__package__}.norms:finish_norm")


class FinishNormEarly(NamedTuple):
    """Does that with the scales worked out while the first stage is on its way."""

    squares: Any
    eps: Any
    width: int
    adds: bool = False
    prefetch: Any = Function(f"{__package__}.hopper:fetch_norm_scales")
    on_tile: Any = ColumnVector(None, False).on_tile
