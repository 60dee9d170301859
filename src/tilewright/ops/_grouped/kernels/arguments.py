"""The grouped kernels take these groups of arguments, and these steps, beside the dense ones."""

from typing import Any, NamedTuple

from tilewright._core.launch import Function

# Where `TmaStore` puts a tile, if the output is not a batch with a matrix for each group.
CORNER_IN_MATRIX = Function(f"{__package__}.hopper:corner_in_matrix")
CORNER_IN_WINDOW = Function(f"{__package__}.hopper:corner_in_window")


class Routing(NamedTuple):
    """The tables are int32 and contiguous. A member that is None is compiled out."""

    along_k: Any
    groups: Any
    ends: Any  # of each group
    starts: Any  # if a group does not start where the one before it ends
    row_groups: Any  # instead of those two: each row's group
    gather: Any  # for each row, or each place along K, where in the gathered operand it is
    gathered: Any  # "a" or "b"
    gathered_rows: Any


class ZeroEmpty(NamedTuple):
    """Zeroes the rows past the last group, whose scales may hold anything."""

    on_chunk: Any = Function(f"{__package__}.routing:zero_empty")


class ZeroStrays(NamedTuple):
    """Zeroes the rows that are not of their tile's group."""

    row_groups: Any
    on_tile: Any = Function(f"{__package__}.hopper:zero_strays")
