"""The Hopper kernels apply the scales that hold for all of K, and the bias, after the main loop."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.ops._gemm.kernels.arguments import Epilogue, Matrix, Scales, Sizes
from tilewright.ops._gemm.kernels.hopper_store import indices


@gluon.jit
def fetch_factors(
    accs: gl.tuple,
    scales: Scales,
    epilogue: Epilogue,
    sizes: Sizes,
    batch: gl.tensor,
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
            b_scale = fetch_vector(scales.b, scales.b.col, cols, sizes.n, batch)
            factors += ((a_scale, b_scale, bias),)
    return factors


@gluon.jit
def fetch_vector(
    vector: Matrix, stride: gl.tensor, places: gl.tensor, extent: gl.tensor, batch: gl.tensor = 0
) -> gl.tensor:
    """The type is left alone, since converting it would wait for the load."""
    if vector.ptr is None:
        return 0
    else:
        start = vector.ptr if vector.batch is None else vector.ptr + batch * vector.batch
        if stride is None:
            return gl.load(start)
        else:
            return gl.load(start + places * stride, mask=places < extent)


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
