"""A program that uses only the public interface. Releases have tuned it for `fixtures/released`.

The kernel's text is part of what they stored, so leave it as it is, comments included.
"""

import sys

import torch
import triton
import triton.language as tl

import tilewright
from tilewright import ops


@triton.jit
def doubled(x):
    # A config names this function.
    return 2 * x


@triton.jit
def summed(x):
    return x + x


@triton.heuristics({"EVEN": lambda given: given["n"] % given["BLOCK"] == 0})  # no mask if so
@triton.jit
def apply(x, out, n, BLOCK: tl.constexpr, FUNCTION: tl.constexpr, EVEN: tl.constexpr):
    """Doubles x."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)  # one block a program
    tl.store(out + at, FUNCTION(tl.load(x + at, EVEN | (at < n))), at < n)


def reference(x, out, n):
    """Returns the right result."""
    return x + x


def dense():
    x, weight, bias = torch.ones(24, 32).half(), torch.ones(16, 32).half(), torch.ones(16).half()
    assert (ops.mm(x, weight.T) == 32).all()
    assert (ops.bmm(x.view(2, 12, 32), weight.view(2, 32, 8)) == 32).all()
    assert (ops.addmm(bias, x, weight.T, alpha=2, beta=3) == 67).all()
    assert (ops.linear(x, weight, bias, activation="relu", residual=bias) == 34).all()


def others():
    x, one = torch.ones(32, 64).half(), torch.ones(())
    fp8, int8 = x.to(torch.float8_e4m3fn), x.to(torch.int8)
    assert (ops.scaled_mm(fp8, fp8.T, one, one) == 64).all()
    assert (ops.int8_mm(int8, int8.T) == 64).all()
    assert (ops.mixed_mm(x.view(8, 256), ops.pack_int4(int8.view(256, 8)), x[:2, :8]) == 256).all()
    assert (ops.grouped_mm(x, x.view(2, 64, 16), torch.tensor([5, 32]).int()) == 64).all()
    assert (ops.conv2d(x.view(2, 16, 8, 8), x.view(32, 16, 2, 2), activation="relu") == 64).all()


def kernel():
    for tuner in (plain, checked):
        x, out = torch.ones(100), torch.zeros(100)
        tuner[lambda config: (triton.cdiv(100, config["BLOCK"]),)](x, out, 100)
        assert (out == 2).all()


def fused():
    x, weight = torch.ones(24, 32).half(), torch.ones(16, 32).half()
    assert (ops.gated_linear(x, weight, weight, activation="relu") == 1024).all()


def function():
    x = torch.ones(100)

    def twice(config):
        out = torch.empty(100)
        apply[(triton.cdiv(100, config["BLOCK"]),)](x, out, 100, FUNCTION=doubled, **config)
        return out

    result = tilewright.tune(twice, [{"BLOCK": 32}, {"BLOCK": 64}], key={"n": 100})
    assert (twice(result.best) == 2).all()


if hasattr(tilewright, "autotune"):
    configs = [triton.Config({"BLOCK": n, "FUNCTION": f}) for n, f in ((32, doubled), (64, summed))]
    plain = tilewright.autotune(configs, ["n"])(apply)
    checked = tilewright.autotune(configs, ["n"], verify=reference, bucket={"n": "pow2"})(apply)

if __name__ == "__main__":
    for part in sys.argv[1:]:
        globals()[part]()
