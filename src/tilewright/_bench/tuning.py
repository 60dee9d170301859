"""Tuning costs time and memory, and a warm call costs host time."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch

from tilewright._bench.fresh import in_new_process, wall_s
from tilewright._bench.kernels import INDUCTOR_ENVIRONMENT, Row, max_autotune
from tilewright._cases.cases import Case
from tilewright._core.device import MIB
from tilewright._core.settings import current, settings
from tilewright._core.store.folder import Store

FIRST_CASES = {
    "linear": Case("linear", (4096, 4096, 4096), activation="gelu"),
    "mm": Case("mm", (512, 4096, 4096)),
}
HOST_CASES = (
    Case("mm", (256, 256, 256)),
    Case("mm", (16, 1536, 3584)),
    Case("mm", (64, 64, 32768)),
    Case("mm", (1024, 4096, 4096)),
    Case("linear", (1024, 4096, 4096)),
)
MEMORY_CASES = (Case("mm", (4096, 14336, 4096)), Case("mm", (4096, 768, 50257)))


def first_calls(where: torch.device) -> Iterator[Row]:
    """Each time is taken in a new process, with CUDA started and the inputs made."""
    for name, case in FIRST_CASES.items():
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            cold = _in_new_process(name, "tilewright", ours)
            warm = _in_new_process(name, "tilewright", ours)
            inductor = _in_new_process(name, "inductor", theirs)
        yield {
            "problem": str(case.problem()),
            "inductor_s": inductor["first_s"],
            "empty_caches_s": cold["first_s"],
            "kernels_compiled_s": cold["again_s"],
            "next_shape_s": cold["next_s"],
            "warm_store_s": warm["first_s"],
            "warm_store_searches": warm["searches"],
        }


def host_time(where: torch.device) -> Iterator[Row]:
    """Rivals take turns, as a host's speed drifts by a third from second to second."""
    for case in HOST_CASES:
        args = case.arguments(where)
        rivals = [(case.eager(), "torch"), (case.ours(), "triton"), (case.ours(), "torch")]
        turns = [[_host_us(f, args, backends) for f, backends in rivals] for _ in range(31)]
        yield {
            "call": f"{case.op} {case.shape}",
            "torch_us": median(turn[0] for turn in turns),
            "ratio_via_triton": median(turn[1] / turn[0] for turn in turns),
            "ratio_via_torch": median(turn[2] / turn[0] for turn in turns),
        }


def memory(where: torch.device) -> Iterator[Row]:
    for case in MEMORY_CASES:
        args = case.arguments(where)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with tempfile.TemporaryDirectory() as folder, settings(store=folder):
            case.ours()(*args)
        peak, one_copy = torch.cuda.max_memory_allocated() - before, case.problem().dram_bytes
        yield {
            "shape": case.shape,
            "copy_mib": one_copy / MIB,
            "beyond_mib": (peak - one_copy) / MIB,
        }


def _host_us(function: Callable[..., Any], args: Any, backends: str) -> float:
    calls = 100  # few enough that the launch queue never fills
    with settings(backends=backends):
        return 1e6 * wall_s(function, args, calls, wait=False) / calls


def _in_new_process(case_name: str, tuner: str, caches: str) -> Any:
    return in_new_process(__name__, [case_name, tuner], caches, **INDUCTOR_ENVIRONMENT)


def _time_first_call(case: Case, tuner: str) -> Row:
    where = torch.device("cuda", torch.cuda.current_device())
    args = case.arguments(where)
    if tuner == "inductor":
        return {"first_s": wall_s(max_autotune(case.eager()), args)}
    store = Store(current().store)
    known = {path: path.stat().st_mtime_ns for path in store.paths()}
    first_s = wall_s(case.ours(), args)
    m, n, k = case.sizes
    deeper = Case(case.op, (m, n, k + 256), activation=case.activation)
    next_s = wall_s(deeper.ours(), deeper.arguments(where))
    searches = sum(known.get(path) != path.stat().st_mtime_ns for path in store.paths())
    with tempfile.TemporaryDirectory() as empty, settings(store=empty):
        again_s = wall_s(case.ours(), args)
    return {"first_s": first_s, "next_s": next_s, "again_s": again_s, "searches": searches}


if __name__ == "__main__":
    print(json.dumps(_time_first_call(FIRST_CASES[sys.argv[1]], sys.argv[2])))
