"""fla and Liger run under `tilewright run`, and then under Triton's own autotuner."""

import json
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from tilewright._bench import programs
from tilewright._bench.fresh import in_new_process, largest_error, require
from tilewright._bench.kernels import Row

TIMED = ("chunk_gla", "chunk_retention", "chunk_delta_rule")


def first_step(where: torch.device) -> Iterator[Row]:
    require("fla", "fla-core")
    return map(_first_step_of, TIMED)


def _first_step_of(name: str) -> Row:
    with TemporaryDirectory() as ours, TemporaryDirectory() as theirs:
        cold = _under_tilewright(name, ours)
        print(f"ours took {cold['first_s']:.1f} s; stock takes several minutes", file=sys.stderr)
        stock = in_new_process(programs.__name__, [name, theirs], theirs)
        difference = _largest_difference(ours, theirs)
        before = _stored(ours)
        warm = _under_tilewright(name, ours, json.dumps(stock["picks"]))
        searches = len(_stored(ours) - before)
    stock_us, ours_us = map(sum, zip(*warm["rival_and_own_us"], strict=True))
    return {
        "program": name,
        "stock_s": stock["first_s"],
        "tilewright_s": cold["first_s"],
        "times_sooner": stock["first_s"] / cold["first_s"],
        "second_process_s": warm["first_s"],
        "its_searches": searches,
        "kernels_us": ours_us,
        "kernels_speed": stock_us / ours_us,
        "difference": f"{difference:.1e}",
    }


def same_results(where: torch.device) -> Iterator[Row]:
    """Nothing is timed, so the programs run side by side, and stock reuses what we compiled."""
    require("fla", "fla-core")
    require("liger_kernel", "liger-kernel")

    def compare(name: str) -> Row:
        with TemporaryDirectory() as ours, TemporaryDirectory() as theirs:
            launches = len(_under_tilewright(name, ours)["picks"])
            in_new_process(programs.__name__, [name, theirs], ours)
            difference = f"{_largest_difference(ours, theirs):.1e}"
        return {"program": name, "autotuned_launches": launches, "difference": difference}

    with ThreadPoolExecutor(len(programs.PROGRAMS)) as threads:
        yield from threads.map(compare, [name for name in programs.PROGRAMS if name not in TIMED])


def _under_tilewright(name: str, caches: str, *more: str) -> Any:
    command = ["run", "-m", programs.__name__, name, caches, *more]
    return in_new_process("tilewright", command, caches)


def _stored(caches: str) -> set[tuple[Path, int]]:
    files = Path(caches, "TILEWRIGHT_STORE").rglob("*.json")
    return {(path, path.stat().st_mtime_ns) for path in files}


def _largest_difference(*folders: str) -> float:
    """Each difference, of the output or a gradient, is a share of that tensor's norm."""
    results = (torch.load(Path(folder, "results.pt")) for folder in folders)
    return largest_error(*([tensor.double() for tensor in result] for result in results))
