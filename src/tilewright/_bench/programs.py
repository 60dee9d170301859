"""Each program is one training step of an unmodified library. The launcher decides who tunes it.

Run as `python -m tilewright._bench.programs NAME FOLDER [PICKS_TO_RACE]`.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from tilewright._bench.fresh import wall_s
from tilewright._gpu.race import race

HEADS = (2, 2048, 8, 128)


def randn(*shape: int, scale: float = 1.0) -> Tensor:
    return (scale * torch.randn(shape, device="cuda")).bfloat16()


def qkv() -> list[Tensor]:
    return [randn(*HEADS), normalize(randn(*HEADS), dim=-1), randn(*HEADS)]


def _experts() -> list[Tensor]:
    weights, chosen = randn(2048, 8).softmax(-1).topk(2)
    matrices = randn(8, 1024, 512, scale=0.04), randn(8, 512, 512, scale=0.04)
    return [randn(2048, 512), *matrices, chosen.int(), weights]


def _ternary() -> list[Tensor]:
    activations = torch.randint(-99, 99, (512, 2048), device="cuda", dtype=torch.int8)
    return [activations, torch.randint(0, 255, (512, 1024), device="cuda", dtype=torch.uint8)]


# By name: a module, its function, and the inputs.
PROGRAMS: dict[str, tuple[str, str, Callable[[], list[Tensor]]]] = {
    "chunk_gla": ("fla.ops.gla", "chunk_gla", lambda: [*qkv(), logsigmoid(randn(*HEADS))]),
    "chunk_retention": ("fla.ops.retention", "chunk_retention", qkv),
    "chunk_delta_rule": (
        "fla.ops.delta_rule",
        "chunk_delta_rule",
        lambda: [*qkv(), randn(*HEADS[:3]).sigmoid()],
    ),
    "liger_mlp": (
        "liger_kernel.ops.mlp",
        "LigerMLPFunction",
        lambda: [randn(2, 1024, 1024), *(randn(1024, 1024, scale=0.03) for _ in range(3))],
    ),
    "liger_dyt": (
        "liger_kernel.ops.dyt",
        "LigerDyTFunction",
        lambda: [randn(2048, 4096), randn(1), randn(4096), randn(4096)],
    ),
    "liger_moe": ("liger_kernel.ops.fused_moe", "LigerFusedMoEFunction", _experts),
    "liger_int8int2": ("liger_kernel.ops.experimental.mm_int8int2", "matmul", _ternary),
}


def _step(function: Any, inputs: list[Tensor], results: list[Tensor]) -> None:
    out = function(*inputs)
    out = out[0] if isinstance(out, tuple) else out
    results[:] = [out.detach()]
    if out.requires_grad:
        results += torch.autograd.grad(out, [x for x in inputs if x.requires_grad], out.detach())


def _autotuned_launches(step: Callable[[], None]) -> list[tuple[Any, Any, Any, Any]]:
    """Each comes with its kernel, its arguments and its chosen config."""
    from triton.runtime import Autotuner

    launches, run = [], Autotuner.run

    def noting(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = run(tuner, *args, **kwargs)
        launches.append((tuner.fn, args, kwargs, tuner.best_config.all_kwargs()))
        return kernel

    Autotuner.run = noting
    try:
        step()
    finally:
        Autotuner.run = run
    return launches


def _measure(name: str, folder: str, rival_picks: str = "") -> dict[str, Any]:
    module, attribute, make_inputs = PROGRAMS[name]
    function = getattr(import_module(module), attribute)
    torch.manual_seed(0)
    inputs = [x.requires_grad_(x.is_floating_point()) for x in make_inputs()]
    results: list[Tensor] = []
    step = partial(_step, getattr(function, "apply", function), inputs, results)
    first_s = wall_s(step, ())
    torch.save(results, Path(folder, "results.pt"))
    launches, times_us = _autotuned_launches(step), []
    for (kernel, args, kwargs, ours), theirs in zip(
        launches, json.loads(rival_picks or "[]"), strict=False
    ):
        runs = {str(c): partial(kernel.run, *args, **kwargs, **c) for c in (theirs, ours)}
        raced = race(runs, inputs[0].device)
        times_us.append((raced[str(theirs)], raced[str(ours)]))
    picks = [launch[3] for launch in launches]
    return {"first_s": first_s, "picks": picks, "rival_and_own_us": times_us}


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
