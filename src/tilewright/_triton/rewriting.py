"""Marked PTX is rewritten between Triton's code generator and the assembler."""

from functools import cache
from typing import Any

from triton.backends.nvidia.compiler import CUDABackend

from tilewright._triton import clusters, im2col, narrow


@cache
def install_rewriting() -> None:
    """PTX without marks passes unchanged."""
    stock = CUDABackend.make_ptx

    def make_ptx(*args: Any, **kwargs: Any) -> str:
        return narrow.rewrite(clusters.rewrite(im2col.rewrite(stock(*args, **kwargs))))

    CUDABackend.make_ptx = make_ptx
