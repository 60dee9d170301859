"""A cold measurement needs a new process, with caches of its own."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from tilewright._core.errors import ArgumentError

CACHES = ("TILEWRIGHT_STORE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def in_new_process(module: str, arguments: Sequence[str], caches: str, **variables: str) -> Any:
    """This runs `python -m module`, and returns the JSON with which its output ends."""
    environment = os.environ | _variables_for(caches) | variables
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return json.loads(re.split(r"\n(?=[^\s}\]])", done.stdout)[-1])  # it may be indented


def lasting_process(caches: str, **variables: str) -> Executor:
    """The process stays, so that its measurements can take turns with another's."""
    environment = _variables_for(caches) | variables
    return ProcessPoolExecutor(1, get_context("spawn"), _enter, (environment,))


def _enter(environment: dict[str, str]) -> None:
    os.environ.update(environment)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Inductor prints


class ColdTime:
    """The cold time is that of the call that found the caches empty, in this run or before."""

    def __init__(self, caches: Path) -> None:
        self._file = caches / "first_s"
        self._is_cold = not any(path.is_file() for path in caches.rglob("*"))

    def given(self, this_runs_s: float) -> float | None:
        """The result is None if that call was cut short, and this run went on from its caches."""
        if self._is_cold:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text(str(this_runs_s))
        return float(self._file.read_text()) if self._file.exists() else None


def _variables_for(caches: str) -> dict[str, str]:
    return {name: f"{caches}/{name}" for name in CACHES}


def wall_s(function: Callable[..., Any], args: Any, calls: int = 1, wait: bool = True) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function(*args)
    if wait:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def captured(step: Callable[[], Any]) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        wall_s(step, (), calls=2)
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph


def largest_error(found: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> float:
    """Each error, of a result or a gradient, is a share of that tensor's norm."""
    pairs = zip(found, exact, strict=True)
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())


def require(module: str, package: str) -> None:
    if find_spec(module) is None:
        raise ArgumentError(f"this suite needs `pip install {package}`")
