"""The kernels take their arguments in these groups.

A *line* of a mask is a query's row, or a key's column. Its *span* says where along the line the
visible places are. The spans of a mask are int32, with the shape [batch, heads, FIELDS, lines].
"""

from typing import Any, NamedTuple

# A span's fields. It covers the places from FIRST up to LAST. A line is cut into CHUNK_COUNT
# chunks, and CHUNKS has a bit for each that shows something. SHIFT holds an fp32 value's bits.
FIRST, LAST, CHUNKS, KIND, SHIFT = range(FIELDS := 5)
CHUNK_COUNT = 32
SMALLEST_CHUNK = 128  # which no block may exceed

QUERY_UNIT = 128  # the backward pass pads its statistics to this, which every block divides

# A span's kinds. In a RANGE every place is visible and has nothing added to it, so the mask need
# not be read. An ODD row has a shift, and an odd column is seen by such a row.
RANGE, SCATTERED, ODD = range(3)

# An additive mask hides a place with a value below HIDING. A row whose largest value is below
# SHIFTING has that value as its shift, and it is subtracted first: a row that is all `finfo.min`
# hides nothing. So a hidden place is always 20,000 below a visible one.
HIDING, SHIFTING = -30_000.0, -10_000.0

# What another kernel has computed already, so that ours need only do the tiles that differ.
NOTHING, CAUSAL, UNMASKED, MASKED = range(4)


class Heads(NamedTuple):
    """A tensor of [batch, heads, tokens, width], with its strides. Its last stride is 1."""

    ptr: Any
    batch: Any
    head: Any
    token: Any
    descriptor: Any  # for TMA, or None
    width: Any  # this and the next are constants
    block_width: Any


class Mask(NamedTuple):
    """A mask with its strides, from one line to the next and along a line."""

    ptr: Any
    batch: Any
    head: Any
    line: Any
    place: Any


class Spans(NamedTuple):
    """A mask's spans with their strides. A stride is 0 where the mask is broadcast."""

    ptr: Any
    batch: Any
    head: Any
    field: Any
    line: Any
    chunk_bits: Any  # a chunk has 2**chunk_bits places


class Sizes(NamedTuple):
    """Programs take a `section` of key heads at a time, so that those stay in L2."""

    queries: Any
    keys: Any
    key_heads: Any  # of one sequence
    all_key_heads: Any  # of the whole batch
    tiles: Any  # of one key head
    section: Any
    group: Any  # a constant: the query heads that share a key head


class Split(NamedTuple):
    """Up to `parts` programs share a tile's visible keys, if there are more than `least`."""

    parts: Any
    least: Any
    partials: Any
    counters: Any
    rows: Any  # this and the next are constants: the rows of a tile that may be in use
    gather: Any  # parts that are loaded at once


UNSPLIT = Split(None, None, None, None, None, None)
