"""The kernels take their arguments in these groups. A member that is None is compiled out.

Triton 3.6 cannot compare a group that holds None with None, so none is ever left out whole.
"""

from typing import Any, NamedTuple

from tilewright._core.launch import Function

SCALE_BLOCK = 128  # the side of a block of fp8 values that share a scale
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


class Epilogue(NamedTuple):
    """`steps` finish the accumulator, in order. Each has an `apply` and its operands."""

    out: Any
    bias: Any  # only for a kernel that adds it by itself, ahead of the steps
    steps: Any
    step_count: Any  # Triton 3.6 cannot take the `len` of a tuple that holds None


class LinearCombination(NamedTuple):
    """This step gives `alpha * acc + beta * addend`. A bias is one, and so is a residual."""

    addend: Any
    alpha: Any = None
    beta: Any = None
    apply: Any = Function(f"{__package__}.epilogue:linear_combination")


class Activate(NamedTuple):
    function: Any  # one of `activations.py`
    apply: Any = Function(f"{__package__}.epilogue:activate")


class Scales(NamedTuple):
    """For 8-bit inputs, `a` is [M, 1] and `b` [1, N]. By block, the 1 counts the blocks of K."""

    a: Any = ABSENT
    b: Any = ABSENT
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
    bias_first: bool
    narrowed: bool = False  # one wgmma covers block_n, which is no power of two
    cluster: int = 1  # if 2, a pair of programs has tiles one above the other, and shares b's


class Ring(NamedTuple):
    """The Hopper kernel's shared memory holds tiles by stage, and the barriers that guard them."""

    a: Any
    b: Any
    full: Any
    empty: Any
    turns: Any
    staging: Any  # output tiles on their way to TMA
