"""`tilewright.autotune` races `triton.autotune` on a plain GEMM."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import torch
import triton

import tilewright
from tilewright._bench.fresh import in_new_process, wall_s
from tilewright._bench.kernels import Row
from tilewright._bench.plain_gemm import CONFIGS, KEY, arguments, gemm, grid
from tilewright._gpu.race import race

SHAPES = (
    (512, 4096, 4096),
    (4096, 4096, 4096),
    (64, 4096, 14336),
    (2048, 6144, 4096),
    (4096, 768, 3072),
    (1024, 1024, 1024),
    (16, 14336, 4096),
)


def shape_after_shape(where: torch.device) -> Iterator[Row]:
    stock, ours = map(_measured, ("stock", "tune"))
    for sizes, theirs, mine in zip(SHAPES, stock, ours, strict=True):
        picks = {index: CONFIGS[index].all_kwargs() for index in (theirs["pick"], mine["pick"])}
        args = arguments(*sizes)
        times_us = race({str(i): partial(gemm[grid], *args, **c) for i, c in picks.items()}, where)
        yield {
            "shape": "x".join(map(str, sizes)),
            "stock_s": theirs["took_s"],
            "tilewright_s": mine["took_s"],
            "times_sooner": theirs["took_s"] / mine["took_s"],
            "pick_speed": times_us[str(theirs["pick"])] / times_us[str(mine["pick"])],
        }


def warm_launch(where: torch.device) -> Iterator[Row]:
    """Rivals take turns, as a host's speed drifts."""
    args, configs, calls = arguments(64, 64, 64), CONFIGS[:2], 100
    ours, stock = (tune(configs, KEY)(gemm) for tune in (tilewright.autotune, triton.autotune))
    rivals = [
        lambda: gemm[grid](*args, BLOCK_M=32, BLOCK_N=32, BLOCK_K=16, num_stages=1, num_warps=2),
        lambda: ours[grid](*args),
        lambda: stock[grid](*args),
    ]
    turns = [[1e6 * wall_s(f, (), calls, wait=False) / calls for f in rivals] for _ in range(101)]
    yield {
        "bare_us": median(turn[0] for turn in turns),
        "tilewright_adds_us": median(turn[1] - turn[0] for turn in turns),
        "stock_adds_us": median(turn[2] - turn[0] for turn in turns),
    }


def background(where: torch.device) -> Iterator[Row]:
    yield {"bare_first_launch_s": _measured("bare")[0]["took_s"], **_measured("background")}


def _measured(kind: str) -> Any:
    with tempfile.TemporaryDirectory() as caches:
        return in_new_process(__name__, [kind], caches)


def _time_shapes(kind: str) -> Iterator[Row]:
    if kind == "bare":
        launch = partial(gemm[grid], **CONFIGS[0].all_kwargs())
        yield {"took_s": wall_s(launch, arguments(*SHAPES[0]))}
        return
    kernel = (triton.autotune if kind == "stock" else tilewright.autotune)(CONFIGS, KEY)(gemm)
    for sizes in SHAPES:
        took_s = wall_s(kernel[grid], arguments(*sizes))
        yield {"took_s": took_s, "pick": CONFIGS.index(kernel.best_config)}


def _time_background() -> Row:
    kernel, args = tilewright.autotune(CONFIGS, KEY)(gemm), arguments(*SHAPES[0])
    calls_s = []
    with tilewright.settings(mode="background"):
        while not kernel.cache:
            calls_s.append(wall_s(kernel[grid], args))
            time.sleep(0.01)
    return {
        "cold_call_s": calls_s[0],
        "slowest_meanwhile_s": max(calls_s[1:-1], default=0.0),
        "call_that_times_s": calls_s[-1],
    }


if __name__ == "__main__":
    kind = sys.argv[1]
    print(json.dumps(_time_background() if kind == "background" else list(_time_shapes(kind))))
