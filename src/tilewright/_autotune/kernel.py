"""Makes one call of a user's kernel tunable. It is searched on the caller's own arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tilewright._autotune import recorded_call
from tilewright._autotune.builds import Builder, KernelBuild, loaded_kernel
from tilewright._autotune.call import Call, user_hook
from tilewright._autotune.do_bench import DoBenchStopwatch, has_own_timing
from tilewright._autotune.scout import SCOUT
from tilewright._autotune.space import Config, ConfigSpace, is_plain
from tilewright._autotune.verify import checker_for
from tilewright._core import settings
from tilewright._core.launch import Resources
from tilewright._core.search.stragglers import likeliest_first
from tilewright._core.store.entry import Key, Signature, TimedCall
from tilewright._core.trial import Candidate
from tilewright._triton import jit, source
from tilewright._tuner.check import Checker
from tilewright._tuner.keys import platform_key
from tilewright._tuner.memory import GuardedRun, Memory
from tilewright._tuner.options import Options
from tilewright._tuner.stopwatch import Stopwatch
from tilewright._tuner.tunable import Build, Runner, Tunable, Urgency
from tilewright._tuner.winners import Definition

ADVICE = "Name outputs that may differ in scratch=[...], or pass a reference as verify="


class KernelDefinition(Definition):
    """An autotuned kernel, with the fields that all its keys share."""

    def __init__(self, tuner: Any, options: Options, is_bare: bool = False) -> None:
        """A kernel `is_bare` if it has no autotuner of its own, and `tuner` only stands in."""
        kernel, persists = jit.innermost(tuner), options.cache_results
        has_hooks = user_hook(tuner, "pre_hook") or user_hook(tuner, "post_hook")
        if persists is None:
            persists = not has_hooks or tuner.cache_results  # hooks expect to see the trials
        edition = source.edition_of(kernel) if persists else None
        super().__init__(kernel.__name__, persists, edition, ADVICE)
        heuristics = [source.describe([*table.items()]) for table in jit.heuristics_of(tuner)]
        self.options, self.is_bare = options, is_bare
        # The sizes that this process has searched, by the bucket that they could have shared.
        self.searches: dict[str, set[tuple[tuple[str, int], ...]]] = {}
        self.has_hinted = False
        self.fields: Key = {
            "op": "kernel",
            "kernel": kernel.__name__,
            "source": source.digest([source.source_digest(kernel), *heuristics]),
            "do_bench": source.describe(jit.do_bench_of(tuner)),
            "verify": source.describe([options.verify, *sorted(options.scratch)]),
        }


class KernelTunable(Tunable):
    """A kernel is a function that makes one launch, which is known before it is made."""

    space: ConfigSpace
    definition: KernelDefinition

    def __init__(self, call: Call, definition: KernelDefinition) -> None:
        tuner, options = call.tuner, definition.options
        self.call, self.definition, self.options = call, definition, options
        self.where, self.device = call.where, call.device
        self.private_store = definition.private_store
        values = {name: options.bucketed(name, v) for name, v in call.key_values().items()}
        self.key = definition.fields | {
            "arguments": {name: source.describe(value) for name, value in values.items()},
            "dtypes": {n: str(arg.dtype) for n, arg in call.named.items() if hasattr(arg, "dtype")},
            **platform_key(self.device),
        }
        del self.key["torch"]  # which neither compiles nor launches it
        self.space = ConfigSpace(
            tuner.configs, call.pruned(), options, tuner.arg_names, call.by_model
        )
        self.is_bitwise = settings.is_bitwise()
        if self.is_bitwise:
            self.space.by_model = list  # the author's order decides which bits are right
            self.key["bitwise"] = self.space.order_digest()
        self.needs_search = not call.kwargs.get("warmup")
        self._hooks = (user_hook(tuner, "pre_hook"), user_hook(tuner, "post_hook"))
        self.waits_for_all = any(self._hooks)  # hooks expect to see every config
        self._builder, self._has_searched = Builder(), False
        if not call.interpreted:
            jit.start_hashing_triton()  # a rank that waits for another's search needs it next

    def build(self, candidates: Sequence[Candidate], urgency: Urgency) -> dict[Candidate, Build]:
        builds = {c: self._builder.plan(self.call, self.space.config(c)) for c in candidates}
        in_order = [builds[candidate] for candidate in likeliest_first(candidates)]
        if urgency is Urgency.BACKGROUND:
            self._builder.submit_in_background(in_order)
        else:
            self._builder.submit(in_order, urgent=urgency is Urgency.CALL)
        if urgency is Urgency.SEARCH and not self._has_searched:
            self._has_searched = True
            if self._builder.is_unforeseen:
                SCOUT.start(self.call)
        return dict(builds)

    def load(self, candidate: Candidate) -> None:
        loaded_kernel(self.call, self.space.config(candidate))

    def load_guess(self, candidate: Candidate) -> None:
        """Compile it in a worker, as it may crash the compiler."""
        self._finish(self.space.config(candidate), self.build([candidate], Urgency.CALL)[candidate])

    def bind(self, candidate: Candidate, build: Build) -> Runner:
        call, config = self.call, self.space.config(candidate)
        try:
            compile_s, kernel = self._finish(config, build)
        except Exception as error:
            if not any(self._hooks):
                raise
            failing = partial(self._between_hooks, config, partial(_raise, error))
            return Runner(failing, lambda _: failing())  # hooks see this trial too

        def run_guarded(memory: Memory) -> None:
            self._between_hooks(config, lambda: memory.launch(call.launch(config, kernel)))

        run = partial(self._between_hooks, config, partial(call.run, config))
        runner = Runner(run, run_guarded, [compile_s])
        if kernel is not None:
            runner.resources = Resources(kernel.metadata.shared, kernel.n_regs, 4 * kernel.n_spills)
            runner.identity = None if any(self._hooks) else call.identity_of(kernel, config)
        return runner

    def protect(self, memory: Memory) -> None:
        call = self.call
        has_hooks = any(self._hooks) or any(c.pre_hook for c in self.space.configs.values())
        if has_hooks or callable(self.options.verify):  # either may write to any argument
            memory.declare(call.tensors, is_read=False)
        memory.declare(call.tensors_named(call.tuner.restore_value), is_read=True)
        memory.zeroed += memory.declare(call.tensors_named(call.tuner.reset_to_zero), is_read=False)
        memory.on_reset(call.reset_descriptors)
        memory.dtypes.update(tensor.dtype for tensor in call.tensors)

    def checker(self, memory: Memory, runs: Mapping[Candidate, GuardedRun]) -> Checker:
        return checker_for(self.options, memory, runs, self._run_reference, self.space.layout_of)

    def stopwatch(self, memory: Memory) -> Stopwatch:
        if has_own_timing(self.call.tuner):
            return DoBenchStopwatch(self.call, self.space, memory)
        return super().stopwatch(memory)

    def signature(self) -> Signature | None:
        call, needs = self.call, []
        if "grid" not in call.kwargs or not self.needs_search:  # a trace, or a warm-up
            return None
        if call.tuner.early_config_prune or call.has_own_pruner:
            needs.append("prune_configs_by")
        if any(config.pre_hook for config in self.space.listed):
            needs.append("pre_hook")
        passed = [name for name in call.positional | call.kwargs if name in self.key["dtypes"]]
        return Signature(tuple(passed), tuple(needs), obstacle=self._obstacle_to_export())

    def timed_call(self, winner: Candidate) -> TimedCall:
        call, config = self.call, self.space.config(winner)
        arguments = {name: source.describe(value) for name, value in call.key_values().items()}
        timed = TimedCall(arguments, max((tensor.nbytes for tensor in call.tensors), default=0))
        with suppress(Exception):  # a figure for a report must not cost the search its result
            launch = call.launch(config, loaded_kernel(call, config))
            return replace(timed, moved_bytes=launch.moved_bytes(), flops=launch.flops())
        return timed

    def _obstacle_to_export(self) -> str:
        if self.definition.is_bare:
            return "it has no autotuner, so no key says what its config depends on"
        for name in self.key["arguments"]:
            if not is_plain(self.call.named[name]):
                return f"its key has {name}, which is no number, string, bool or None"
        return self.space.obstacle_to_export()

    def workload_entry(self) -> dict[str, Any]:
        return recorded_call.workload_entry(self.call)

    def _finish(self, config: Config, build: Build) -> tuple[float, Any]:
        """Give a build's compile time, and Triton's CompiledKernel if one can be found."""
        assert isinstance(build, KernelBuild)
        return build.finish(), loaded_kernel(self.call, config, build)

    def _between_hooks(self, config: Config, launch: Callable[[], Any]) -> None:
        pre_hook, post_hook = self._hooks
        arguments = self.call.hook_arguments(config)
        self.call.reset_descriptors()
        if config.pre_hook:
            config.pre_hook(arguments)
        if pre_hook:
            pre_hook(arguments)
        failure = None
        try:
            launch()
        except Exception as error:
            failure = error
            raise
        finally:
            if post_hook:
                post_hook(arguments, exception=failure)

    def _run_reference(self, _: Memory) -> Any:
        """Call `verify` with the kernel's arguments: as a dict, by name, or as they were given."""
        reference: Any = self.options.verify
        named, wanted = self.call.named, inspect.signature(reference).parameters
        with torch.no_grad():
            if len(wanted) == 1 and not wanted.keys() & named and _is_plain(*wanted.values()):
                return reference(dict(named))
            if wanted.keys() <= named.keys():
                return reference(**{name: named[name] for name in wanted})
            kwargs = {name: value for name, value in self.call.kwargs.items() if name in named}
            return reference(*self.call.args, **kwargs)


def _is_plain(parameter: inspect.Parameter) -> bool:
    return parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)


def _raise(error: Exception) -> None:
    raise error
