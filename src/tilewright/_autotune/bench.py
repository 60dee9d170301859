"""A `KernelBench` tries the configs of a user's kernel on the caller's own arguments."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tilewright._autotune.builds import Build, Builder, loaded_kernel
from tilewright._autotune.call import Call, user_hook
from tilewright._autotune.config_bench import ConfigBench
from tilewright._autotune.configs import Config
from tilewright._autotune.isolation import Quarantine
from tilewright._autotune.memory import Memory
from tilewright._autotune.options import Options
from tilewright._autotune.scout import SCOUT
from tilewright._autotune.stopwatch import Stopwatch, has_own_bench, judge_of
from tilewright._autotune.verifier import Verifier
from tilewright._core.launch import Resources
from tilewright._core.search.search import Trials
from tilewright._core.search.stragglers import likeliest_first
from tilewright._core.store.journal import Journal
from tilewright._core.trial import Candidate, CandidateError, Status, Trial
from tilewright._gpu.closeness import warm_up
from tilewright._gpu.pointer_tables import CannotRestoreError

MAX_SUSPECT_BYTES = 2**30  # of arguments, which reach the other process through a file


class KernelBench(ConfigBench):
    verifier: Verifier

    def __init__(
        self,
        call: Call,
        candidates: Mapping[Candidate, Config],
        options: Options,
        trials: Trials,
        journal: Journal,
        builder: Builder,
    ) -> None:
        super().__init__(call.jit.__name__, call.where, candidates, options, trials, journal)
        self._call = call
        self._hooks = [user_hook(call.tuner, name) for name in ("pre_hook", "post_hook")]
        hooked = any(self._hooks) or any(config.pre_hook for config in candidates.values())
        self.memory = Memory(call, hooked or callable(options.verify))
        self.verifier = Verifier(call, options, self.memory, self._launch)
        self._isolates_all = options.isolate
        self._new_quarantine = partial(Quarantine, call, hooked)
        self._quarantine = self._new_quarantine() if options.isolate else None
        self._stopwatch = Stopwatch(call, self.memory, self._launch)
        self._builder = builder
        self._binaries: dict[Hashable, Candidate] = {}
        self.drops_twins = not any(self._hooks)
        self.waits_for_all = any(self._hooks)  # hooks expect to see every config

    def sample(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        return self._stopwatch.sample(candidates, rounds)

    def close(self) -> None:
        if self._quarantine:
            self._quarantine.close()
        super().close()

    def _plan(self, candidates: Sequence[Candidate]) -> dict[Candidate, Build]:
        planned = {c: self._builder.plan(self._call, self._candidates[c]) for c in candidates}
        self._builder.submit(planned[c] for c in likeliest_first(candidates))
        if self._builder.is_unforeseen and not self._trials:
            SCOUT.start(self._call)
        if any(build.job for build in planned.values()):
            self._warm_up()
        return planned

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
            return build.finish(), loaded_kernel(self._call, config, build)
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


def _raise(error: Exception, _: Config) -> None:
    raise error
