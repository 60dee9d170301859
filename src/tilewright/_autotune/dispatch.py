"""Launches an autotuned kernel: looks its key's config up. A new key goes to the tuner."""

import logging
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from statistics import quantiles
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from triton import Config as StockConfig
from triton.errors import TritonError
from triton.runtime import JITFunction

from tilewright._autotune import buckets
from tilewright._autotune.audits import audit_new_key
from tilewright._autotune.binding import Binding
from tilewright._autotune.call import Call, user_hook
from tilewright._autotune.explore.explorer import Explorer
from tilewright._autotune.explore.recording import record_exploration
from tilewright._autotune.kernel import KernelDefinition, KernelTunable
from tilewright._autotune.scout import SCOUT
from tilewright._autotune.space import Config, changed, split_launch_options
from tilewright._core import settings, workload_log
from tilewright._core.counts import count_miss
from tilewright._core.launch import leaves
from tilewright._core.settings import is_bitwise
from tilewright._core.trial import Status, Trial
from tilewright._gpu.probe import capturing
from tilewright._torch.cuda import current_device
from tilewright._torch.machinery import never_trace, unobserved, untraced
from tilewright._torch.switches import is_deterministic
from tilewright._triton import interpreter
from tilewright._triton.jit import innermost, is_interpreted, tell_listener
from tilewright._triton.quiet import quiet_assembler
from tilewright._tuner import audit, policy
from tilewright._tuner.launch import tensor_of
from tilewright._tuner.options import Options
from tilewright._tuner.tunable import Choice

logger = logging.getLogger("tilewright")

Key = tuple[Any, ...]

TUNERS: WeakSet[Any] = WeakSet()  # all that tune our way
_DEFINING = threading.Lock()  # threads share a kernel's results, even if those do not persist


def _conditions() -> Hashable:
    return settings.fingerprint(), is_deterministic()


def _bits_matter() -> bool:
    """Whether a winner that was chosen by its time alone will not do."""
    return is_deterministic() or is_bitwise()


@dataclass
class Guess:
    """A config that stays out of `.cache`, and holds while the settings do."""

    config: Config
    is_due: Callable[[], bool] | None = None  # in background mode: whether to choose again
    is_miss: bool = False
    conditions: Hashable = field(default_factory=_conditions)

    def use(self) -> Config:
        if self.is_miss:
            count_miss()
        return self.config

    def holds(self) -> bool:
        return self.conditions == _conditions() and not (self.is_due and self.is_due())


class State:
    """What we keep beside a Triton Autotuner's own attributes."""

    def __init__(self, tuner: Any, options: Options) -> None:
        TUNERS.add(tuner)
        self.options = options
        self.configs = tuner.configs[:]  # as they were when the winners were chosen
        self.only = self.configs[0] if len(self.configs) == 1 else None
        self.names = tuner.keys[:]
        self.plain_kernel: Any = tuner.fn if _is_plain(tuner.fn) else None
        self.bindings: dict[Hashable, Binding] = {}
        self.keys: dict[Hashable, Key] = {}  # from a quick key to the key of `.cache`
        self.winners: dict[Key, Config] = {}  # the entries of `.cache` that are ours
        self.guesses: dict[Key, Guess] = {}
        self._definition: KernelDefinition | None = None
        self.explorer = Explorer(tuner, partial(self.definition, tuner))
        self.explores: Callable[[], Any] = settings.explores
        if options.explore is not None:
            self.explores = lambda: options.explore
        self.audited: set[Key] | None = None  # under `tilewright check`, the keys so far
        if audit.is_on():
            self.audited, self.explores = set(), lambda: False
            self.options = audit.without_limits(options)
        self.interpreted = is_interpreted(tuner)
        self.has_many_gpus = torch.cuda.device_count() > 1
        if self.interpreted:
            interpreter.install_fixes()
        for name in (name for name in tuner.keys if name not in tuner.arg_names):
            logger.warning(
                "%s: key names %r, which is no argument", innermost(tuner).__name__, name
            )

    def definition(self, tuner: Any) -> KernelDefinition:
        with _DEFINING:
            if self._definition is None:  # which digests the source, so not at import
                self._definition = KernelDefinition(tuner, self.options)
        return self._definition

    def tunable(self, call: Call) -> KernelTunable:
        return buckets.shared_if_asked(KernelTunable(call, self.definition(call.tuner)))

    def cached(self, tuner: Any, key: Key) -> Config:
        """Look in `.cache`. Where the bits matter, only what the caller has put there counts."""
        config = tuner.cache.get(key)
        return None if _bits_matter() and config is self.winners.get(key) else config


def _is_plain(kernel: Any) -> bool:
    return isinstance(kernel, JITFunction) and type(kernel).run is JITFunction.run


def launcher(tuner: Any, grid: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: launch(tuner, grid, False, args, kwargs)


def launch(
    tuner: Any,
    grid: Any,
    warmup: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    asked: dict[str, Any] | None = None,
) -> Any:
    """Launch with the key's config. `asked` are launch options that the call has passed."""
    if is_dynamo_compiling():
        return _untraced(tuner, grid, warmup, args, kwargs)
    form = (len(args), *kwargs) if kwargs else len(args)
    try:
        state = tuner._tilewright
        binding = state.bindings[form]
        config = state.only or tuner.cache[state.keys[binding.quick_key(args, kwargs)]]
    except (AttributeError, KeyError, TypeError):
        config = None
    if config is None or tuner.configs != state.configs or is_deterministic() or is_bitwise():
        state = current_state(tuner)
        if (binding := state.bindings.get(form)) is None:
            binding = Binding(tuner, len(args), kwargs)
            if state.audited is None:  # or else every launch is to come this way
                state.bindings[form] = binding
        if binding.overrules_config or (binding.has_launch_options and state.explores()):
            return _from_own_options(tuner, grid, warmup, args, kwargs)
        given = dict(grid=grid, warmup=warmup, **kwargs)
        if state.audited is not None and not warmup:
            audit_new_key(Call(tuner, args, given), state.definition(tuner), state.audited)
        config = state.only or _find_config(tuner, state, binding, args, given)
    if state.has_many_gpus and (index := _other_gpu(*args, *kwargs.values())) is not None:
        with torch.cuda.device(index):
            return launch(tuner, grid, warmup, args, kwargs, asked)
    if binding.overrules_config:
        return _from_own_options(tuner, grid, warmup, args, kwargs)
    if state.explores():
        if binding.has_launch_options:
            return _from_own_options(tuner, grid, warmup, args, kwargs)
        # A stand-in for a winner is no place to start from, and a timed choice would not repeat.
        is_winner = config is state.only or not state.guesses or config in tuner.cache.values()
        if is_winner and not warmup and not _bits_matter():
            pick = state.explorer.pick(config, grid, args, kwargs | asked if asked else kwargs)
            try:
                return _run(tuner, state, binding, pick.config, grid, warmup, args, kwargs)
            except TritonError as error:
                pick.give_up(error)
    if asked:
        config = changed(config, asked)
    return _run(tuner, state, binding, config, grid, warmup, args, kwargs)


def _from_own_options(
    tuner: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Take the launch options out of a call's keywords, to take the place of the winner's."""
    asked, others = split_launch_options(kwargs)
    return launch(tuner, grid, warmup, args, others, asked)


def _run(
    tuner: Any,
    state: State,
    binding: Binding,
    config: Config,
    grid: Any,
    warmup: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    tuner.best_config = config
    if (
        type(config) is StockConfig
        and config.pre_hook is config.maxnreg is config.ir_override is None
        and (config.num_ctas == 1 and config.num_warps and config.num_stages)
        and tuner.fn is state.plain_kernel
        and not tuner.fn.pre_run_hooks  # they may look for an argument among the keywords
    ):
        return binding.run(config, grid, warmup, args, kwargs)
    kwargs = dict(grid=grid, warmup=warmup, **kwargs)
    if config.pre_hook is not None:
        named = dict(zip(tuner.arg_names, args, strict=False))
        config.pre_hook(named | kwargs | config.all_kwargs())
    if not state.interpreted:
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())
    # The interpreter patches Triton's modules, so threads take turns; and it copies the tensors.
    with policy.SEARCHING, unobserved():
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


# Dynamo meets `launch` only if it could not record the kernel: inside a trace, or as a frame of its
# own. Neither way may it follow a search.
_untraced = untraced(launch)
never_trace(launch)
never_trace(_from_own_options)
never_trace(_run)
never_trace(launcher(None, None))


def _other_gpu(*values: Any) -> int | None:
    """Give the first tensor's GPU, unless that is the current one."""
    for value in values:
        # As tensor_of, whose call would add 0.05 us to every launch on a host with many GPUs.
        tensor = value if isinstance(value, Tensor) else getattr(value, "base", None)
        if isinstance(tensor, Tensor) and (index := tensor.get_device()) >= 0:
            return None if index == current_device() else index
    return None


def _find_config(
    tuner: Any, state: State, binding: Binding, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Config:
    try:
        quick = binding.quick_key(args, kwargs)
        guess = state.guesses.get(state.keys.get(quick, ()))
    except TypeError:  # an unhashable key
        quick, guess = (), None
    if guess and guess.holds():
        return guess.use()
    call = Call(tuner, args, kwargs)
    key = call.key()
    if quick and all(tensor_of(leaf) is None for leaf in leaves(quick)):
        state.keys[quick] = key
    config = state.cached(tuner, key) or state.cached(tuner, call.key_in_call_order())
    if config:
        return config
    guess = state.guesses.get(key)
    if guess and (guess.holds() or capturing(call.where)):
        return guess.use()
    with unobserved(), call.on_its_gpu():
        return _choose(state.tunable(call), state, is_first_call=guess is None)


def _choose(tunable: KernelTunable, state: State, is_first_call: bool) -> Config:
    call, configs = tunable.call, tunable.space.configs
    if SCOUT.is_dry_run:
        return _foresee(tunable)
    key, is_launch = call.key(), not call.kwargs.get("warmup")
    if is_launch and workload_log.is_on():
        if state.explores():  # here too, as a config that is only a guess is not explored
            record_exploration(call, tunable.definition)
        else:
            workload_log.note(tunable.workload_entry())
    if is_launch and is_first_call:
        call.zero_what_is_asked()  # as Triton does on a key's first call, whatever is stored
    if len(configs) == 1:
        return _keep(state, call, next(iter(configs.values())))
    was_cleared = key in state.winners and key not in call.tuner.cache
    if was_cleared and tunable.private_store and not tunable.options.bucket:
        del state.winners[key]
        tunable.private_store.forget(tunable.key)  # clearing `.cache` has the kernel tuned again
    with quiet_assembler():
        choice = policy.resolve(tunable)
    config = tunable.space.config(choice.candidate)
    if choice.source == "measured":
        buckets.note_search(tunable)
    if choice.source != "predicted":
        _report(tunable, choice, config)
        return _keep(state, call, config)
    guess = Guess(config, choice.is_due, choice.is_miss)
    if is_launch and not choice.is_provisional:
        state.guesses[key] = guess
    return guess.use()


def _keep(state: State, call: Call, winner: Config) -> Config:
    key = call.key()
    if _bits_matter():  # `.cache` serves the other calls
        state.guesses[key] = Guess(winner)
    else:
        state.guesses.pop(key, None)
        call.tuner.cache[key] = winner
        state.winners[key] = winner
    return winner


def _report(tunable: KernelTunable, choice: Choice, winner: Config) -> None:
    """Do for a winner what Triton does: set the tuner's timings, and call its hook and listener."""
    call, space, tuner = tunable.call, tunable.space, tunable.call.tuner
    trials = [trial for candidate, trial in choice.trials.items() if space.admits(candidate)]
    tuner.configs_timings = {space.config(t.candidate): _quantiles_ms(t) for t in trials}
    if choice.took_s is not None:
        tuner.bench_time = choice.took_s
        pre_hook = user_hook(tuner, "pre_hook")
        if pre_hook:
            pre_hook(call.hook_arguments(winner), reset_only=True)
    tell_listener(tuner, call.key(), winner, choice.took_s)


def _quantiles_ms(trial: Trial) -> list[float]:
    """List the typical time, then the 20th and 80th percentiles, as Triton does."""
    if trial.status is not Status.OK:
        return [float("inf")] * 3
    fifths = quantiles(trial.samples_us * 2, n=5, method="inclusive")
    return [time_us / 1e3 for time_us in (trial.time_us, fifths[0], fifths[-1])]


def _foresee(tunable: KernelTunable) -> Config:
    """Tell the scout what a search would compile, and go on with the likeliest config."""
    stored = policy.lookup(tunable)
    candidates = [stored.candidate] if stored else policy.first_needed(tunable)
    configs = [tunable.space.config(candidate) for candidate in candidates]
    SCOUT.foresee(tunable.call, configs)
    return configs[0]


def current_state(tuner: Any) -> State:
    """Give a tuner's state, anew if its configs or its key have been changed."""
    state: State | None = tuner.__dict__.get("_tilewright")
    if state is None:
        state = tuner.__dict__.setdefault("_tilewright", State(tuner, Options()))
    if tuner.configs != state.configs or tuner.keys != state.names:
        for key, config in state.winners.items():
            if tuner.cache.get(key) is config:
                del tuner.cache[key]
        state = tuner._tilewright = State(tuner, state.options)
    assert state is not None
    return state
