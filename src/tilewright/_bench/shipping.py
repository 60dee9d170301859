"""Measures what a kernel's author gives up by shipping a file of configs, or by fixing the bits."""

import json
import math
import runpy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

import tilewright
from tilewright._bench import plain_gemm, plain_norm, programs
from tilewright._bench.fresh import in_new_process, require
from tilewright._bench.kernels import Row
from tilewright._gpu.race import race

Sizes = tuple[int, ...]

WEIGHTS = ((4096, 4096), (14336, 4096), (4096, 14336))  # N and K, as in Llama-3-8B
UNTUNED_SIZES = 8  # for each weight, and three times as many widths
SEARCHES = 5
LAYER = "chunk_gla"


class Kernel(NamedTuple):
    module: Any  # with CONFIGS, KEY, `arguments` and `grid`
    function: Any
    tuned_sizes: list[Sizes]
    other_sizes: list[Sizes]


def exported(where: torch.device) -> Iterator[Row]:
    """Tune at powers of two, export, and race the file's picks at other sizes against tuning."""
    kernels = _library()
    with TemporaryDirectory() as folder:
        store, file = f"{folder}/store", f"{folder}/tuned.py"
        with tilewright.settings(store=store):
            for kernel in kernels.values():
                for sizes in kernel.tuned_sizes:
                    _tune(kernel, kernel.module.arguments(*sizes))
        command = ["cache", "export", file, "--store", store, "--json"]
        written = in_new_process("tilewright", command, folder)["kernels"]
        config_for = runpy.run_path(file)["config_for"]
    for name, kernel in kernels.items():
        shipped = partial(config_for, name)
        speeds = [_shipped_speed(kernel, shipped, sizes, where) for sizes in kernel.other_sizes]
        figures = {"over_tuning_speed": geometric_mean(speeds), "least": min(speeds)}
        yield {"kernel": name, **written[name], "other_sizes": len(speeds), **figures}


def _library() -> dict[str, Kernel]:
    draw = Random(0)

    def scattered(low: int, high: int, count: int) -> list[int]:
        """Draw one size from each equal part of the range, on a logarithmic scale."""
        ratio = (high / low) ** (1 / count)
        return [round(low * ratio ** (part + draw.random())) for part in range(count)]

    tuned_products: list[Sizes] = [
        (2**power, *weight) for weight in WEIGHTS for power in range(4, 13)
    ]
    products: list[Sizes] = [
        (m, *weight) for weight in WEIGHTS for m in scattered(4, 16384, UNTUNED_SIZES)
    ]
    tuned_widths: list[Sizes] = [(2**power,) for power in range(9, 14)]
    widths: list[Sizes] = [(64 * n,) for n in scattered(4, 320, 3 * UNTUNED_SIZES)]
    return {
        "gemm": Kernel(plain_gemm, plain_gemm.gemm, tuned_products, _untuned(products)),
        "norm": Kernel(plain_norm, plain_norm.norm, tuned_widths, _untuned(widths)),
    }


def _untuned(sizes: list[Sizes]) -> list[Sizes]:
    """Leave out the powers of two."""
    return [each for each in dict.fromkeys(sizes) if not math.log2(each[0]).is_integer()]


def _tune(kernel: Kernel, arguments: Any) -> dict[str, Any]:
    tuned = tilewright.autotune(kernel.module.CONFIGS, kernel.module.KEY)(kernel.function)
    tuned[kernel.module.grid](*arguments)
    return dict(tuned.best_config.all_kwargs())


def _shipped_speed(
    kernel: Kernel, shipped: Callable[..., Any], sizes: Sizes, where: torch.device
) -> float:
    arguments = kernel.module.arguments(*sizes)
    key = dict(zip(kernel.module.KEY, sizes, strict=True))
    configs = {"shipped": shipped(**key), "tuned": _tune(kernel, arguments)}
    launch = partial(kernel.function[kernel.module.grid], *arguments)
    times_us = race({name: partial(launch, **config) for name, config in configs.items()}, where)
    return times_us["tuned"] / times_us["shipped"]


def bitwise(where: torch.device) -> Iterator[Row]:
    """Search into empty stores, and race the winners against each list's first config."""
    require("fla", "fla-core")
    with TemporaryDirectory() as caches:

        def step(name: str, *more: str, **variables: str) -> tuple[Any, list[torch.Tensor]]:
            folder = Path(caches, name)
            folder.mkdir()
            command = ["run", "-m", programs.__name__, LAYER, str(folder), *more]
            variables |= {"TILEWRIGHT_BITWISE": "1", "TILEWRIGHT_STORE": str(folder / "store")}
            report = in_new_process("tilewright", command, caches, **variables)
            return report, torch.load(folder / "results.pt")

        untimed, expected = step("first", TILEWRIGHT_MODE="predict")
        for search in range(1, 1 + SEARCHES):
            report, results = step(str(search), json.dumps(untimed["picks"]))
            first_us, winners_us = map(sum, zip(*report["rival_and_own_us"], strict=True))
            yield {
                "search": search,
                "same_bits": str(all(map(torch.equal, results, expected))),
                "kernels_us": winners_us,
                "over_first_config_speed": first_us / winners_us,
            }
