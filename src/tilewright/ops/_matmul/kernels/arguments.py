"""Groups of kernel arguments. A member that is None is compiled out."""

from typing import Any, NamedTuple


class Matrix(NamedTuple):
    """A pointer and its strides. A stride of None broadcasts; with no pointer, it is absent."""

    ptr: Any
    batch: Any
    row: Any
    col: Any


class Sizes(NamedTuple):
    batch: Any
    m: Any
    n: Any
    k: Any
    band: Any  # tiles are walked in bands of this many rows, so that a wave shares its operands


class Epilogue(NamedTuple):
    """out = activation(alpha * product + beta * bias) + residual"""

    out: Any
    bias: Any
    residual: Any
    alpha: Any
    beta: Any
    activation: Any


class Exchange(NamedTuple):
    """Where programs that share a tile leave their partial sums. All None if none do."""

    partials: Any = None
    counters: Any = None
    count: Any = None  # split-K: slices of each tile; stream-K: gangs of tiles that are shared out
    gang: Any = None  # stream-K: tiles, and programs, that go through K side by side


class Tiled(NamedTuple):
    """An input read by TMA: [batch, M or N, K] if `k_major`, else [batch, K, M or N]."""

    descriptor: Any
    k_major: Any
    batched: Any


class Tiling(NamedTuple):
    """The Hopper kernel's compile-time shape."""

    block_m: int
    block_n: int
    block_k: int
    rows: int  # of one warpgroup; all of block_m in ping-pong
    widths: tuple[int, ...]  # powers of two that add up to block_n
    groups: int
    stages: int
    chunk: int  # columns stored at a time
    buffers: int  # of one chunk each, for each warpgroup's TMA stores
    vector: int  # elements in one store, when stores do not go by TMA
    slide: bool
    bias_first: bool


class Ring(NamedTuple):
    """The Hopper kernel's shared memory: tiles by stage, and the barriers that guard them."""

    a: Any
    b: Any
    filled: Any
    drained: Any
    turns: Any
