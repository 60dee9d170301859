"""Prints the ways of calling a kernel in which our launch differs from `triton.autotune`'s.

It needs a process of its own, as the interpreter's kernels are launched another way.
"""

import compile_only  # noqa: F401
import triton
import triton.language as tl
from triton import Config
from user_kernels import zeros

import tilewright


@triton.jit
def fill(x, n, BLOCK: tl.constexpr, value=3, MASK: tl.constexpr = True):
    at = tl.arange(0, BLOCK)
    tl.store(x + at, value, (at < n) & MASK)


@triton.jit
def like_options(x, debug: tl.constexpr, num_warps: tl.constexpr, num_ctas: tl.constexpr, n):
    tl.store(x, n + num_warps + num_ctas + debug)


x, block = zeros(64), {"BLOCK": 32}
CALLS = {
    "by position": (fill, block, (x, 9), {}),
    "by keyword": (fill, block, (), {"value": 5, "n": 9, "x": x, "MASK": False}),
    "past a default": (fill, block, (x,), {"n": 9, "MASK": False}),
    "a config's value past a default": (fill, block | {"MASK": False}, (x, 9), {}),
    "the caller's block": (fill, {}, (x, 9, 16, 5), {}),
    "the caller's option": (fill, block, (x, 9), {"enable_fp_fusion": False}),
    "the config's option": (fill, block | {"enable_fp_fusion": False}, (x, 9), {}),
    "attributes over kwargs": (fill, block | {"num_warps": 8, "num_ctas": 2}, (x, 9), {}),
    "an option's name by position": (like_options, {}, (x, True), {"n": 9}),
    "an option's name by keyword": (like_options, {}, (x,), {"debug": True, "n": 9}),
    "missing": (fill, block, (x,), {}),
    "too many": (fill, {}, (x, 9, 16, 5, True, 0), {}),
    "twice by position": (fill, block, (x, 9, 16), {}),
    "twice by keyword": (fill, block, (x, 9), {"BLOCK": 16}),
    "the caller's num_ctas": (fill, block, (x, 9), {"num_ctas": 1}),
    "a second grid": (fill, block, (x, 9), {"grid": (1,)}),
    "unknown": (fill, block, (x, 9), {"colour": 1}),
    "no name": (fill, block, (x, 9), {"a b": 1}),
}


def outcome(kernel, args, kwargs):
    """The binary and its arguments, or the kind of error."""
    bound = []
    try:
        binary = kernel[lambda values: bound.extend(values.items()) or (1,)](*args, **kwargs)
    except (TypeError, KeyError) as error:
        return type(error)
    return binary.hash, [(name, "x" if value is x else value) for name, value in bound]


def outcomes(autotune, jit, values, args, kwargs):
    config = Config(dict(values), num_warps=2, num_stages=2)
    kernel = autotune([config], ["n"])(jit)
    yield outcome(kernel, args, kwargs)
    yield outcome(kernel, args, kwargs)
    config.num_warps = 1
    config.kwargs |= {"value": 7} if jit is fill else {}
    yield outcome(kernel, args, kwargs)
    config.kwargs = dict(values) | ({"MASK": False} if jit is fill else {})
    yield outcome(kernel, args, kwargs)
    config.kwargs = dict(values)
    yield outcome(kernel, args, kwargs)
    keywords = []
    jit.add_pre_run_hook(lambda *_, **given: keywords.extend(given))
    yield outcome(kernel, args, kwargs), sorted(keywords)
    jit.pre_run_hooks.clear()


for name, call in CALLS.items():
    ours, stock = ([*outcomes(tuner.autotune, *call)] for tuner in (tilewright, triton))
    if ours != stock:
        print(name, ours, stock)
