"""Makes a user's function tunable. Only a call shows which kernels a config needs compiled."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tilewright._autotune.builds import Builder
from tilewright._autotune.call import device_at
from tilewright._autotune.function.calls import Calls
from tilewright._autotune.function.stopwatch import FunctionStopwatch
from tilewright._autotune.space import Config, ConfigSpace
from tilewright._autotune.verify import checker_for
from tilewright._core import settings
from tilewright._core.device import Device
from tilewright._core.search.stragglers import likeliest_first
from tilewright._core.store.entry import Key, Signature
from tilewright._core.trial import Candidate
from tilewright._gpu.pointer_tables import CannotRestoreError
from tilewright._gpu.probe import capturing, current_gpu, interpreting
from tilewright._gpu.timer import Run
from tilewright._torch.operations import watch_graphs
from tilewright._triton.launches import can_watch
from tilewright._tuner.check import CannotCheckError, Checker
from tilewright._tuner.keys import platform_key
from tilewright._tuner.memory import GuardedRun, Memory
from tilewright._tuner.options import Options
from tilewright._tuner.results import has_tensors, tensors_returned
from tilewright._tuner.tunable import Build, NotCompiledError, Runner, Tunable, Urgency
from tilewright._tuner.winners import Definition


class FunctionTunable(Tunable):
    """One call of `tilewright.tune`."""

    space: ConfigSpace

    def __init__(
        self,
        function: Callable[[Config], Any],
        configs: list[Config],
        definition: Definition,
        fields: Key,
        mutates: list[Tensor],
        options: Options,
    ) -> None:
        """`fields` are those of its key that name the function and its arguments."""
        self._function, self._mutates = function, mutates
        self.definition, self.options = definition, options
        self.private_store = definition.private_store
        self.where = current_gpu() or torch.device("cpu")
        self.device = device_at(self.where, interpreting())
        self.key = fields | platform_key(self.device)
        self.space = ConfigSpace(configs, configs, options, tries_first=True)
        self.is_bitwise = settings.is_bitwise()
        if self.is_bitwise:
            self.key["bitwise"] = self.space.order_digest()
        self.may_search = can_watch() and watch_graphs()
        self._builder = _builder_of(definition.name, self.device)
        self._has_results = len(configs) == 1 or options.verify is not True

    def build(self, candidates: Sequence[Candidate], urgency: Urgency) -> dict[Candidate, Build]:
        builds = {candidate: Build() for candidate in likeliest_first(candidates)}
        if urgency is Urgency.BACKGROUND and builds and not interpreting():
            with self._own_guard() as (memory, calls):
                for candidate in builds:
                    builds[candidate] = self._first_unfinished_build(candidate, memory, calls)
        return builds

    def load(self, candidate: Candidate) -> None:
        """Leave a stored winner's kernels to compile when the caller launches them."""

    def load_guess(self, candidate: Candidate) -> None:
        """Call the function to see that the config compiles, unless a capture would record it."""
        if interpreting() or capturing(self.where) or not self.may_search:
            return
        taken_on_trust = suppress(torch.OutOfMemoryError, CannotRestoreError)
        with taken_on_trust, self._own_guard() as (memory, calls):
            memory.run(lambda _: calls.run(self._work(candidate)), probes=True)

    def bind(self, candidate: Candidate, build: Build) -> Runner:
        work, has_run = self._work(candidate), False

        def run_guarded(memory: Memory) -> Any:
            nonlocal has_run
            returned = self._results(self._calls.run(work, None if has_run else candidate))
            has_run = True
            self._check_for_results(returned, memory)
            return returned

        return Runner(work, run_guarded, self._calls.compile_times_s[candidate])

    def protect(self, memory: Memory) -> None:
        self._calls = Calls(memory, self._mutates, self._builder)

    def checker(self, memory: Memory, runs: Mapping[Candidate, GuardedRun]) -> Checker:
        def run_reference(_: Memory) -> Any:
            reference: Any = self.options.verify
            return self._results(self._calls.run(reference))

        return checker_for(self.options, memory, runs, run_reference, self.space.layout_of)

    def stopwatch(self, memory: Memory) -> FunctionStopwatch:
        return FunctionStopwatch(self.device, self.where, memory.reset_for_timing)

    def signature(self) -> Signature:
        return Signature(obstacle=self.space.obstacle_to_export())

    def _work(self, candidate: Candidate) -> Run:
        return partial(self._function, self.space.config(candidate))

    def _results(self, returned: Any) -> Any:
        """Add the gradients that a call has left, unless a reference covers only its tensors."""
        if callable(self.options.verify) and has_tensors(returned):
            return returned
        gradients = self._calls.training.new_gradients()
        return (returned, gradients) if gradients else returned

    def _check_for_results(self, returned: Any, memory: Memory) -> None:
        """Refuse a function whose first call leaves nothing by which to tell a wrong config."""
        if self._has_results:
            return
        call, count = self._calls.last, len(tensors_returned(returned))
        # One number that came from no tensor is a status, such as 0.
        returns = has_tensors(returned) or count > 1 or (count and call.has_read_a_number)
        # Without a kernel's IR, an unchanged argument is an output only for want of another.
        writes = any(
            output.is_certain or not (output.region.is_unchanged() and call.has_allocated)
            for output in memory.written_now
        )
        if not (returns or writes):
            raise CannotCheckError(
                f"{self.key['kernel']} returns no tensor and writes none that can be compared, so "
                "a wrong config could win. Return its results, or pass verify=False"
            )
        self._has_results = True

    @contextmanager
    def _own_guard(self) -> Iterator[tuple[Memory, Calls]]:
        with Memory(self.where, self.key["kernel"]) as memory:
            yield memory, Calls(memory, self._mutates, self._builder)

    def _first_unfinished_build(self, candidate: Candidate, memory: Memory, calls: Calls) -> Build:
        try:
            memory.run(lambda _: calls.run(self._work(candidate), candidate), probes=True)
        except NotCompiledError as cut:
            return cut.build
        except Exception:
            pass  # the search will meet it again
        return Build()


@lru_cache(maxsize=4)
def _builder_of(name: str, device: Device) -> Builder:
    """Keep a function's builder, as its next key has most kernels in common with the last."""
    return Builder()
