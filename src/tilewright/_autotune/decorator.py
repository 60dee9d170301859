"""`tilewright.autotune` makes a Triton `Autotuner` that tunes our way."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from triton import Config
from triton.runtime import Autotuner, MockTensor

from tilewright._autotune.builds import Builder
from tilewright._autotune.call import Call
from tilewright._autotune.dispatch import State, launch, launcher
from tilewright._autotune.space import named
from tilewright._core.errors import ArgumentError
from tilewright._core.trial import CandidateError
from tilewright._torch.hooks import restores_writes
from tilewright._tuner.options import Options


class TunedKernel(Autotuner):  # type: ignore[misc]
    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        return launch(self, grid, warmup, args, kwargs)

    __getitem__ = launcher

    @property
    def use_cuda_graph(self) -> bool:
        """Dynamo leaves a kernel that has this out of its graphs, where no trial's writes stay."""
        return self._use_cuda_graph or not restores_writes()

    @use_cuda_graph.setter
    def use_cuda_graph(self, is_asked: bool) -> None:
        self._use_cuda_graph = is_asked

    def warmup(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Compile every config that the pruners leave, in parallel."""
        call = Call(self, tuple(map(MockTensor.wrap_dtype, args)), kwargs)
        configs, builder = named(call.pruned()).values(), Builder()
        builds = [builder.plan(call, config) for config in configs]
        builder.submit(builds)
        for build in builds:
            with suppress(CandidateError):  # Triton raises its own below
                build.finish()
        calls = ((call.rehearsed(config), config.all_kwargs()) for config in configs)
        return [self.fn.warmup(*c.args, **c.kwargs, **chosen) for c, chosen in calls]


def autotune(
    configs: Iterable[Config],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., Any] | None = None,
    post_hook: Callable[..., Any] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool | None = None,
    *,
    max_trials: int | None = None,
    time_budget_s: float | None = None,
    bucket: Mapping[str, str | Callable[[Any], Any]] | None = None,
    verify: bool | Callable[..., Any] = True,
    scratch: Sequence[str] = (),
    isolate: bool = False,
    explore: bool | None = None,
) -> Callable[[Any], Autotuner]:
    """Tune a kernel, as `triton.autotune` does. Its arguments come first. See docs/autotune.md.

    cache_results: by default results persist, unless there is a pre_hook or a post_hook.
    max_trials: time at most this many configs for a key.
    time_budget_s: stop searching after this long, once a config works.
    bucket: {"M": "pow2"} or {"M": function}, so that nearby sizes share a winner.
    verify: True checks the winner against the other configs, and a function against itself.
    scratch: arguments whose contents may differ from config to config.
    isolate: make first launches in another process, which may crash or hang.
    explore: True looks for faster configs beyond the list, False never does. See docs/exploring.md.
    """
    lists = {"key": key, "reset_to_zero": reset_to_zero, "restore_value": restore_value}
    for what, names in (lists | {"scratch": scratch}).items():
        if isinstance(names, str):
            raise ArgumentError(f"{what} must be a list of names, such as [{names!r}]")
    listed = configs if isinstance(configs, list) else list(configs or ())
    for config in listed:
        if not isinstance(config, Config):
            raise ArgumentError(f"configs must hold triton.Config objects, not {config!r}")
    limits = (cache_results, max_trials, time_budget_s)
    options = Options(*limits, bucket or {}, verify, scratch or (), isolate, explore)

    def decorate(kernel: Any) -> Autotuner:
        if not hasattr(kernel, "arg_names"):
            raise ArgumentError("tilewright.autotune goes above @triton.jit")
        options.check(kernel.arg_names, key or ())
        for what in ("reset_to_zero", "restore_value"):
            if unknown := [name for name in lists[what] or () if name not in kernel.arg_names]:
                raise ArgumentError(f"{what} names {unknown[0]!r}, which is no argument")
        # Newer Tritons refuse a key that names no argument, so it is set below, with a warning.
        first = (kernel, kernel.arg_names, listed, list[str](), reset_to_zero, restore_value)
        hooks = {"pre_hook": pre_hook, "post_hook": post_hook, "prune_configs_by": prune_configs_by}
        timing = {"warmup": warmup, "rep": rep, "use_cuda_graph": use_cuda_graph}
        tuner = TunedKernel(
            *first, **hooks, **timing, do_bench=do_bench, cache_results=bool(cache_results)
        )
        tuner.keys = key if isinstance(key, list) else list(key or ())
        tuner._tilewright = State(tuner, options)
        return tuner

    return decorate
