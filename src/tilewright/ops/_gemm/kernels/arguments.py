"""The kernels take their arguments in these groups. A member that is None is compiled out.

Triton 3.6 cannot compare a group that holds None with None, so none is ever left out whole. In a
called function, it loses the constants of an inner group if the outer one has run-time members and
does not end with a constant.
"""

from typing import Any, NamedTuple

SCALE_BLOCK = 128  # the side of a block of fp8 values that share a scale
PARTIAL_BYTES = 4  # of a partial sum
COLUMN_UNIT = 8  # wgmma's width is a multiple of this


class Divisor(NamedTuple):
    """For x below 2**30, x // value is x * multiplier >> shift.

    A GPU divides in software, and these divisions would all come before the first load.
    """

    value: Any
    multiplier: Any
    shift: Any


class Matrix(NamedTuple):
    """A matrix has strides. A stride of None broadcasts; with no pointer, it is absent.

    The rows may run on through a batch of images, each of `image_runs` runs of `run` rows.
    """

    ptr: Any
    batch: Any
    row: Any
    col: Any
    run: Any = None
    image_runs: Any = Divisor(None, None, None)


ABSENT = Matrix(None, None, None, None)


class Sizes(NamedTuple):
    """Tiles are walked down groups of a few rows, so that a wave shares its operands."""

    m: Any
    n: Any
    k: Any
    tiles: Any
    whole_groups: Any
    matrix_tiles: Any  # Divisors, from here on; this one holds None unless there is a batch
    group_tiles: Any
    group_m: Any
    last_group_m: Any


class Scales(NamedTuple):
    """What the main loop does for 8-bit inputs. Scales that hold for all of K are steps instead."""

    a: Any = ABSENT  # [M, blocks of K]
    b: Any = ABSENT  # [blocks of K, blocks of N]
    by_block: Any = False
    promotes: Any = False  # fp8 sums leave the tensor cores after each block of K


class Exchange(NamedTuple):
    """Programs that share a tile leave their partial sums here. Both are None if none do."""

    partials: Any = None
    counters: Any = None


class Schedule(NamedTuple):
    """Each Hopper program does `waves` whole tiles, and then comes a last wave of `leftover`."""

    waves: Any
    leftover: Any  # a Divisor
    slices: Any = None  # stream-K only, from here on
    slice_steps: Any = None
    helpers: Any = None
    tail_start: Any = None


class Job(NamedTuple):
    """A tile, and the steps along K from `first` up to `last`. A Hopper kernel makes it."""

    batch: Any
    top: Any
    left: Any
    bottom: Any  # of the rows that may be stored
    first: Any
    last: Any
    slot: Any  # for partial sums
    others: Any  # -1: leave the sums in that slot. Otherwise add so many slots from there on
    own: Any = 0  # whatever else the op needs


class Tiled(NamedTuple):
    """TMA reads this input as [batch, M or N, K] if `k_major`, and else as [batch, K, M or N]."""

    descriptor: Any
    k_major: Any
    batched: Any


class Tiling(NamedTuple):
    """This is the Hopper kernel's compile-time shape."""

    block_m: int
    block_n: int
    block_k: int
    rows: int  # of one warpgroup; all of block_m in ping-pong
    loaded_rows: int  # fewer than `rows` if the whole problem has fewer
    widths: tuple[int, ...]  # powers of two that add up to block_n, or one above it if narrowed
    groups: int
    stages: int
    chunk: int  # columns stored at a time
    buffers: int  # of one chunk each, for each warpgroup's TMA stores
    vector: int  # elements in one store, when stores do not go by TMA
    column_major: bool  # the output's columns are contiguous
    slide: bool
    narrowed: bool = False  # one wgmma covers block_n, which is no power of two
    cluster: int = 1  # if 2, a pair of programs has tiles one above the other, and shares b's
    descriptors: tuple[int, ...] = ()  # their places among the kernel's parameters


class Ring(NamedTuple):
    """The Hopper kernel's shared memory holds tiles by stage, and the barriers that guard them."""

    a: Any
    b: Any
    full: Any
    empty: Any
    turns: Any
