"""Reads one call of an autotuned kernel by Triton's conventions: its key, pruners and hooks."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import AutotunerError

from tilewright._autotune.space import Config
from tilewright._core.device import INTERPRETER, Device
from tilewright._core.errors import ArgumentError
from tilewright._core.launch import leaves
from tilewright._gpu.probe import probe_gpu
from tilewright._triton.jit import (
    grid_of,
    innermost,
    is_interpreted,
    through_heuristics,
    values_under,
)
from tilewright._triton.launches import Arguments
from tilewright._tuner.launch import KernelLaunch, map_arguments, tensor_of, tensors_in


def is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape") and hasattr(value, "base")


def user_hook(tuner: Any, name: str) -> Any:
    """Give the user's own hook, if any. Triton's for `restore_value` and the like is none."""
    hook = getattr(tuner, name)
    assigned = getattr(hook, "__module__", "") != Autotuner.__module__
    serves_lists = tuner.restore_value or tuner.reset_to_zero
    is_users = getattr(tuner, f"user_defined_{name}") or (assigned and not serves_lists)
    return hook if is_users else None


def device_at(where: torch.device, interpreted: bool) -> Device:
    if interpreted:
        return INTERPRETER
    if where.type == "cuda":
        return probe_gpu(where.index)
    return replace(INTERPRETER, name="host")  # a Triton backend for CPUs


class Call:
    def __init__(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tuner, self.args, self.kwargs = tuner, args, kwargs
        self.positional = dict(zip(tuner.arg_names, args, strict=False))
        given = self.positional | kwargs
        self.named = {name: given[name] for name in tuner.arg_names if name in given}
        values = leaves(tuple(self.named.values()))
        self._block_shapes = [(x, list(x.block_shape)) for x in values if is_descriptor(x)]

    @cached_property
    def jit(self) -> Any:
        return innermost(self.tuner)

    @property
    def interpreted(self) -> bool:
        return is_interpreted(self.jit)

    @cached_property
    def tensors(self) -> list[Tensor]:
        return list(tensors_in(tuple(self.named.values())))

    @cached_property
    def where(self) -> torch.device:
        for tensor in self.tensors:
            if tensor.is_cuda:
                return tensor.device
        if self.interpreted or not torch.cuda.is_available():
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())

    @property
    def device(self) -> Device:
        return device_at(self.where, self.interpreted)

    @property
    def has_own_pruner(self) -> bool:
        """Whether a subclass of Triton's autotuner has replaced `prune_configs`."""
        return type(self.tuner).prune_configs is not Autotuner.prune_configs

    def on_its_gpu(self) -> torch.cuda.device:
        """Make the tensors' GPU the current one inside the block, if they have one."""
        return torch.cuda.device(self.where if self.where.type == "cuda" else -1)

    def tensors_named(self, names: Iterable[str]) -> list[Tensor]:
        return list(tensors_in(tuple(map(self.named.get, names))))

    def key_values(self) -> dict[str, Any]:
        return {name: _hashable(self.named[name]) for name in self.tuner.keys if name in self.named}

    def key(self, named: dict[str, Any] | None = None) -> tuple[Any, ...]:
        """Make Triton's key for `.cache`: the key's values, then each argument's dtype."""
        named = self.named if named is None else named
        values = (_hashable(named[name]) for name in self.tuner.keys if name in named)
        return (*values, *(str(arg.dtype) for arg in named.values() if hasattr(arg, "dtype")))

    def key_in_call_order(self) -> tuple[Any, ...]:
        """Make the key that Triton would, if the keywords are out of order."""
        return self.key(
            {n: v for n, v in (self.positional | self.kwargs).items() if n in self.named}
        )

    def hook_arguments(self, config: Config) -> dict[str, Any]:
        return {**self.positional, **self.kwargs, **config.all_kwargs()}

    def run(self, config: Config) -> Any:
        return self.tuner.fn.run(*self.args, **self.kwargs, **config.all_kwargs())

    def launch(self, config: Config, kernel: Any) -> KernelLaunch:
        """Describe the launch that `run` makes. `kernel` is its CompiledKernel, if known."""

        def send(arguments: Arguments) -> Any:
            return self.tuner.fn.run(*arguments[0], **arguments[1], **config.all_kwargs())

        given = (self.args, self.kwargs)
        return KernelLaunch(self.jit.__name__, kernel, self.jit_values(config), given, send)

    def subclass_bench(self, config: Config) -> Any:
        """Time a config by the `_bench` of a subclass of Triton's autotuner."""
        with self._as_tritons_call():
            return self.tuner._bench(*self.args, config=config, **self.kwargs)

    def jit_arguments(self, config: Config) -> Arguments | None:
        return through_heuristics(self.tuner.fn, (self.args, self.kwargs | config.all_kwargs()))

    def jit_values(self, config: Config) -> dict[str, Any]:
        return values_under(self.tuner, (self.args, self.kwargs | config.all_kwargs()))

    def grid(self, config: Config) -> tuple[int, ...]:
        return grid_of(self.kwargs["grid"], self.jit_values(config))

    def identity_of(self, kernel: Any, config: Config) -> Hashable:
        """Make a value that is equal for configs that the GPU cannot tell apart."""
        values, metadata = self.jit_values(config), kernel.metadata
        at_run_time = [name for name, kind in kernel.src.signature.items() if kind != "constexpr"]
        chosen = [values[name] for name in at_run_time if name not in self.named]
        resources = (metadata.num_warps, metadata.num_ctas, metadata.shared)
        return kernel.kernel, resources, self.grid(config), config.pre_hook, tuple(chosen)

    def zero_what_is_asked(self) -> None:
        if not user_hook(self.tuner, "pre_hook"):
            for tensor in self.tensors_named(self.tuner.reset_to_zero):
                tensor.data.zero_()

    def reset_descriptors(self) -> None:
        """Undo what a config's `pre_hook` has done to the descriptors' block shapes."""
        for descriptor, block_shape in self._block_shapes:
            descriptor.block_shape = list(block_shape)

    def rehearsed(self, config: Config) -> "Call":
        """Give the call as a config's `pre_hook` leaves it, on copies that touch no memory."""
        if config.pre_hook is None or not self._block_shapes:
            return self
        rehearsal = self._mapped(lambda leaf: _own_copy(leaf) if is_descriptor(leaf) else leaf)
        descriptors = [descriptor for descriptor, _ in rehearsal._block_shapes]
        bases = [descriptor.base for descriptor in descriptors]
        for descriptor in descriptors:
            descriptor.base = _without_memory(descriptor.base)
        with suppress(Exception):  # then the first launch compiles what the hook really wants
            config.pre_hook(rehearsal._mapped(_without_memory).hook_arguments(config))
        for descriptor, base in zip(descriptors, bases, strict=True):
            descriptor.base = base
        return rehearsal

    def pruned(self) -> list[Config]:
        """List the configs that the pruners leave."""
        configs = self._pruned()
        for config in configs:
            clashes = self.kwargs.keys() & config.kwargs.keys()
            if clashes:
                raise ArgumentError(
                    f"Conflicting meta-parameters: {', '.join(sorted(clashes))}. "
                    "The call gives them, and so does a config."
                )
        return configs

    def by_model(self, configs: list[Config]) -> list[Config]:
        if not self.tuner.perf_model:
            return configs
        return sorted(configs, key=lambda c: self.tuner.perf_model(**self.hook_arguments(c)))

    def _pruned(self) -> list[Config]:
        tuner = self.tuner
        if self.has_own_pruner:
            with self._as_tritons_call():
                return list(tuner.prune_configs(self.kwargs))
        configs = list(tuner.configs)
        if tuner.early_config_prune:
            configs = list(tuner.early_config_prune(configs, self.positional, **self.kwargs) or ())
            if not configs:
                raise AutotunerError("early_config_prune must leave at least one config")
        top_k = tuner.configs_top_k
        if isinstance(top_k, float) and top_k <= 1:
            top_k = int(len(tuner.configs) * top_k)
        elif tuner.perf_model and not isinstance(top_k, int):
            raise TypeError(f"top_k must be an int, or a float of at most 1, not {top_k!r}")
        if tuner.perf_model and len(configs) > top_k:
            return self.by_model(configs)[: max(top_k, 1)]
        return configs

    @contextmanager
    def _as_tritons_call(self) -> Iterator[None]:
        """Leave the arguments where the autotuner's own methods look for them."""
        self.tuner.nargs = self.positional
        try:
            yield
        finally:
            self.tuner.nargs = None

    def _mapped(self, convert: Callable[[Any], Any]) -> "Call":
        return Call(self.tuner, *map_arguments(convert, (self.args, self.kwargs)))


def _hashable(value: Any) -> Any:
    """Put a tensor's shape in its place: Triton would tune for each new tensor."""
    if tensor_of(value) is not None:
        return tuple(value.shape)
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


def _own_copy(descriptor: Any) -> Any:
    duplicate = copy.copy(descriptor)
    duplicate.block_shape = list(descriptor.block_shape)
    return duplicate


def _without_memory(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
