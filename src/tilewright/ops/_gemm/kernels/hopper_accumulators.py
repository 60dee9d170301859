"""Makes the Hopper kernel's accumulators, and cuts them up with no value leaving its register."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.ops._gemm.kernels.arguments import Tiling


@gluon.jit
def indices(tile: gl.tensor) -> gl.tuple:
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    cols = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    return rows[:, None], cols[None, :]


@gluon.jit
def zero_accumulators(INPUT: gl.constexpr, tiling: Tiling) -> gl.tuple:
    """Make one for each wgmma of a step."""
    accs = ()
    for piece in gl.static_range(len(tiling.widths)):
        accs += (_zeros(INPUT, tiling.rows, tiling.widths[piece]),)
    return accs


@gluon.jit
def _zeros(INPUT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.tensor:
    INSTRUCTION_K: gl.constexpr = 256 // INPUT.primitive_bitwidth
    WIDEST: gl.constexpr = 128 if gl.int8 == INPUT else 256  # that Triton will emit
    INSTRUCTION: gl.constexpr = [16, min(WIDTH, WIDEST), INSTRUCTION_K]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], INSTRUCTION)
    return gl.zeros([ROWS, WIDTH], gl.int32 if gl.int8 == INPUT else gl.float32, LAYOUT)


@gluon.jit
def trimmed(accs: gl.tuple, tiling: Tiling) -> gl.tuple:
    """Keep only the chunks of a narrowed accumulator that have real columns."""
    if tiling.narrowed:
        chunks, kept = cut(accs[0], tiling.chunk), ()
        for index in gl.static_range((tiling.block_n - 1) // tiling.chunk + 1):
            kept += (chunks[index],)
        return kept
    else:
        return accs


@gluon.jit
def cut(acc: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """Cut by columns."""
    if acc.shape[1] == WIDTH:
        return (acc,)
    else:
        ROWS: gl.constexpr = acc.shape[0]
        HALF: gl.constexpr = acc.shape[1] // 2
        LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 16])
        low, high = gl.split(acc.reshape([ROWS, 2, HALF]).permute([0, 2, 1]))
        low = gl.convert_layout(low, LAYOUT, assert_trivial=True)
        high = gl.convert_layout(high, LAYOUT, assert_trivial=True)
        return cut(low, WIDTH) + cut(high, WIDTH)
