"""Measures exploring: on libraries, from one poor config, and its cost to a warm launch.

Run as `python -m tilewright._bench.exploring KERNEL sweep|explore` for one search.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
import triton

import tilewright
from tilewright._bench import explored_programs, plain_attention, plain_gemm
from tilewright._bench.fresh import in_new_process, require, wall_s
from tilewright._bench.kernels import Row
from tilewright._engines.engines import folder_of
from tilewright._gpu.race import race

SIZES = (16, 32, 64, 128, 256)
# By name: the module, its kernel, the problem, and the knobs of the sweep. The poor config has
# tiles of 32, two warps and one stage.
KERNELS: dict[str, tuple[Any, Any, tuple[int, ...], dict[str, Any]]] = {
    "gemm": (
        plain_gemm,
        plain_gemm.gemm,
        (4096, 4096, 4096),
        {"BLOCK_M": SIZES[1:], "BLOCK_N": SIZES[1:], "BLOCK_K": SIZES[1:4], "num_warps": (2, 4, 8)},
    ),
    "attention": (
        plain_attention,
        plain_attention.attention,
        (32, 4096, 128),
        {"BLOCK_M": SIZES, "BLOCK_N": SIZES, "num_warps": (2, 4, 8, 16)},
    ),
}
STAGES = (1, 2, 3, 4)
CALLS = 500


def libraries(where: torch.device) -> Iterator[Row]:
    require("fla", "fla-core")
    require("liger_kernel", "liger-kernel")
    folder_of("vllm")
    for name in explored_programs.PROGRAMS:
        with TemporaryDirectory() as caches:
            command = ["run", "-m", explored_programs.__name__, name]
            first, second = (
                in_new_process("tilewright", [*command, which], caches)
                for which in ("first", "second")
            )
        yield {
            "program": name,
            "exploring_s": first["exploring_s"],
            "later_searches": second["searches"],
            "kernels_us": second["after_us"],
            "over_our_pick_speed": first["before_us"] / first["after_us"],
            "over_stock_speed": second["before_us"] / second["after_us"],
            "difference": f"{first['difference']:.1e}",
        }


def from_one_config(where: torch.device) -> Iterator[Row]:
    for name, (module, kernel, problem, _) in KERNELS.items():
        searches = {}
        for how in ("sweep", "explore"):
            with TemporaryDirectory() as caches:
                searches[how] = in_new_process(__name__, [name, how], caches)
        launch = partial(kernel[module.grid], *module.arguments(*problem))
        runs = {how: partial(launch, **search["config"]) for how, search in searches.items()}
        times_us = race(runs, where)
        yield {
            "kernel": name,
            "swept_configs": searches["sweep"]["configs"],
            "sweep_s": searches["sweep"]["took_s"],
            "exploring_s": searches["explore"]["took_s"],
            "explored_us": times_us["explore"],
            "over_sweep_speed": times_us["sweep"] / times_us["explore"],
        }


def host_time(where: torch.device) -> Iterator[Row]:
    """Launch the GEMM with no autotuner, on a problem that takes the GPU less than the host."""
    arguments = plain_gemm.arguments(512, 512, 512)

    def launch() -> Any:
        return plain_gemm.gemm[16, 16](*arguments, BLOCK_M=32, BLOCK_N=32, BLOCK_K=32, num_stages=1)

    def host_us() -> float:
        return 1e6 * wall_s(launch, (), CALLS, wait=False) / CALLS

    def explored_us() -> float:
        with _exploring():
            return host_us()

    with _exploring():
        compiled = launch().metadata
    bare, explored = map(min, zip(*[(host_us(), explored_us()) for _ in range(20)], strict=True))
    found = ("num_warps", "num_stages", "maxnreg", "ptx_options")
    yield {
        "options": ", ".join(f"{name}={getattr(compiled, name)}" for name in found),
        "bare_us": bare,
        "more_us": explored - bare,
    }


@contextmanager
def _exploring() -> Iterator[None]:
    tilewright.install()
    try:
        with tilewright.settings(explore=True):
            yield
    finally:
        tilewright.uninstall()


def _search(name: str, how: str) -> dict[str, Any]:
    module, kernel, problem, knobs = KERNELS[name]
    tiles = dict.fromkeys(knobs.keys() - {"num_warps"}, 32)
    configs = [triton.Config(tiles, num_warps=2, num_stages=1)]
    if how == "sweep":
        configs = tilewright.space(**knobs, num_stages=STAGES)
    tuned = tilewright.autotune(configs, module.KEY, explore=how == "explore")(kernel)
    with tilewright.settings(effort="exhaustive" if how == "sweep" else "default"):
        took_s = wall_s(tuned[module.grid], module.arguments(*problem))
    return {"config": tuned.best_config.all_kwargs(), "took_s": took_s, "configs": len(configs)}


if __name__ == "__main__":
    print(json.dumps(_search(*sys.argv[1:])))
