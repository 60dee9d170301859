"""Our dense kernels race PyTorch's."""

import csv
import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from statistics import median
from typing import Any

import torch

from tilewright._bench.fresh import wall_s
from tilewright._cases.cases import AnyCase, Case
from tilewright._core.settings import settings
from tilewright._gpu.probe import probe_gpu
from tilewright._gpu.race import race
from tilewright._gpu.timer import Run
from tilewright._tuner.buckets import choose, start_early
from tilewright._tuner.task import Task

Row = dict[str, Any]

# Inductor is at its best on Hopper only with its TMA templates on.
INDUCTOR_ENVIRONMENT = {"ENABLE_PERSISTENT_TMA_MATMUL": "1", "ENABLE_TEMPLATE_TMA_STORE": "1"}
LARGE_FLOPS, TURN_S = 3e10, 1.0


def shapes(suite: str) -> list[tuple[int, ...]]:
    return [tuple(map(int, row)) for row in cells(suite)]


def cells(suite: str) -> list[list[str]]:
    return [list(row.values()) for row in records(suite)]


def records(suite: str) -> list[dict[str, str]]:
    lines = (files(__package__) / "shapes" / f"{suite}.csv").read_text().splitlines()
    return list(csv.DictReader(lines))


def against_torch(theirs: Run, ours: Run, where: torch.device, **others: Run) -> dict[str, float]:
    """The figures are PyTorch's time, and each rival's speed against it."""
    rivals = {
        "triton": settings(backends="triton")(ours),
        "both": settings(backends="triton,torch")(ours),
    }
    figures: dict[str, float] = {}
    # In pairs: a kernel that ran under two names would find its instructions cached more often.
    for name, rival in (rivals | others).items():
        torch_us, rival_us = race({"torch": theirs, name: rival}, where).values()
        figures |= {"torch_us": torch_us, f"{name}_speed": torch_us / rival_us}
    return figures


def max_autotune(function: Callable[..., Any]) -> Callable[..., Any]:
    os.environ.update(INDUCTOR_ENVIRONMENT)
    torch.compiler.reset()  # past a few shapes, Dynamo would quietly run the function eagerly
    return torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)


def products(
    where: torch.device, suite: str, op: str = "mm", dtype: str = "bf16", layout: str = "nt"
) -> Iterator[Row]:
    cases = [Case(op, sizes, dtype, layout) for sizes in shapes(suite)]
    for case in cases:
        start_early(task_here(case, where))
    for case in cases:
        yield compare(case, where)


def sustained(where: torch.device) -> Iterator[Row]:
    """Each side runs back to back for TURN_S, twice, after the other and after itself."""
    cases = [Case("mm", sizes) for sizes in shapes("dense")]
    for case in (c for c in cases if min(c.sizes) >= 1024 and c.problem().flops >= LARGE_FLOPS):
        args = case.arguments(where)
        theirs, ours = partial(case.eager(), *args), partial(case.ours(), *args)
        with settings(backends="triton"):
            calls = int(TURN_S * 1e6 / race({"theirs": theirs, "ours": ours}, where)["theirs"])
            turns = (theirs, theirs, ours, ours, theirs)  # the first brings the card to its limit
            _, a, b, c, d = (wall_s(run, (), calls) for run in turns)
        row: Row = {"shape": case.shape, "torch_us": 1e6 * (a + d) / 2 / calls}
        yield row | {"triton_speed": (a + d) / (b + c), "kernel": _our_kernel(case, where)}


def fused(where: torch.device, with_inductor: bool = False) -> Iterator[Row]:
    for sizes in shapes("fused"):
        yield compare(Case("linear", sizes, activation="gelu"), where, with_inductor)


def timer_against_itself(where: torch.device) -> Iterator[Row]:
    for sizes in ((256, 256, 256), (1024, 1024, 1024), (64, 4096, 4096), (4096, 4096, 4096)):
        case = Case("mm", sizes)
        run = partial(case.eager(), *case.arguments(where))
        races = [race({"first": run, "second": run}, where) for _ in range(10)]
        gaps = [100 * (max(times.values()) / min(times.values()) - 1) for times in races]
        yield {
            "shape": case.shape,
            "time_us": races[0]["first"],
            "median_gap_percent": median(gaps),
            "worst_of_10_percent": max(gaps),
        }


def task_here(case: AnyCase, where: torch.device) -> Task[Any]:
    return case.task(probe_gpu(where.index))


def compare(case: AnyCase, where: torch.device, with_inductor: bool = False) -> Row:
    args = case.arguments(where)
    others = {"inductor": partial(max_autotune(case.eager()), *args)} if with_inductor else {}
    speeds = against_torch(
        partial(case.eager(), *args), partial(case.ours(), *args), where, **others
    )
    return {"shape": case.shape, **speeds, "kernel": _our_kernel(case, where)}


def _our_kernel(case: AnyCase, where: torch.device) -> str:
    with settings(backends="triton"):
        return case.problem().summary(choose(task_here(case, where), where).candidate)
