"""The ranks of one host meet a cold kernel together. They share the GPU too, if there is one."""

import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import tilewright
from tilewright._bench.fresh import in_new_process, wall_s
from tilewright._bench.kernels import Row
from tilewright._bench.plain_gemm import KEY, arguments, gemm, grid

RANKS = 8
SIDES = [32, 64, 128]
SHAPE = (1024, 1024, 1024)
START_LIMIT_S = 120


def cold_kernel(where: torch.device) -> Iterator[Row]:
    alone, together = _run(1), _run(RANKS)
    one_s, all_s = (max(rank["took_s"] for rank in ranks) for ranks in (alone, together))
    yield {
        "configs": len(_configs()),
        "one_process_s": one_s,
        f"{RANKS}_ranks_s": all_s,
        "times_as_long": all_s / one_s,
        "winners": len({rank["pick"] for rank in together}),
    }


def _configs() -> list[Any]:
    return tilewright.space(
        BLOCK_M=SIDES, BLOCK_N=SIDES, BLOCK_K=[32, 64], num_warps=[4, 8], num_stages=[2, 3, 4]
    )


def _run(ranks: int) -> list[Any]:
    with TemporaryDirectory() as caches, ThreadPoolExecutor(ranks) as threads:

        def start(rank: int) -> Any:
            given = [caches, str(rank), str(ranks)]
            return in_new_process(__name__, given, caches, LOCAL_WORLD_SIZE=str(ranks))

        return list(threads.map(start, range(ranks)))


def _rank(folder: Path, rank: int, ranks: int) -> Row:
    torch.cuda.set_device(rank % torch.cuda.device_count())
    kernel, args = tilewright.autotune(_configs(), KEY)(gemm), arguments(*SHAPE)
    (folder / f"{rank}.ready").touch()
    deadline = time.monotonic() + START_LIMIT_S
    while len([*folder.glob("*.ready")]) < ranks:
        if time.monotonic() > deadline:
            raise TimeoutError("another rank did not start")
        time.sleep(0.002)
    return {"took_s": wall_s(kernel[grid], args), "pick": str(kernel.best_config)}


if __name__ == "__main__":
    print(json.dumps(_rank(Path(sys.argv[1]), *map(int, sys.argv[2:]))))
