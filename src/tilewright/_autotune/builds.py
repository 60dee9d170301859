"""The pool compiles a call's configs into Triton's cache, where their launches find them."""

from collections.abc import Iterable
from dataclasses import dataclass
from threading import Thread
from typing import Any

from tilewright._autotune.call import Call
from tilewright._autotune.configs import Config
from tilewright._autotune.scout import SCOUT
from tilewright._core.patches import FROM_IR
from tilewright._core.trial import PatchError
from tilewright._gpu.pool import POOL, URGENT, WANTED, Job
from tilewright._triton import jit
from tilewright._triton.compiler import describe_error
from tilewright._triton.jit import Arguments, Compilation, FrontEnd


@dataclass
class Build:
    """A build holds no tensor, so it may outlive its call."""

    compilation: Compilation | None = None  # None if the pool has nothing to do
    job: Job | None = None
    launcher: Thread | None = None
    doubt: str = ""  # why the pool could not do it: the kernel's own fault, or that of our patch

    def done(self) -> bool:
        return self.job is None or self.job.done()

    def finish(self) -> float:
        """This returns the compile time, or raises CandidateError if there is no binary."""
        if self.launcher:
            self.launcher.join()
        if self.job is None or self.compilation is None:
            return 0.0
        try:
            entry = self.job.result()
        except PatchError as error:
            self.doubt = str(error)
            return 0.0
        self.compilation.adopt(entry)
        return float(entry.compile_s)

    def confirm(self, kernel: Any) -> None:
        """This process has got the kernel. If the pool's work went to waste, the patch is lost."""
        with FROM_IR.guard():
            if self.doubt:
                FROM_IR.lose(self.doubt)
            elif self.job and self.compilation and self.compilation.is_missed_by(kernel):
                FROM_IR.lose("Triton looks for the binary under another key")


class Builder:
    def __init__(self, front_end: FrontEnd | None = None) -> None:
        self._front_end = front_end or FrontEnd()
        self._jobs: dict[str, Job] = {}  # by cache hash
        self.is_unforeseen = False  # the last `submit` started a job that no scout had found

    def plan(self, call: Call, config: Config) -> Build:
        """This step is quick, and is the only one that needs the call's arguments."""
        if call.interpreted:
            return Build()
        try:
            arguments = call.rehearsed(config).jit_arguments(config)
        except Exception:
            return Build()  # its launch will meet the same error, where hooks expect it
        return self.plan_launch(call.jit, arguments) if arguments else Build()

    def plan_launch(self, kernel: Any, arguments: Arguments) -> Build:
        # Its first launch, so a second or two of set-up is coming.
        if not getattr(kernel, "device_caches", None):
            POOL.start()
        jit.start_hashing_triton()
        try:
            compilation = jit.missing_compilation(kernel, arguments)
            if compilation is None:
                return Build()
            signature, options = compilation.source.signature, vars(compilation.options)
            launcher = jit.start_building_launcher(signature, compilation.target, options)
        except Exception as error:
            return Build(doubt=describe_error(error))  # as above
        return Build(compilation, launcher=launcher)

    def submit(self, builds: Iterable[Build], urgent: bool = False) -> None:
        self.is_unforeseen = False
        for build in builds:
            if build.compilation and build.job is None:
                jit.start_hashing_triton().join()
                try:
                    build.job = self._job(build.compilation, urgent)
                except Exception as error:
                    build.compilation, build.doubt = None, describe_error(error)  # as above

    def _job(self, compilation: Compilation, urgent: bool) -> Job | None:
        cache_hash = compilation.cache_hash
        if (job := self._jobs.get(cache_hash)) and job.original.abandoned:
            del self._jobs[cache_hash]  # by another config that shares the kernel
        if cache_hash not in self._jobs and (job := SCOUT.take(cache_hash)):
            self._jobs[cache_hash] = job
        if cache_hash not in self._jobs and not compilation.is_on_disk():
            spec = self._front_end.spec(compilation)
            self._jobs[cache_hash] = POOL.submit(spec, URGENT if urgent else WANTED)
            self.is_unforeseen = True
        return self._jobs.get(cache_hash)


def loaded_kernel(call: Call, config: Config, build: Build | None = None) -> Any:
    """The result is Triton's CompiledKernel, if one can be found. Errors are a launch's own."""
    arguments = call.rehearsed(config).jit_arguments(config)
    kernel = arguments and jit.compiled_kernel(call.jit, arguments)
    if kernel is not None:
        if build:
            build.confirm(kernel)
        kernel._init_handles()
    return kernel
