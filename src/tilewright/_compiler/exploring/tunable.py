"""Makes one kernel of Inductor's tunable. It is searched on the arguments of its first launch."""

import copy
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tilewright._compiler.exploring.space import OWN, BlockSpace
from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright._torch import generated_kernels
from tilewright._torch.generated_kernels import GeneratedKernel
from tilewright._triton.source import digest
from tilewright._tuner.check import Checker
from tilewright._tuner.keys import platform_key
from tilewright._tuner.memory import GuardedRun, Memory
from tilewright._tuner.references import ByAuthor
from tilewright._tuner.tunable import Build, Runner, Tunable, Urgency
from tilewright._tuner.winners import Definition


@cache
def _definition(name: str) -> Definition:
    return Definition(name, persists=True, edition=None, advice="")


@dataclass
class InductorsBuild(Build):
    """A compilation in one of Inductor's workers, which can import what its kernels do."""

    job: Future[Any] | None = None

    def unfinished(self) -> list[Future[Any]]:
        return [self.job] if self.job and not self.job.done() else []


class GeneratedTunable(Tunable):
    """Its key and its builds need no arguments, so it can start compiling ahead of the launch."""

    space: BlockSpace
    is_optional = True
    waits_for_all = True  # Inductor's workers cannot be stopped

    def __init__(self, kernel: GeneratedKernel, device: Device, where: torch.device) -> None:
        self.kernel, self.device, self.where = kernel, device, where
        name = re.sub(r"_\d+$", "", kernel.name)
        self.definition, self.space = _definition(name), BlockSpace(kernel)
        self.key = {
            "op": "kernel",
            "kernel": name,
            "source": digest([kernel.code]),
            "arguments": dict(kernel.sizes),
            **platform_key(device),
        }
        self.may_search = not self.must_repeat()
        self._jobs: dict[Candidate, Future[Any]] = {}
        self._autotuners = {OWN: kernel.autotuner}
        self._compile_times_s: dict[Candidate, float] = {}
        self._tensors: dict[str, Tensor] = {}
        self._args: Sequence[Any] = ()
        self._stream = 0

    def for_launch(self, args: Sequence[Any], stream: int) -> "GeneratedTunable":
        """Make a copy with one launch's arguments, which shares what has been compiled."""
        launch, kernel = copy.copy(self), self.kernel
        launch._args, launch._stream = args, stream
        named = zip(kernel.signature, args, strict=False)
        launch._tensors = {name: arg for name, arg in named if isinstance(arg, Tensor)}
        moved_bytes = sum(
            tensor.nbytes * (kernel.reads(name) + kernel.writes(name))
            for name, tensor in launch._tensors.items()
        )
        launch.space = BlockSpace(kernel, moved_bytes / self.device.dram_bytes_per_us)
        return launch

    def drop_arguments(self) -> None:
        """Free the tensors now, as a search leaves cycles that wait for the garbage collector."""
        self._args, self._tensors = (), {}

    def autotuner_of(self, candidate: Candidate) -> Any:
        """Give what the wrapper can launch a candidate through."""
        if candidate not in self._autotuners:
            if candidate in self._jobs:
                autotuner, took_s = generated_kernels.loaded(self._jobs[candidate].result())
                self._compile_times_s[candidate] = took_s
            else:
                autotuner = self.kernel.compile_here(dict(candidate.params))
            self._autotuners[candidate] = autotuner
        return self._autotuners[candidate]

    def obstacle(self) -> str | None:
        if self.device.interpreted or generated_kernels.has_workers():
            return None
        return "Inductor has no compile workers"

    def build(self, candidates: Sequence[Candidate], urgency: Urgency) -> dict[Candidate, Build]:
        for candidate in candidates:
            is_new = candidate not in self._autotuners and candidate not in self._jobs
            if is_new and not self.device.interpreted and not self.obstacle():
                self._jobs[candidate] = self.kernel.start_compiling(dict(candidate.params))
        return {
            candidate: InductorsBuild(job=self._jobs.get(candidate)) for candidate in candidates
        }

    def load(self, candidate: Candidate) -> None:
        self.autotuner_of(candidate)

    def bind(self, candidate: Candidate, build: Build) -> Runner:
        run = partial(self.autotuner_of(candidate).run, *self._args, stream=self._stream)

        def run_guarded(memory: Memory) -> None:
            for name, tensor in self._tensors.items():
                memory.dtypes.add(tensor.dtype)
                if self.kernel.reads(name):
                    memory.will_read(tensor)
                if self.kernel.writes(name):
                    memory.will_write(tensor, name)
            run()

        return Runner(run, run_guarded, [self._compile_times_s.get(candidate, 0.0)])

    def checker(self, memory: Memory, runs: Mapping[Candidate, GuardedRun]) -> Checker:
        # Inductor vouches for every block, so outputs of zeros need not rule one out.
        reference = self.bind(OWN, Build()).run_guarded
        return ByAuthor(memory, runs, (), OWN, lambda: reference, changes_tile=lambda _: False)
