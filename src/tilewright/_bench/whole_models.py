"""Whole models under our backend, beside eager and Inductor's max-autotune."""

import json
import sys
from collections.abc import Callable, Iterator
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from tilewright._bench import networks
from tilewright._bench.fresh import in_new_process, largest_error, require, wall_s
from tilewright._bench.kernels import INDUCTOR_ENVIRONMENT, Row

SIDES: dict[str, dict[str, Any]] = {
    "tilewright": {"backend": "tilewright"},
    "inductor": {"mode": "max-autotune-no-cudagraphs"},
}
ROUNDS = 15
ROUND_S = 0.03


def against_inductor(where: torch.device, name: str) -> Iterator[Row]:
    require(*["torchvision" if name == "resnet50" else "transformers"] * 2)
    found = {}
    for side in SIDES:
        with TemporaryDirectory() as caches:
            variables = INDUCTOR_ENVIRONMENT if side == "inductor" else {}
            found[side] = in_new_process(__spec__.name, [name, side], caches, **variables)
        print(f"{side}: {found[side]}", file=sys.stderr)  # the peer takes minutes
    ours, theirs = found.values()
    yield {
        "model": name,
        "inductor_first_s": theirs["first_s"],
        "tilewright_first_s": ours["first_s"],
        "inductor_us": theirs["time_us"],
        "tilewright_us": ours["time_us"],
        "over_inductor_speed": theirs["time_us"] / ours["time_us"],
        "over_eager_speed": ours["eager_us"] / ours["time_us"],
        "error_over_eagers": ours["error_over_eagers"],
    }


def measure(name: str, side: str) -> dict[str, float]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, forward, given = getattr(networks, name)()
    model.bfloat16()
    args = [value.bfloat16() if value.is_floating_point() else value for value in given]
    torch.set_grad_enabled(model.training)
    eager, compiled = (_step(model, f) for f in (forward, torch.compile(forward, **SIDES[side])))
    eager(*args)  # starts CUDA's libraries
    first_s = wall_s(compiled, args)
    figures = {"time_us": _replay_us(compiled, args), "eager_us": _replay_us(eager, args)}
    results = compiled(*args), eager(*args)
    model.float()
    exact = eager(*(value.float() if value.is_floating_point() else value for value in args))
    errors = [largest_error(result, exact) for result in results]
    return {"first_s": first_s, **figures, "error_over_eagers": errors[0] / errors[1]}


def _step(model: torch.nn.Module, forward: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def step(*args: Tensor) -> list[Tensor]:
        result = forward(*args)
        gradients = torch.autograd.grad(result, [*model.parameters()]) if model.training else ()
        return [result.detach(), *gradients]

    return step


def _replay_us(step: Callable[..., Any], args: list[Tensor]) -> float:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        wall_s(step, args, calls=2)
    with torch.cuda.graph(graph, stream=stream):
        step(*args)
    calls = max(int(ROUND_S / wall_s(graph.replay, (), calls=2) * 2), 1)
    return 1e6 * median(wall_s(graph.replay, (), calls) for _ in range(ROUNDS)) / calls


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
