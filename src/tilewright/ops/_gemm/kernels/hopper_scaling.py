"""The Hopper kernel treats 8-bit inputs differently in these ways."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewright.ops._gemm.kernels.arguments import Epilogue, Matrix, Ring, Scales, Sizes, Tiling
from tilewright.ops._gemm.kernels.hopper_ring import advance, as_matrix
from tilewright.ops._gemm.kernels.hopper_store import indices
from tilewright.ops._gemm.kernels.scaling import BLOCK, column_block_scales, row_block_scales


@gluon.jit
def multiply_promoting(
    GROUP: gl.constexpr,
    accs: gl.tuple,
    ring: Ring,
    position: gl.tensor,
    first: gl.tensor,
    last: gl.tensor,
    scales: Scales,
    sizes: Sizes,
    top: gl.tensor,
    left: gl.tensor,
    tiling: Tiling,
) -> gl.tuple:
    """wgmma keeps only some 14 bits of an fp8 sum, so each block of K is added up apart.

    While one warpgroup adds a block to its total, another has the tensor cores.
    """
    DEPTH: gl.constexpr = min(tiling.block_k, BLOCK)
    stage, phase = position % tiling.stages, position // tiling.stages % 2
    if scales.by_block:
        coming = _block_scales(accs, scales, sizes, top, left, first * DEPTH)
    for step in range(first, last):
        if scales.by_block:  # a step ahead, to hide the trip to L2
            a_scale, b_scales = coming
            coming = _block_scales(accs, scales, sizes, top, left, (step + 1) * DEPTH)
        mbarrier.wait(ring.full.index(stage), phase)
        a_tile = as_matrix(ring.a.index(stage * tiling.groups + GROUP), False)
        for k in gl.static_range(0, tiling.block_k, DEPTH):
            sums = ()
            for piece in gl.static_range(len(accs)):
                b_tile = as_matrix(ring.b[piece].index(stage), False).slice(k, DEPTH, dim=1)
                block = hopper.warpgroup_mma(
                    a_tile.slice(k, DEPTH, dim=1),
                    b_tile.permute((1, 0)),
                    gl.zeros_like(accs[piece]),
                    use_acc=False,
                    is_async=True,
                )
                block = hopper.warpgroup_mma_wait(0, deps=(block,))
                if k + DEPTH == tiling.block_k and piece == len(accs) - 1:
                    mbarrier.arrive(ring.empty.index(stage))
                factor = a_scale * b_scales[piece] if scales.by_block else 1.0
                sums += (_add_scaled(block, factor, accs[piece]),)
            accs = sums
        stage, phase = advance(stage, phase, tiling.stages)
    return accs


@gluon.jit
def _add_scaled(x: gl.tensor, factor: gl.tensor, y: gl.tensor) -> gl.tensor:
    """It is not marked pure, or LLVM would put the sum off and hold two blocks in registers."""
    fma: gl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(fma, "=f,f,f,f", [x, factor, y], gl.float32, False, 1)


@gluon.jit
def _block_scales(
    accs: gl.tuple, scales: Scales, sizes: Sizes, top: gl.tensor, left: gl.tensor, k: gl.tensor
) -> gl.tuple:
    """Each piece lies within one block of columns, and all have one layout."""
    b_scales = ()
    for piece in gl.static_range(len(accs)):
        b_scales += (column_block_scales(scales, sizes, left + piece * accs[0].shape[1], k),)
    return row_block_scales(scales, sizes, top + indices(accs[0])[0], k), b_scales


@gluon.jit
def fetch_factors(
    accs: gl.tuple,
    scales: Scales,
    epilogue: Epilogue,
    sizes: Sizes,
    top: gl.tensor,
    left: gl.tensor,
) -> gl.tuple:
    """Scales and bias are asked for before the main loop, with each column in one thread only."""
    SPREAD: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    factors = ()
    for piece in gl.static_range(len(accs)):
        rows = top + indices(accs[piece])[0]
        cols = left + piece * accs[0].shape[1] + gl.arange(0, accs[piece].shape[1], SPREAD)
        bias = fetch_vector(epilogue.bias, epilogue.bias.col, cols, sizes.n)
        if scales.by_block:
            factors += ((0, 0, bias),)
        else:
            a_scale = fetch_vector(scales.a, scales.a.row, rows, sizes.m)
            factors += ((a_scale, fetch_vector(scales.b, scales.b.col, cols, sizes.n), bias),)
    return factors


@gluon.jit
def fetch_vector(
    vector: Matrix, stride: gl.tensor, places: gl.tensor, extent: gl.tensor
) -> gl.tensor:
    """The type is left alone, since converting it would wait for the load."""
    if vector.ptr is None:
        return 0
    elif stride is None:
        return gl.load(vector.ptr)
    else:
        return gl.load(vector.ptr + places * stride, mask=places < extent)


@gluon.jit
def apply_factors(
    accs: gl.tuple, factors: gl.tuple, scales: Scales, epilogue: Epilogue
) -> gl.tuple:
    results = ()
    for piece in gl.static_range(len(accs)):
        acc = accs[piece]
        a_scale, b_scale, bias = factors[piece]
        if scales.a.ptr is not None and not scales.by_block:
            acc = acc * a_scale.to(gl.float32)
        if scales.b.ptr is not None and not scales.by_block:
            acc = acc * _over_columns(b_scale, acc)
        if epilogue.bias.ptr is not None:
            acc = acc + _over_columns(bias, acc)
        results += (acc,)
    return results


@gluon.jit
def _over_columns(vector: gl.tensor, acc: gl.tensor) -> gl.tensor:
    if vector.dtype.is_floating():
        vector = vector.to(gl.float32)
    if len(vector.shape) == 1:
        vector = gl.convert_layout(vector, gl.SliceLayout(0, acc.type.layout))[None, :]
    return vector
