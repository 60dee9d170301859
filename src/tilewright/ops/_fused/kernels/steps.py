"""The steps for several weights or several outputs. `_gemm/kernels/steps.py` explains the hooks."""

from typing import Any, NamedTuple

from tilewright._core.launch import Function
from tilewright.ops._gemm.kernels.steps import ALLOCATE_STAGING, WAIT_FOR_STORES


def _hook(name: str) -> Function:
    return Function(f"{__package__}.{name}")


class AddPartsBias(NamedTuple):
    """Adds one weight's bias to its own columns."""

    bias: Any
    part: Any
    on_tile: Any = _hook("parts:add_bias")


class StartFromPartsBias(NamedTuple):
    """Does that before the main loop, which hides the load."""

    bias: Any
    part: Any
    initialise: Any = _hook("hopper_steps:start_from_bias")


class LoadTiles(NamedTuple):
    """Appends the same places of two other matrices to the values."""

    sources: Any
    on_chunk: Any = _hook("gates:load_tiles")


class TmaLoadTiles(NamedTuple):
    """Does that through shared memory, a chunk ahead, as loads into registers would spill."""

    sources: Any
    period: int  # if not 0, the sources are this narrow, and repeat along the output's rows
    allocate: Any = _hook("hopper_steps:allocate_inbox")
    prefetch: Any = _hook("hopper_steps:request_first")
    on_chunk: Any = _hook("hopper_steps:receive")


class GateWithSlopes(NamedTuple):
    """Gives what `Gate` does, and its derivatives by the two sums."""

    with_slope: Any
    on_chunk: Any = _hook("gates:gate_with_slopes")


class GateGradient(NamedTuple):
    """Takes the gradient of a gate's result, and its two sums, to their gradients."""

    with_slope: Any
    on_chunk: Any = _hook("gates:gate_gradient")


class HeadNorm(NamedTuple):
    """Gives each head of Q and of K an RMS norm."""

    weights: Any
    k_part: Any
    eps: Any
    head_size: int
    adds_one: bool  # to the weights
    on_tile: Any = _hook("hopper_steps:normalise_heads")


class Rotate(NamedTuple):
    """Turns the heads of Q and K. An earlier step must append the cosines and the sines."""

    k_part: Any
    head_size: int
    rotary_size: int  # the columns at a head's start, whose two halves turn with each other
    on_tile: Any = _hook("rotary:find_partners")
    on_chunk: Any = _hook("rotary:rotate")


class RotateNeighbours(NamedTuple):
    """Does that for an interleaved embedding, which turns each even column with the next."""

    k_part: Any
    head_size: int
    rotary_size: int
    on_chunk: Any = _hook("hopper_steps:rotate_neighbours")


class RowStatistics(NamedTuple):
    """Stores each row's maximum in the tile, and its sum of exponentials, for a softmax."""

    maxima: Any  # [M, tiles], as is `totals`
    totals: Any
    block_n: int
    cap: float | None  # if given, they are those of `cap * tanh(logits / cap)`
    fold: Any = _hook("statistics:fold_statistics")


class TmaStoreValues(NamedTuple):
    """Stores each value in an output of its own."""

    outs: Any
    halves: tuple[int, ...]  # for each, its place in an output that holds two
    allocate: Any = ALLOCATE_STAGING
    on_chunk: Any = _hook("hopper_steps:store_values")
    close: Any = WAIT_FOR_STORES


class TmaStoreParts(NamedTuple):
    """Stores a tile in the output of the weight that it is of."""

    outs: Any
    parts: Any
    allocate: Any = ALLOCATE_STAGING
    on_chunk: Any = _hook("hopper_steps:store_parts")
    close: Any = WAIT_FOR_STORES
