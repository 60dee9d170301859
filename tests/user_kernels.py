"""Kernels as the decorator's users write them, and ways to decide which config is the fastest."""

import logging
import textwrap
from pathlib import Path

import torch
import triton
import triton.language as tl
from helpers import WHERE

import tilewright


@triton.jit
def add_one(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


@triton.jit
def atomic_sum(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total, tl.sum(tl.load(x + at, at < n, 0.0)))


@triton.jit
def row_sums(x, out, n, BLOCK: tl.constexpr, SKIP_TAIL: tl.constexpr = False):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n - SKIP_TAIL * (n % BLOCK), BLOCK):
        at = start + tl.arange(0, BLOCK)
        total += tl.load(x + tl.program_id(0) * n + at, at < n, 0.0)
    tl.store(out + tl.program_id(0), tl.sum(total))


@triton.jit
def add_through_table(table, n, BLOCK: tl.constexpr):
    x = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)) + tl.arange(0, BLOCK)
    tl.store(x, tl.load(x, tl.arange(0, BLOCK) < n) + 1, tl.arange(0, BLOCK) < n)


def blocks(*sizes, **fields):
    return [triton.Config({"BLOCK": size}, **fields) for size in sizes]


def cover(n):
    return lambda values: (triton.cdiv(n, values["BLOCK"]),)


def zeros(*shape, **options):
    return torch.zeros(shape, device=WHERE, **options)


def ramp(n):
    return torch.arange(1.0, n + 1, device=WHERE)


class Judge:
    """A do_bench that launches once, and scores the BLOCK that its grid saw. The largest wins."""

    def __init__(self, score=lambda block: 1 / block):
        self.score, self.judged = score, []

    def grid(self, n=None, programs=None):
        def grid(values):
            self._block = values["BLOCK"]
            return (programs or triton.cdiv(n, self._block),)

        return grid

    def __call__(self, call, quantiles):
        call()
        self.judged.append(self._block)
        return [self.score(self._block)] * len(quantiles)

    def tuned(self, kernel, configs, key=("n",), **options):
        return tilewright.autotune(configs, list(key), do_bench=self, **options)(kernel)

    def double(self, kernel, n=100):
        """Launches a tuned `double`, and returns the blocks that were judged for it."""
        x, out, self.judged = ramp(n), zeros(n), []
        kernel[self.grid(n)](x, out, n)
        assert torch.equal(out, 2 * x)
        return sorted(self.judged)


def winner(kernel):
    return kernel.best_config.kwargs["BLOCK"]


FRONTS = ["kernel", "function"]


def tune_and_launch(front, kernel, configs, grid, *args, **options):
    """Tunes one launch, by the decorator or as a function, makes it, and gives the winner."""
    if front == "kernel":
        tuner = tilewright.autotune(configs, ["n"], **options)(kernel)
        tuner[grid](*args)
        return tuner.best_config.kwargs

    def launch(config):
        kernel[grid](*args, **config.all_kwargs())

    best = tilewright.tune(launch, configs, key={"n": str(args[-1])}, **options).best
    launch(best)
    return best.kwargs


def script(folder, body, name="script.py", compiles=False):
    """A file, since Triton reads a kernel's source. It can use all that is in this module.

    If it `compiles`, then without a GPU its kernels are compiled for an H100 and never launched.
    """
    path = folder / name
    header = f"import sys\nsys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    header += "import compile_only\n" if compiles else ""
    path.write_text(header + "from user_kernels import *\n" + textwrap.dedent(body))
    return str(path)


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]
