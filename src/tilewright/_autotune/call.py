"""A `Call` is one call of an autotuned kernel, read by Triton's conventions."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import AutotunerError

from tilewright._autotune.configs import Config, named
from tilewright._core.device import INTERPRETER, Device
from tilewright._core.errors import ArgumentError
from tilewright._core.launch import leaves, map_leaves
from tilewright._core.trial import Candidate
from tilewright._gpu.probe import probe_gpu
from tilewright._triton.jit import Arguments, by_name, innermost, is_interpreted, through_heuristics


def tensor_of(value: Any) -> Tensor | None:
    """The tensor is the value itself, or what a descriptor or `triton.reinterpret` wraps."""
    tensor = value if isinstance(value, Tensor) else getattr(value, "base", None)
    return tensor if isinstance(tensor, Tensor) else None


def tensors_in(value: Any) -> Iterator[Tensor]:
    for _, leaf in leaves(value):
        if (tensor := tensor_of(leaf)) is not None and tensor.numel():
            yield tensor


def is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape") and hasattr(value, "base")


def user_hook(tuner: Any, name: str) -> Any:
    """A hook that only serves `restore_value` or `reset_to_zero` is not the user's."""
    hook = getattr(tuner, name)
    assigned = getattr(hook, "__module__", "") != Autotuner.__module__
    serves_lists = tuner.restore_value or tuner.reset_to_zero
    return (
        hook if getattr(tuner, f"user_defined_{name}") or (assigned and not serves_lists) else None
    )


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

    def key(self, named: dict[str, Any] | None = None) -> tuple[Any, ...]:
        """Triton keys `.cache` by the key's values, then each argument's dtype."""
        named = self.named if named is None else named
        values = (_hashable(named[name]) for name in self.tuner.keys if name in named)
        return (*values, *(str(arg.dtype) for arg in named.values() if hasattr(arg, "dtype")))

    def key_in_call_order(self) -> tuple[Any, ...]:
        """Triton makes this key of keywords that are out of order."""
        return self.key(
            {n: v for n, v in (self.positional | self.kwargs).items() if n in self.named}
        )

    def hook_arguments(self, config: Config) -> dict[str, Any]:
        return {**self.positional, **self.kwargs, **config.all_kwargs()}

    def run(self, config: Config) -> Any:
        return self.tuner.fn.run(*self.args, **self.kwargs, **config.all_kwargs())

    def jit_arguments(self, config: Config) -> Arguments | None:
        return through_heuristics(self.tuner.fn, (self.args, self.kwargs | config.all_kwargs()))

    def jit_values(self, config: Config) -> dict[str, Any]:
        """The values go by name, with heuristics and defaults filled in."""
        arguments = self.jit_arguments(config) or (self.args, self.kwargs | config.all_kwargs())
        return by_name(self.jit, arguments)

    def grid(self, config: Config) -> tuple[int, ...]:
        grid = self.kwargs["grid"]
        return (*(grid(self.jit_values(config)) if callable(grid) else grid), 1, 1)[:3]

    def launch_of(self, kernel: Any, config: Config) -> Hashable:
        """The result is equal for configs that the GPU cannot tell apart."""
        values, metadata = self.jit_values(config), kernel.metadata
        at_run_time = [name for name, kind in kernel.src.signature.items() if kind != "constexpr"]
        chosen = [values[name] for name in at_run_time if name not in self.named]
        resources = (metadata.num_warps, metadata.num_ctas, metadata.shared)
        return kernel.kernel, resources, self.grid(config), config.pre_hook, tuple(chosen)

    def zero_what_is_asked(self) -> None:
        if not user_hook(self.tuner, "pre_hook"):
            for tensor in tensors_in(tuple(map(self.named.get, self.tuner.reset_to_zero))):
                tensor.data.zero_()

    def rehearsed(self, config: Config) -> "Call":
        """The config's `pre_hook` runs on copies of the descriptors, and touches no memory."""
        originals = leaves(tuple(self.named.values()))
        if config.pre_hook is None or not any(is_descriptor(leaf) for _, leaf in originals):
            return self
        twin = self._mapped(lambda leaf: _own_copy(leaf) if is_descriptor(leaf) else leaf)
        descriptors = [x for _, x in leaves(tuple(twin.named.values())) if is_descriptor(x)]
        bases = [descriptor.base for descriptor in descriptors]
        for descriptor in descriptors:
            descriptor.base = _without_memory(descriptor.base)
        with suppress(Exception):  # then the first launch compiles what the hook really wants
            config.pre_hook(twin._mapped(_without_memory).hook_arguments(config))
        for descriptor, base in zip(descriptors, bases, strict=True):
            descriptor.base = base
        return twin

    def with_tensors(self, convert: Callable[[Tensor], Tensor]) -> "Call":
        """Tensors inside descriptors are converted too."""

        def converted(leaf: Any) -> Any:
            if (tensor := tensor_of(leaf)) is None or not tensor.numel():
                return leaf
            if tensor is leaf:
                return convert(tensor)
            wrapper = copy.copy(leaf)
            wrapper.base = convert(tensor)
            return wrapper

        return self._mapped(converted)

    def candidates(self, configs: Iterable[Config] | None = None) -> dict[Candidate, Config]:
        """This names `configs`, which are by default those that the pruners leave."""
        configs = self._pruned() if configs is None else list(configs)
        for config in configs:
            if clashes := self.kwargs.keys() & config.kwargs.keys():
                raise ArgumentError(
                    f"Conflicting meta-parameters: {', '.join(sorted(clashes))}. "
                    "The call gives them, and so does a config."
                )
        return named(configs)

    def by_model(self, configs: list[Config]) -> list[Config]:
        if not self.tuner.perf_model:
            return configs
        return sorted(configs, key=lambda c: self.tuner.perf_model(**self.hook_arguments(c)))

    def _pruned(self) -> list[Config]:
        tuner = self.tuner
        if type(tuner).prune_configs is not Autotuner.prune_configs:
            tuner.nargs = self.positional
            try:
                return list(tuner.prune_configs(self.kwargs))
            finally:
                tuner.nargs = None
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

    def _mapped(self, convert: Any) -> "Call":
        kwargs = {name: map_leaves(convert, value) for name, value in self.kwargs.items()}
        return Call(self.tuner, map_leaves(convert, self.args), kwargs)


def _hashable(value: Any) -> Any:
    """A tensor in the key stands for its shape: stock would keep it, and tune for each new one."""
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
