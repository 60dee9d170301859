"""`gated_linear` races one cuBLAS product over both weights, and one pointwise kernel after it."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewright import ops
from tilewright._bench.inference import compare
from tilewright._bench.kernels import Row, shapes


def gated(where: torch.device) -> Iterator[Row]:
    for m, n, k in shapes("gated"):
        x = torch.randn(m, k, dtype=torch.bfloat16, device=where)
        weights = torch.randn(2 * n, k, dtype=torch.bfloat16, device=where) * k**-0.5
        torch.compiler.reset()  # past a few shapes, Dynamo would quietly run the function eagerly
        theirs = partial(torch.compile(_swiglu, dynamic=False), x, weights)
        yield compare(f"{m}x{n}x{k}", theirs, ops.gated_linear, x, *weights.chunk(2))


def _swiglu(x: Tensor, weights: Tensor) -> Tensor:
    gate, up = (x @ weights.T).chunk(2, -1)
    return torch.nn.functional.silu(gate) * up
