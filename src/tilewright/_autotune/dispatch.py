"""Every launch makes a key, does two look-ups and runs. Everything else happens on a miss."""

import logging
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from triton import Config as StockConfig
from triton.runtime import JITFunction

from tilewright._autotune import recorded_call
from tilewright._autotune.binding import Binding
from tilewright._autotune.call import Call, tensor_of
from tilewright._autotune.configs import Config
from tilewright._autotune.miss import Guess, KernelMiss
from tilewright._autotune.options import Options
from tilewright._autotune.scout import SCOUT
from tilewright._autotune.stored_winners import StoredWinners
from tilewright._core import settings, workload_log
from tilewright._core.launch import leaves
from tilewright._gpu.probe import capturing
from tilewright._torch.cuda import current_device
from tilewright._torch.machinery import never_trace, unobserved, untraced
from tilewright._torch.switches import is_deterministic
from tilewright._triton import interpreter
from tilewright._triton.jit import innermost, is_interpreted
from tilewright._triton.quiet import quiet_assembler
from tilewright._tuner.policy import SEARCHING, resolve

logger = logging.getLogger("tilewright")

Key = tuple[Any, ...]

TUNERS: WeakSet[Any] = WeakSet()  # all that tune our way


class State:
    """We keep this state beside a Triton Autotuner's own attributes."""

    def __init__(self, tuner: Any, options: Options) -> None:
        TUNERS.add(tuner)
        self.options = options
        self.configs = tuner.configs[:]  # as they were when the winners were chosen
        self.only = self.configs[0] if len(self.configs) == 1 else None
        self.names = tuner.keys[:]
        self.plain_kernel = tuner.fn if _is_plain(tuner.fn) else None
        self.bindings: dict[Hashable, Binding] = {}
        self.keys: dict[Hashable, Key] = {}  # from a quick key to the key of `.cache`
        self.winners: dict[Key, Config] = {}  # the entries of `.cache` that are ours
        self.guesses: dict[Key, Guess] = {}
        self.stores: dict[Hashable, StoredWinners] = {}
        self.interpreted = is_interpreted(tuner)
        self.has_many_gpus = torch.cuda.device_count() > 1
        if self.interpreted:
            interpreter.install_fixes()
        for name in (name for name in tuner.keys if name not in tuner.arg_names):
            logger.warning(
                "%s: key names %r, which is no argument", innermost(tuner).__name__, name
            )

    def stored(self, call: Call, config: settings.Settings) -> StoredWinners:
        place = (config.store, config.bundle, config.bundle and config.mode)
        if place not in self.stores:
            self.stores[place] = StoredWinners(call, self.options, config)
        return self.stores[place]

    def cached(self, tuner: Any, key: Key) -> Config:
        """Deterministic mode takes an entry of `.cache` only if the caller has put it there."""
        config = tuner.cache.get(key)
        return None if is_deterministic() and config is self.winners.get(key) else config


def _is_plain(kernel: Any) -> bool:
    return isinstance(kernel, JITFunction) and type(kernel).run is JITFunction.run


def launcher(tuner: Any, grid: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: launch(tuner, grid, False, args, kwargs)


def launch(
    tuner: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if is_dynamo_compiling():
        return _untraced(tuner, grid, warmup, args, kwargs)
    form = (len(args), *kwargs) if kwargs else len(args)
    try:
        state = tuner._tilewright
        binding = state.bindings[form]
        config = state.only or tuner.cache[state.keys[binding.quick_key(args, kwargs)]]
    except (AttributeError, KeyError, TypeError):
        config = None
    if config is None or tuner.configs != state.configs or is_deterministic():
        state = current_state(tuner)
        if (binding := state.bindings.get(form)) is None:
            binding = state.bindings[form] = Binding(tuner, len(args), kwargs)
        given = dict(grid=grid, warmup=warmup, **kwargs)
        config = state.only or _find_config(tuner, state, binding, args, given)
    tuner.best_config = config
    if state.has_many_gpus and (index := _other_gpu(*args, *kwargs.values())) is not None:
        with torch.cuda.device(index):
            return launch(tuner, grid, warmup, args, kwargs)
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
    with SEARCHING, unobserved():
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


# Dynamo meets `launch` only if it could not record the kernel: inside a trace, or as a frame of its
# own. Neither way may it follow a search.
_untraced = untraced(launch)
never_trace(launch)
never_trace(launcher(None, None))


def _other_gpu(*values: Any) -> int | None:
    """The result is the first tensor's GPU, unless that is the current one."""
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
    if quick and all(tensor_of(leaf) is None for _, leaf in leaves(quick)):
        state.keys[quick] = key
    if config := state.cached(tuner, key) or state.cached(tuner, call.key_in_call_order()):
        return config
    guess = state.guesses.get(key)
    if guess and (guess.holds() or capturing(call.where)):
        return guess.use()
    with unobserved(), torch.cuda.device(call.where if call.where.type == "cuda" else -1):
        return _resolve(call, state, key, guess)


def _resolve(call: Call, state: State, key: Key, earlier: Guess | None) -> Config:
    tuner = call.tuner
    if SCOUT.is_dry_run:
        configs = KernelMiss(call, state.stored(call, settings.current())).first_configs()
        SCOUT.foresee(call, configs)
        return configs[0]
    if workload_log.is_on() and not call.kwargs.get("warmup"):
        workload_log.note(recorded_call.workload_entry(call))

    def keep(config: Config) -> Config | Guess:
        if is_deterministic():  # `.cache` serves the calls that are not
            return Guess(config)
        state.guesses.pop(key, None)
        tuner.cache[key] = state.winners[key] = config
        return config

    winners = state.stored(call, settings.current())
    with quiet_assembler():
        found = resolve(KernelMiss(call, winners, earlier, keep, lambda: state.cached(tuner, key)))
    if call.kwargs.get("warmup"):
        return found.config if isinstance(found, Guess) else found
    if earlier is None:
        call.zero_what_is_asked()  # as stock does on a key's first call, whatever the store holds
    if not isinstance(found, Guess):
        return found
    if settings.current().mode in ("predict", "serve") or not capturing(call.where):
        state.guesses[key] = found
    return found.use()


def current_state(tuner: Any) -> State:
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
