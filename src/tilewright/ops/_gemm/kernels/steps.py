"""An epilogue is a list of steps, which take a tile's sums to the output.

A step is a named tuple of its own operands, followed by its hooks: the Triton functions that a
kernel calls, each with the step as its first argument. It has only those that it needs.

    allocate(step, tiling) -> held              once: its shared memory and barriers
    initialise(step, accs, tile) -> accs        before the main loop: what the sums start from
    prefetch(step, held, accs, tile) -> held    before the main loop: loads that the loop hides
    on_tile(step, held, chunks, tile) -> chunks             after it, with all of the tile
    on_chunk(step, held, values, tile, chunk) -> values     then with a few columns at a time
    fold(step, held, values, tile, chunk) -> held           carries a result from chunk to chunk
    close(step)                                 once: waits for what is still under way

`values` is a tuple of fp32 or int32 tensors over the same places, which starts as the sums alone.
Where it holds several sums, `LinearCombination` and `Scale` have a batch entry for each.
`chunks` has such a tuple for each run of columns. Every `on_tile` runs before any `on_chunk`.

Only the Hopper kernel calls the first three hooks and the last, and only it has steps that store.
The other kernels have one chunk, and store the values that the last step gives.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright._core.launch import Function

HOOKS = ("allocate", "initialise", "prefetch", "on_tile", "on_chunk", "fold", "close")
TRITON_TYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "i32": "int32"}


class Epilogue(NamedTuple):
    steps: Any
    hooks: Any  # for each step, the names of those that it has
    count: Any  # Triton 3.6 cannot take the `len` of a tuple that holds None
    dtype: Any  # of the output

    @classmethod
    def of(cls, steps: Sequence[Any], dtype: str) -> "Epilogue":
        hooks = tuple(" ".join(name for name in HOOKS if name in step._fields) for step in steps)
        triton_type = Function(f"triton.language:{TRITON_TYPES[dtype]}")
        return cls(tuple(steps), hooks, len(steps), triton_type)


class Tile(NamedTuple):
    """Tells a hook where the sums lie in the [m, n] output. A kernel makes it."""

    m: Any
    n: Any
    batch: Any
    left: Any
    # The rest is the Hopper kernel's, for one warpgroup.
    job: Any = None
    top: Any = None  # rows above it belong to another tile
    first_row: Any = None  # of the sums, which is above `top` if the tile has slid
    earlier: Any = None  # how many jobs this warpgroup has had
    tiling: Any = None
    group: Any = None


class Chunk(NamedTuple):
    """Tells a hook which of the tile's columns it has. A kernel makes it."""

    rows: Any
    cols: Any
    left: Any
    place: Any  # among the tile's chunks
    total: Any
    dtype: Any  # of the output


def _portable(name: str) -> Function:
    return Function(f"{__package__}.epilogue:{name}")


def _hopper(name: str) -> Function:
    return Function(f"{__package__}.hopper_steps:{name}")


IDENTITY = _portable("identity")  # the activation of a gate that has none
# The hooks of any step that stores by TMA to its `outs`.
ALLOCATE_STAGING, WAIT_FOR_STORES = _hopper("allocate_staging"), _hopper("wait_for_stores")


class LinearCombination(NamedTuple):
    """Gives `alpha * sums + beta * addend`. A bias is one, and so is a residual."""

    addend: Any
    alpha: Any = None
    beta: Any = None
    on_chunk: Any = _portable("linear_combination")


class Scale(NamedTuple):
    """Multiplies by a matrix, which is usually broadcast from a row or a column."""

    factor: Any
    on_chunk: Any = _portable("scale")


class Activate(NamedTuple):
    function: Any  # one of `activations.py`
    on_chunk: Any = _portable("activate")


class Pair(NamedTuple):
    """Takes a tile whose halves are two weights' sums, and gives each chunk both as its values."""

    on_tile: Any = _portable("pair")


class Gate(NamedTuple):
    """Takes the gate's sums and the up projection's to `activation(gate) * up`."""

    activation: Any
    keeps_sums: bool  # as two more values
    on_chunk: Any = _portable("gate")


class StartFromBias(NamedTuple):
    """Starts the sums from a row, which hides its load behind the wait for the first stage."""

    bias: Any
    initialise: Any = _hopper("start_from_bias")


class RowVector(NamedTuple):
    """Multiplies each row by its own number, or adds that. It is loaded before the main loop."""

    vector: Any
    adds: bool
    row_of: Any = None  # takes the accumulator's rows to the tile's, if their order differs
    prefetch: Any = _hopper("fetch_row_vector")
    on_tile: Any = _hopper("apply_vector")


class ColumnVector(NamedTuple):
    """Does for the columns what `RowVector` does for the rows."""

    vector: Any
    adds: bool
    prefetch: Any = _hopper("fetch_column_vector")
    on_tile: Any = _hopper("apply_vector")


class Cut(NamedTuple):
    """Cuts the accumulators into the chunks in which they are stored."""

    on_tile: Any = _hopper("cut_into_chunks")


class TmaStore(NamedTuple):
    """Stores through shared memory."""

    outs: Any  # a descriptor, and a second one if the tile's last chunk is narrower
    locate: Any = _hopper("corner_of")  # gives the batch and the row at which to store a tile
    allocate: Any = ALLOCATE_STAGING
    on_chunk: Any = _hopper("store_by_tma")
    close: Any = WAIT_FOR_STORES


class PointerStore(NamedTuple):
    """Stores where TMA cannot."""

    out: Any
    on_chunk: Any = _hopper("store_by_pointer")
