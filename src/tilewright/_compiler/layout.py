"""`tilewright.choose_layout` races a model in the two memory formats."""

import logging
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor

from tilewright._core.errors import ArgumentError
from tilewright._torch.tensors import memory_format_of, tree_leaves, tree_map_only

logger = logging.getLogger("tilewright")

WARM_UP_CALLS = 2
MIN_ROUNDS = 5
MAX_ROUNDS = 100
BUDGET_S = 0.5


def choose_layout(
    model: torch.nn.Module, *example_inputs: Any, **keyword_inputs: Any
) -> torch.memory_format:
    """The result is the format in which `model` runs faster, for `model.to(memory_format=...)`.

    The model runs as it is given: compiled or not, and with a backward pass if it is in training
    mode and gradients are enabled. The times include converting the inputs, and converting the
    outputs back. Its parameters, buffers and gradients and the random generators are left alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"choose_layout: `model` must be a Module, not {type(model).__name__}")
    inputs = (example_inputs, keyword_inputs)
    tensors = [t for t in tree_leaves(inputs) if isinstance(t, Tensor)]
    tensors += [*model.parameters(), *model.buffers()]
    images = [tensor for tensor in tensors if tensor.dim() == 4]
    if not images:
        return torch.contiguous_format
    given = memory_format_of(images[0])
    if torch.are_deterministic_algorithms_enabled():  # the formats round differently
        return given
    gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
    with torch.random.fork_rng(gpus):
        steps, errors = {}, []
        for layout in (torch.contiguous_format, torch.channels_last):
            step = _step(model, inputs, layout, given)
            try:
                for _ in range(WARM_UP_CALLS):
                    step()
            except RuntimeError as error:  # as from a `view` that only one format allows
                logger.info("choose_layout: the model fails in %s: %s", layout, error)
                errors.append(error)
            else:
                steps[layout] = step
        if not steps:
            raise errors[0]
        times_s = _race(steps, gpus)
    logger.info("choose_layout: seconds for a call, by format: %s", times_s)
    return min(steps, key=times_s.__getitem__)


def _step(
    model: torch.nn.Module, inputs: Any, layout: torch.memory_format, given: torch.memory_format
) -> Callable[[], None]:
    trains = model.training and torch.is_grad_enabled()
    state = {
        name: _laid_out(layout, tensor.detach().clone()).requires_grad_(tensor.requires_grad)
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }
    leaves = [tensor for tensor in state.values() if tensor.requires_grad]
    inputs = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), inputs)

    def step() -> None:
        with torch.set_grad_enabled(trains):
            arguments = tree_map_only(Tensor, partial(_laid_out, layout), inputs)
            outputs = torch.func.functional_call(model, state, *arguments)
            results = [_laid_out(given, t) for t in tree_leaves(outputs) if isinstance(t, Tensor)]
        if leaves and (results := [result for result in results if result.requires_grad]):
            torch.autograd.grad(results, leaves, [r.detach() for r in results], allow_unused=True)

    return step


def _laid_out(layout: torch.memory_format, tensor: Tensor) -> Tensor:
    return tensor.to(memory_format=layout) if tensor.dim() == 4 else tensor


def _race(steps: dict[Any, Callable[[], None]], gpus: set[torch.device]) -> dict[Any, float]:
    """The wall clock decides, since the host's time counts for a model."""

    def now_s() -> float:
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()

    samples: dict[Any, list[float]] = {layout: [] for layout in steps}
    deadline_s = now_s() + BUDGET_S
    for turn in range(MAX_ROUNDS):
        for layout in list(steps)[:: 1 if turn % 2 else -1]:
            start_s = now_s()
            steps[layout]()
            samples[layout].append(now_s() - start_s)
        if turn + 1 >= MIN_ROUNDS and now_s() > deadline_s:
            break
    return {layout: median(times_s) for layout, times_s in samples.items()}
