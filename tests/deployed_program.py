"""A user's program, for the tests that record, tune and ship. It has no `__main__` guard."""

import json
import sys

import torch
import triton
import triton.language as tl

import tilewright
from tilewright import ops

configs = []
for block in (16, 64, 256):
    configs.append(triton.Config({"BLOCK": block}))


@triton.heuristics({"HAS_TAIL": lambda arguments: arguments["n"] % 16 > 0})
@triton.autotune(configs, key=["n"])
@triton.jit
def gather(x, picks, out, n, KIND: tl.constexpr, HAS_TAIL: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + tl.load(picks + places, places < n, 0))
    tl.store(out + places, values.to(KIND), places < n)


def hidden_kernel():
    @triton.autotune(configs, key=[])
    @triton.jit
    def clear(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), 0.0)

    return clear


where = "cuda" if torch.cuda.is_available() else "cpu"
x, picks = torch.full((2, 300), 1234.5, device=where), torch.arange(300, device=where)
gather[lambda values: (triton.cdiv(300, values["BLOCK"]),)](x[0], picks, x[1], 300, KIND=tl.float32)
if sys.argv[1:] == ["all"]:
    hidden_kernel()[(1,)](x)
a, images = (torch.ones(s, device=where, dtype=torch.half) for s in ((48, 256), (2, 32, 6, 6)))
calls = [(ops.linear, a, a, a[0, :48]), (ops.conv2d, images, images[:, :, :2, :2])]
calls += [(ops.mixed_mm, a, a.T.to(torch.int8))]
with tilewright.settings(backends="triton"):
    assert all((op(*arguments) >= 32).all() for op, *arguments in calls)
    choices = [tilewright.explain(*call).choice.name for call in calls]
print(json.dumps([gather.fn.best_config.kwargs, *choices]))
