"""Each fusion's arithmetic takes fp32 tiles, and gives the values that it derives from them."""

import triton
import triton.language as tl

from tilewright.ops._fused.kernels.arguments import Finish


@triton.jit
def gate(finish: Finish, tiles: tl.tuple, OUT_TYPE: tl.constexpr) -> tl.tuple:
    return (finish.activation(tiles[0], OUT_TYPE) * tiles[1],)


@triton.jit
def gate_with_slopes(finish: Finish, tiles: tl.tuple, OUT_TYPE: tl.constexpr) -> tl.tuple:
    opening, slope = finish.with_slope(tiles[0])
    return opening * tiles[1], slope * tiles[1], opening


@triton.jit
def gate_gradient(finish: Finish, tiles: tl.tuple, OUT_TYPE: tl.constexpr) -> tl.tuple:
    opening, slope = finish.with_slope(tiles[1])
    return tiles[0] * tiles[2] * slope, tiles[0] * opening


@triton.jit
def identity(x: tl.tensor, OUT_TYPE: tl.constexpr) -> tl.tensor:
    return x


@triton.jit
def identity_with_slope(x: tl.tensor) -> tl.tuple:
    return x, 1.0
