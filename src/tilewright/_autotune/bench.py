"""A `KernelBench` tries the configs of a user's kernel on the caller's own arguments."""

import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from concurrent import futures
from functools import partial
from typing import Any

import torch
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from tilewright._autotune.builds import Build, Builder, loaded_kernel
from tilewright._autotune.call import Call, Config, user_hook
from tilewright._autotune.isolation import Quarantine
from tilewright._autotune.memory import Memory
from tilewright._autotune.options import Options
from tilewright._autotune.stopwatch import Stopwatch, has_own_bench, judge_of
from tilewright._autotune.verifier import Verifier
from tilewright._core.launch import Resources
from tilewright._core.search.search import Trials, working
from tilewright._core.search.stragglers import Evidence, likeliest_first
from tilewright._core.store.journal import Journal
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._gpu.closeness import warm_up
from tilewright._gpu.pointer_tables import CannotRestoreError
from tilewright._triton.compiler import describe_error
from tilewright._tuner.live_bench import stop_if_fatal
from tilewright._tuner.progress import Progress

POLL_S = 0.05
MAX_SUSPECT_BYTES = 2**30  # of arguments, which reach the other process through a file


class KernelBench:
    def __init__(
        self,
        call: Call,
        candidates: Mapping[Candidate, Config],
        options: Options,
        trials: Trials,
        journal: Journal,
        builder: Builder,
    ) -> None:
        """`trials` is the search's own dict."""
        self._call, self._candidates = call, candidates
        self._trials, self._journal = trials, journal
        self._hooks = [user_hook(call.tuner, name) for name in ("pre_hook", "post_hook")]
        hooked = any(self._hooks) or any(config.pre_hook for config in candidates.values())
        self.memory = Memory(call, hooked or callable(options.verify))
        self.verifier = Verifier(call, options, self.memory, self._launch)
        self._isolates_all = options.isolate
        self._new_quarantine = partial(Quarantine, call, hooked)
        self._quarantine = self._new_quarantine() if options.isolate else None
        self._stopwatch = Stopwatch(call, self.memory, self._launch)
        self._builder = builder
        self._progress = Progress(call.jit.__name__)
        self._launched: set[Candidate] = set()
        self._binaries: dict[Hashable, Candidate] = {}
        self._needs_witnesses = options.verify is True
        self.trusted: Collection[Candidate] = ()  # earlier winners
        self.drops_twins = not any(self._hooks)
        self.waits_for_all = any(self._hooks)  # hooks expect to see every config
        self.deadline = float("inf")
        self.contested = False
        self.errors: list[Exception] = []

    def prepare(self, candidates: Sequence[Candidate]) -> Iterator[Trial]:
        wanted = [c for c in candidates if c not in self._launched]
        planned = {c: self._builder.plan(self._call, self._candidates[c]) for c in wanted}
        self._builder.submit(planned[c] for c in likeliest_first(wanted))
        if any(build.job for build in planned.values()):
            self._warm_up()
        try:
            with self._progress:
                while planned:
                    self._progress.show(f"tried {len(wanted) - len(planned)} of {len(wanted)}")
                    yield from self._advance(planned)
        finally:
            for build in planned.values():
                if build.job:
                    build.job.abandon()

    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        return self._stopwatch.sample(candidates, rounds)

    def check(self, candidate: Candidate) -> str | None:
        if self._needs_witnesses and candidate not in self.trusted:
            for _ in self.prepare(working(self._candidates, self._trials)):
                pass  # stored trials have times, but have shown no result yet
        verdict = self.verifier.verdict(candidate)
        self.contested = verdict.contested
        return verdict.fault

    def close(self) -> None:
        """The caller's tensors are let go now, not when the garbage collector next runs."""
        if self._quarantine:
            self._quarantine.close()
        vars(self).clear()

    def _advance(self, planned: dict[Candidate, Build]) -> Iterator[Trial]:
        """This tries a config that has compiled, or drops those not worth the wait."""
        late = time.perf_counter() > self.deadline and working(self._candidates, self._trials)
        ready = next((c for c, build in planned.items() if build.done()), None)
        if ready and not (late and ready not in self._trials):
            yield self._try(ready, planned.pop(ready))
            return
        evidence = Evidence({} if self.waits_for_all else self._trials)
        for candidate, build in list(planned.items()):
            running_s = build.job.running_s if build.job else 0.0
            reason = "out of time" if late else evidence.against(candidate, running_s)
            if reason and candidate not in self._trials:
                del planned[candidate]
                needed = {other.job.original for other in planned.values() if other.job}
                if build.job and build.job.original not in needed:
                    build.job.abandon()
                yield Trial(candidate, Status.SKIPPED, reason)
        jobs = [build.job for build in planned.values() if build.job]
        futures.wait(jobs, POLL_S, futures.FIRST_COMPLETED)

    def _warm_up(self) -> None:
        """The first use of PyTorch's own kernels is slow, and the workers are busy anyway."""
        if self._call.where.type == "cuda":
            warm_up(self._call.where, frozenset(tensor.dtype for tensor in self._call.tensors))
            self._stopwatch.timer.sample([tuple], rounds=1)

    def _try(self, candidate: Candidate, build: Build) -> Trial:
        config = self._candidates[candidate]
        try:
            compile_s, kernel = self._load(config, build)
            if original := self._twin_of(candidate, kernel):
                self.verifier.add_twin(candidate, original)
                return Trial(candidate, Status.SKIPPED, f"the same binary as {original}")
            self.memory.guard(kernel, config)
            self.memory.reset()
            with self._journal.launching(candidate):
                self._try_in_isolation(candidate, kernel)
                if self.memory.may_stray:
                    self._between_hooks(config, self.memory.find_strays)
                    self.memory.reset()
                samples_us = self._first_samples(candidate)
        except (torch.OutOfMemoryError, CannotRestoreError):
            raise  # says nothing about the candidate
        except Exception as error:
            return self._failure(candidate, error)
        self._launched.add(candidate)
        resources = kernel and Resources(kernel.metadata.shared, kernel.n_regs, 4 * kernel.n_spills)
        return Trial(candidate, samples_us=samples_us, compile_s=compile_s, resources=resources)

    def _try_in_isolation(self, candidate: Candidate, kernel: Any) -> None:
        """A suspect that cannot be tried there gets its second chance in this process."""
        is_asked = self._isolates_all and candidate not in self._trials
        storage_bytes = sum(t.untyped_storage().nbytes() for t in self._call.tensors)
        can_move = storage_bytes <= MAX_SUSPECT_BYTES and not self.memory.follows_addresses
        if not is_asked and not (candidate in self._journal.suspects and can_move):
            return
        self._quarantine = self._quarantine or self._new_quarantine()
        try_out = partial(self._quarantine.try_out, kernel=kernel)
        try:
            self._between_hooks(self._candidates[candidate], try_out)
        except CandidateError as error:
            if is_asked or error.status is Status.FATAL:
                raise
        self.memory.reset()

    def _load(self, config: Config, build: Build) -> tuple[float, Any]:
        try:
            return build.finish(), loaded_kernel(self._call, config)
        except Exception as error:
            if any(self._hooks):  # they see this trial too, though it never reaches the GPU
                self._between_hooks(config, partial(_raise, error))
            raise

    def _twin_of(self, candidate: Candidate, kernel: Any) -> Candidate | None:
        """A twin is an earlier config that launches the same binary in the same way."""
        config, tuner = self._candidates[candidate], self._call.tuner
        judged = has_own_bench(tuner) or (judge_of(tuner) and not self._stopwatch.wraps_stock)
        if kernel is None or not self.drops_twins or candidate in self._trials:
            return None
        launch = self._call.launch_of(kernel, config)
        original = self._binaries.get(launch)
        if original in self._launched and not judged:
            return original
        self._binaries[launch] = candidate
        return None

    def _first_samples(self, candidate: Candidate) -> tuple[float, ...]:
        witness = partial(self.verifier.witness, candidate)
        if known := self._trials.get(candidate):
            self._stopwatch.first_launch(candidate)
            witness()
            self._stopwatch.take_as_judged(candidate, known.time_us)
            return ()
        return (self._stopwatch.first(candidate, self._candidates[candidate], witness),)

    def _launch(self, candidate: Candidate) -> None:
        self._between_hooks(self._candidates[candidate], self._call.run)

    def _between_hooks(self, config: Config, run: Callable[[Config], Any]) -> None:
        pre_hook, post_hook = self._hooks
        arguments = self._call.hook_arguments(config)
        self.memory.reset_descriptors()
        if config.pre_hook:
            config.pre_hook(arguments)
        if pre_hook:
            pre_hook(arguments)
        failure = None
        try:
            run(config)
        except Exception as error:
            failure = error
            raise
        finally:
            if post_hook:
                post_hook(arguments, exception=failure)

    def _failure(self, candidate: Candidate, error: Exception) -> Trial:
        stop_if_fatal(error, candidate, self._call.where, self._journal, self._call.jit.__name__)
        self.errors.append(error)
        if isinstance(error, CandidateError):
            return Trial(candidate, error.status, str(error))
        kinds = {OutOfResources: Status.TOO_BIG, CompilationError: Status.COMPILE_ERROR}
        status = next((s for kind, s in kinds.items() if isinstance(error, kind)), None)
        return Trial(candidate, status or Status.LAUNCH_ERROR, describe_error(error))


def _raise(error: Exception, _: Config) -> None:
    raise error
