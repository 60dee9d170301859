"""Has the pool compile users' kernels into Triton's cache, where their launches find them."""

from collections.abc import Iterable
from dataclasses import dataclass
from threading import Thread
from typing import Any

from tilewright._autotune.call import Call
from tilewright._autotune.scout import SCOUT
from tilewright._autotune.space import Config
from tilewright._core.patches import FROM_IR
from tilewright._core.trial import PatchError
from tilewright._gpu.pool import POOL, URGENT, WANTED, Job
from tilewright._triton import jit
from tilewright._triton.compiler import describe_error
from tilewright._triton.jit import Compilation, FrontEnd
from tilewright._triton.launches import Arguments
from tilewright._tuner.tunable import Build


@dataclass
class KernelBuild(Build):
    """The compilation of one launch. It has one job, or none if the pool has nothing to do."""

    compilation: Compilation | None = None
    launcher: Thread | None = None  # builds Triton's launcher for it
    front_end: Thread | None = None  # is yet to submit it, in the background
    doubt: str = ""  # why the pool could not do it: the kernel's own fault, or that of our patch

    def done(self) -> bool:
        return not (self.front_end and self.front_end.is_alive()) and super().done()

    def abandon(self) -> None:
        for job in self.jobs:
            job.abandon()

    def finish(self) -> float:
        """Wait for it, and return the compile time. Raises CandidateError if there is no binary."""
        if self.launcher:
            self.launcher.join()
        if not self.jobs or self.compilation is None:
            return 0.0
        try:
            entry = self.jobs[0].result()
        except PatchError as error:
            self.doubt = str(error)
            return 0.0
        self.compilation.adopt(entry)
        return float(entry.compile_s)

    def confirm(self, kernel: Any) -> None:
        """Lose the patch if the pool's work has not led to this kernel."""
        with FROM_IR.guard():
            if self.doubt:
                FROM_IR.lose(self.doubt)
            elif self.jobs and self.compilation and self.compilation.is_missed_by(kernel):
                FROM_IR.lose("Triton looks for the binary under another key")


class Builder:
    """Plans and submits builds. Configs that lower to the same code share a job."""

    def __init__(self) -> None:
        self._front_end = FrontEnd()
        self._jobs: dict[str, Job] = {}  # by cache hash
        self.is_unforeseen = False  # the last `submit` started a job that no scout had found

    def plan(self, call: Call, config: Config) -> KernelBuild:
        """Find what a config needs compiled. Only this quick step needs the tensors."""
        if call.interpreted:
            return KernelBuild()
        try:
            arguments = call.rehearsed(config).jit_arguments(config)
        except Exception:
            return KernelBuild()  # its launch will meet the same error, where hooks expect it
        return self.plan_launch(call.jit, arguments) if arguments else KernelBuild()

    def plan_launch(self, kernel: Any, arguments: Arguments) -> KernelBuild:
        # Its first launch, so a second or two of set-up is coming.
        if not getattr(kernel, "device_caches", None):
            POOL.start()
        jit.start_hashing_triton()
        try:
            compilation = jit.missing_compilation(kernel, arguments)
            if compilation is None:
                return KernelBuild()
            signature, options = compilation.source.signature, vars(compilation.options)
            launcher = jit.start_building_launcher(signature, compilation.target, options)
        except Exception as error:
            return KernelBuild(doubt=describe_error(error))  # as above
        return KernelBuild(compilation=compilation, launcher=launcher)

    def submit(self, builds: Iterable[KernelBuild], urgent: bool = False) -> None:
        self.is_unforeseen = False
        for build in builds:
            if build.compilation and not build.jobs:
                jit.start_hashing_triton().join()
                try:
                    job = self._job(build.compilation, urgent)
                    build.jobs = [job] if job else []
                except Exception as error:
                    build.compilation, build.doubt = None, describe_error(error)  # as above

    def submit_in_background(self, builds: list[KernelBuild]) -> None:
        """Submit from another thread, as Triton's front end takes a while for each."""
        thread = jit.in_background(lambda: self.submit(builds))
        for build in builds:
            build.front_end = thread

    def _job(self, compilation: Compilation, urgent: bool) -> Job | None:
        cache_hash = compilation.cache_hash
        if cache_hash in self._jobs and self._jobs[cache_hash].original.abandoned:
            del self._jobs[cache_hash]  # by another config that shares the kernel
        if cache_hash not in self._jobs and (job := SCOUT.take(cache_hash)):
            self._jobs[cache_hash] = job
        if cache_hash not in self._jobs and not compilation.is_on_disk():
            spec = self._front_end.spec(compilation)
            self._jobs[cache_hash] = POOL.submit(spec, URGENT if urgent else WANTED)
            self.is_unforeseen = True
        return self._jobs.get(cache_hash)


def loaded_kernel(call: Call, config: Config, build: KernelBuild | None = None) -> Any:
    """Load Triton's CompiledKernel, if one can be found. It raises what a launch would."""
    arguments = call.rehearsed(config).jit_arguments(config)
    kernel = arguments and jit.compiled_kernel(call.jit, arguments)
    if kernel is not None:
        if build:
            build.confirm(kernel)
        kernel._init_handles()
    return kernel
