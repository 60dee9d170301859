"""A `Runner` holds one network under one compiler, in a process that the race has started."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tilewright._bench import language_models, networks
from tilewright._bench.fresh import captured, largest_error, wall_s

COMPILERS: dict[str, dict[str, Any]] = {
    "tilewright": {"backend": "tilewright"},
    "unexplored": {"backend": "tilewright"},  # in a process that explores nothing
    "default": {},
    "max-autotune": {"mode": "max-autotune-no-cudagraphs"},
}
# Long enough for the card to settle at the clock that its power limit allows this work.
ROUND_S = 0.2

Step = Callable[[], list[Tensor]]


class Runner:
    def __init__(self, network: str, compiler: str) -> None:
        """`network` names a function that builds one, and then any arguments of that."""
        name, *arguments = network.split()
        build = getattr(networks, name, None) or getattr(language_models, name)
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        with torch.device("cuda"):
            self._model, forward, given = build(*arguments)
        self._model.bfloat16()
        calls = given if isinstance(given, list) else [given]
        self._calls = [_cast(args, torch.bfloat16) for args in calls]
        torch.set_grad_enabled(self._model.training)
        compiled = torch.compile(forward, fullgraph="flex" not in arguments, **COMPILERS[compiler])
        self._steps = {"eager": self._step(forward), "compiled": self._step(compiled)}
        self._graphs: dict[str, torch.cuda.CUDAGraph] = {}

    def call_s(self, step: str) -> float:
        return wall_s(self._steps[step], ())

    def plain_us(self, step: str) -> float:
        """Time a step as a user calls it, with the host's time."""
        return _steady_us(self._steps[step])

    def replay_us(self, step: str) -> float:
        if step not in self._graphs:
            self._graphs[step] = captured(self._steps[step])
        return _steady_us(self._graphs[step].replay)

    def peak_bytes(self) -> int:
        torch.cuda.reset_peak_memory_stats()
        self.call_s("compiled")
        return torch.cuda.max_memory_allocated()

    def release(self) -> None:
        self._graphs.clear()
        torch.cuda.empty_cache()

    def errors(self) -> dict[str, float]:
        """The reference has the same weights in fp32, which the model is left with."""
        self.release()
        results = {name: step() for name, step in self._steps.items()}
        self._model.float()
        self._calls = [_cast(args, torch.float32) for args in self._calls]
        exact = self._steps["eager"]()
        return {name: largest_error(result, exact) for name, result in results.items()}

    def _step(self, forward: Callable[..., Tensor]) -> Step:
        parameters = [*self._model.parameters()] if self._model.training else []

        def step() -> list[Tensor]:
            results = []
            for args in self._calls:
                result = forward(*args)
                gradients = torch.autograd.grad(result, parameters) if parameters else ()
                results += [result.detach(), *gradients]
            return results

        return step


_runner = cache(Runner)


def answer(network: str, compiler: str, method: str, *args: Any) -> Any:
    return getattr(_runner(network, compiler), method)(*args)


def _steady_us(run: Callable[[], Any]) -> float:
    calls = max(int(ROUND_S / wall_s(run, (), calls=4) * 4), 1)
    return 1e6 * wall_s(run, (), calls) / calls


def _cast(tensors: Any, dtype: torch.dtype) -> list[Tensor]:
    return [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors]
