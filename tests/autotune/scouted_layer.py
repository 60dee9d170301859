"""This layer shows which of its kernels reach Triton's cache before their turn."""

import os
import time
from pathlib import Path

import compile_only  # noqa: F401
import torch
import triton
import triton.language as tl
import user_kernels
from user_kernels import add_one, atomic_sum, blocks, cover, ramp, zeros

import tilewright
from tilewright._autotune.scout import SCOUT
from tilewright._gpu.pool import POOL

N = 48
ahead = []


@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr):
    user_kernels.double(x, out, n, BLOCK)


@triton.jit
def double(x, out, offsets, n, BLOCK: tl.constexpr):
    scale(x, out, n, BLOCK)


first, second, slope, total = (
    tilewright.autotune(blocks(64, 128), ["n"])(kernel)
    for kernel in (double, add_one, scale, atomic_sum)
)


def compiled(dtype):
    """These are the names of the binaries in the cache, one for each config."""
    sources = Path(os.environ["TRITON_CACHE_DIR"]).glob("*/*.ttir")
    done = (path for path in sources if path.with_suffix(".json").exists())
    return sorted(path.stem for path in done if f"ptr<{dtype}>" in path.read_text())


def note_what_is_ahead(dtype):
    if not SCOUT.is_dry_run:
        while SCOUT._listener.is_alive() or POOL._jobs:
            time.sleep(0.02)
        ahead.append(compiled({torch.half: "f16", torch.float: "f32"}.get(dtype, "f64")))


class Layer(torch.autograd.Function):
    """It computes 2x + 1. `extra` runs after the first kernel, and may give the second its size."""

    @staticmethod
    def forward(ctx, x, offsets, extra):
        assert x.device == zeros(1).device and x.is_cuda == torch.cuda.is_available()
        out = torch.empty(N, dtype=x.dtype, device=x.device)
        with torch.cuda.device(x.device.index if x.is_cuda else -1):
            first[cover(N)](x[-N:].contiguous(), out, offsets, N)
        note_what_is_ahead(x.dtype)
        second[cover(N)](out, extra(x, offsets) or N)
        ctx.save_for_backward(x)
        return out, None

    @staticmethod
    def backward(ctx, gradient, _):
        (x,) = ctx.saved_tensors
        out = torch.empty_like(x)
        slope[cover(N)](gradient.contiguous(), out, N)
        note_what_is_ahead(x.dtype)
        total[cover(N)](out, x.new_zeros(1), N)
        add_one[(1,)](x.new_zeros(N), N, BLOCK=256)
        return out, None, None


def step(dtype, offsets=None, extra=lambda *_: None):
    """The result is what was compiled by the end of each pass's first search."""
    ahead.clear()
    x = ramp(N).to(dtype).requires_grad_()
    out, _ = Layer.apply(x, offsets, extra)
    if out.requires_grad:
        out.backward(torch.ones_like(out))
    if x.is_cuda:  # or else nothing is launched
        assert torch.equal(out, 2 * x + 1) and (x.grad is None or (x.grad == 2).all())
    return [" ".join(names) for names in ahead]
