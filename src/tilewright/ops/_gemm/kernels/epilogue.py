"""An epilogue's steps take the fp32 accumulator to the output."""

import triton
import triton.language as tl

from tilewright.ops._gemm.kernels.arguments import Activate, Epilogue, LinearCombination, Sizes
from tilewright.ops._gemm.kernels.tiles import load_addend


@triton.jit
def finish(
    acc: tl.tensor,
    epilogue: Epilogue,
    sizes: Sizes,
    batch: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
) -> tl.tensor:
    OUT_TYPE: tl.constexpr = epilogue.out.ptr.dtype.element_ty
    for index in tl.static_range(epilogue.step_count):
        acc = epilogue.steps[index].apply(
            epilogue.steps[index], acc, sizes, (batch, rows, cols), OUT_TYPE
        )
    return acc.to(OUT_TYPE)


@triton.jit
def linear_combination(
    step: LinearCombination, acc: tl.tensor, sizes: Sizes, at: tl.tuple, OUT_TYPE: tl.constexpr
) -> tl.tensor:
    if step.alpha is not None:
        acc *= step.alpha
    if step.addend.ptr is not None:
        addend = load_addend(step.addend, sizes, at[0], at[1], at[2])
        if step.beta is not None:
            addend *= step.beta
        acc += addend
    return acc


@triton.jit
def activate(
    step: Activate, acc: tl.tensor, sizes: Sizes, at: tl.tuple, OUT_TYPE: tl.constexpr
) -> tl.tensor:
    return step.function(acc, OUT_TYPE)
