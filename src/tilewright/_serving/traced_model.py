"""Lists the backend's problems for a language model, by tracing it with fake weights."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tilewright._cases.posed import Posed
from tilewright._compiler.listing import tasks_of
from tilewright._core import settings
from tilewright._core.errors import NoKernelError
from tilewright._core.search import buckets
from tilewright._gpu.probe import current_gpu, probe
from tilewright._gpu.program import TORCH_DTYPES
from tilewright._models import skeleton
from tilewright._torch.fakes import faked
from tilewright._tuner import policy
from tilewright._tuner.buckets import start_early
from tilewright._tuner.task import Task
from tilewright.ops._fused.families import MAX_NORM_ROWS

# A graph has one form for a single row, one for few, and one for many or a number that varies.
FEW, MANY = (2, 8), (1, 1024)  # sequences, and the length of each


def problems(
    document: dict[str, Any], dtype: str, counts: list[int], known: list[Posed]
) -> tuple[list[Posed], set[str]]:
    """List the problems of each of `counts` tokens, with remarks on what is missing.

    The `known` problems compile meanwhile, as a trace keeps only one core busy.
    """
    where = current_gpu() or torch.device("cpu")
    if (device := probe(where)) is None:
        return [], {"the backend's fusions are not listed, as they depend on the GPU"}
    for posed in known:
        with suppress(NoKernelError):  # its own row will say so
            start_early(posed.task(device), reuses=True)
    found, remarks = list[Posed](), set[str]()
    try:
        for tokens, task in _traced(document, dtype, where, counts[-1]):
            if task.problem.rows is None or (task.op == "matmul" and task.problem.batch > 1):
                remarks.add("batched products and convolutions are not tuned; record the program")
                continue
            found += _for_each_count(task, tokens, counts, dtype == "tf32")
    except Exception as error:  # it is someone else's code
        cause = " ".join(str(error).split())[:200]
        remarks.add(f"the backend's fusions are not tuned, as the model does not trace ({cause})")
    return found, remarks


def _traced(
    document: dict[str, Any], dtype: str, where: torch.device, most: int
) -> list[tuple[int, Task[Any]]]:
    model = skeleton.build(document, attention=None)[0].eval()
    _keep_distinct_layers(model)
    skeleton.cast_as_loaded(model, TORCH_DTYPES.get(dtype, torch.float32))
    found = []
    exactly = settings.overriding(buckets=False)
    with faked(model, where), torch.no_grad(), policy.whatever_is_stored(), exactly:
        for shape in [(1, 1), FEW, MANY][: 1 if most == 1 else None]:
            words = torch.zeros(shape, dtype=torch.long, device=where)
            found += [(words.numel(), task) for task in tasks_of(model, input_ids=words)]
    return found


def _keep_distinct_layers(model: nn.Module) -> None:
    """Keep one layer of each kind, and one more that follows them, as a trace grows with them."""
    for layers in [m for name, m in model.named_modules() if name.rpartition(".")[2] == "layers"]:
        if isinstance(layers, nn.ModuleList):
            kinds = [[(n, p.shape) for n, p in layer.named_parameters()] for layer in layers]
            del layers[max(map(kinds.index, kinds), default=0) + 2 :]


def _for_each_count(task: Task[Any], traced: int, counts: list[int], tf32: bool) -> Iterator[Posed]:
    problem = replace(task.problem, tf32=True) if tf32 else task.problem
    if traced == 1:
        yield Posed(task.op, problem)
        return
    is_for_few = getattr(problem, "norm", None) is not None
    for tokens in counts[1:]:
        if not is_for_few or buckets.of_side(tokens) <= MAX_NORM_ROWS:
            rows = max(problem.rows // traced, 1) * tokens  # experts have several for a token
            yield Posed(task.op, problem.with_rows(rows))
