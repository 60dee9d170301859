"""An `Engine` has an installed engine's own launcher, loader and default configs.

Functions are found by name and are given arguments by name, so most releases work unchanged.
"""

import ast
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import triton
from torch import Tensor

from tilewright._autotune.winners import digest
from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright._triton.source import source_digest
from tilewright._workloads.moe.excerpt import Excerpt, MissingError, Module
from tilewright._workloads.moe.experts import ENGINES, Experts
from tilewright._workloads.moe.routing import Assignment, assign
from tilewright._workloads.moe.space import KNOBS, Config
from tilewright._workloads.moe.stand_ins import stand_ins

# The newest place comes first.
MODULES = {
    "vllm": ("vllm.model_executor.layers.fused_moe.fused_moe",),
    "sglang": (
        "sglang.kernels.ops.moe.fused_moe_triton_kernels",
        "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_kernels",
        "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config",
        "sglang.srt.layers.moe.fused_moe_triton.fused_moe_triton_kernels",
        "sglang.srt.layers.moe.fused_moe_triton.fused_moe_triton_config",
    ),
}
CHECKED = {"vllm": "0.11 to 0.36", "sglang": "0.5.4 to 1.0.1"}
LAUNCHERS = ("invoke_fused_moe_triton_kernel", "invoke_fused_moe_kernel")
TRITONS_DEFAULTS = {"num_warps": 4, "num_stages": 3}


def folder_of(engine: str) -> Path:
    spec = find_spec(engine)
    if spec is None or not spec.submodule_search_locations:
        raise ArgumentError(
            f"{ENGINES[engine]} is not installed here; run this where the engine runs, "
            f"or `pip install {engine}`"
        )
    return Path(next(iter(spec.submodule_search_locations)))


class Engine:
    def __init__(self, name: str, folder: Path, device: Device) -> None:
        self.name, self._folder = name, folder
        excerpt = Excerpt(folder, stand_ins(device) | {"moe_align_block_size": _aligned_for_vllm})
        with self.understood():
            self._modules = [excerpt.module(m) for m in MODULES[name] if excerpt.file_of(m)]
            module, launcher = self._find(*LAUNCHERS)
            self._launcher, kernel = module[launcher], self._function("fused_moe_kernel")
            if lacking := set(KNOBS) - {*kernel.arg_names, *TRITONS_DEFAULTS}:
                raise MissingError(f"its kernel takes no {min(lacking)}")
            self.source = digest([source_digest(kernel), ast.dump(module.statements[launcher])])

    @contextmanager
    def understood(self) -> Iterator[None]:
        """An engine's code raises these where it is not as we know it."""
        try:
            yield
        except (
            MissingError,
            NameError,
            AttributeError,
            TypeError,
            ImportError,
            SyntaxError,
        ) as error:
            raise ArgumentError(
                f"the expert kernel of the {ENGINES[self.name]} in {self._folder} is not one that "
                f"tilewright knows ({error}); it knows {CHECKED[self.name]}"
            ) from error

    def launch(self, **values: Any) -> None:
        _call(self._launcher, values)

    def assignment(self, experts: Experts, choices: Tensor, config: Config) -> Assignment:
        """`choices` has each token's experts, of which this rank has the first."""
        block, pairs = config["BLOCK_SIZE_M"], choices.numel()
        if self.name == "sglang":
            room = pairs + min(pairs, experts.count + 1) * (block - 1)
            return assign(choices, block, experts.count, room + -room % 4)
        local = None if experts.count == experts.total else experts.count
        if "_prepare_expert_assignment" not in self._modules[0].statements:
            return _aligned_for_vllm(choices, block, experts.total, local)
        prepare = self._function("_prepare_expert_assignment")  # which sorts no tiny batch
        return Assignment(*prepare(choices, config, *choices.shape, experts.total, local))

    def own_config(self, experts: Experts, tokens: int) -> tuple[Config, str]:
        """The engine would use this, which is "shipped" or its "default"."""
        values = _names_for(experts) | {"M": tokens}
        if not (config := self._shipped(values | {"down_moe": False})):
            return _plain(_call(self._function("get_default_config"), values)), "default"
        down = self._has_down_file and self._shipped(values | {"down_moe": True})
        if down and down != config:  # both projections share one sort
            return config | {"down": down | {"BLOCK_SIZE_M": config["BLOCK_SIZE_M"]}}, "shipped"
        return config, "shipped"

    def file_names(self, experts: Experts) -> list[str]:
        """They are relative to the engine's variable. A second is for the down projection."""
        function, values = self._function("get_config_file_name"), _names_for(experts)
        version = triton.__version__.replace(".", "_")
        folder = f"configs/triton_{version}/" if self.name == "sglang" else ""
        kinds = (False, True) if self._has_down_file else (False,)
        return [folder + _call(function, values | {"down_moe": is_down}) for is_down in kinds]

    @property
    def _has_down_file(self) -> bool:
        return "down_moe" in _parameters(self._function("get_config_file_name"))

    def _shipped(self, values: dict[str, Any]) -> Config | None:
        try:
            configs = _call(self._function("get_moe_configs"), values)
        except FileNotFoundError:  # the package has no folder of them
            return None
        return configs and _plain(configs[min(configs, key=lambda size: abs(size - values["M"]))])

    def _function(self, name: str) -> Any:
        return self._find(name)[0][name]

    def _find(self, *names: str) -> tuple[Module, str]:
        for name in names:
            for module in self._modules:
                if name in module.statements:
                    return module, name
        raise MissingError(f"it has no {names[0]}")


@cache
def engine_for(name: str, folder: Path, device: Device) -> Engine:
    return Engine(name, folder, device)


def _aligned_for_vllm(
    choices: Tensor, block: int, total: int, local: int | None, **_: Any
) -> Assignment:
    """In place of vLLM's map of the experts, `local` says how many this rank has."""
    room = choices.numel() + min(choices.numel(), total) * (block - 1)
    return assign(choices, block, local or total, room)


def _names_for(experts: Experts) -> dict[str, Any]:
    block_n, block_k = experts.block or (0, 0)
    return {
        "E": experts.count,
        "N": experts.width,
        "K": experts.hidden,
        "topk": experts.chosen,
        "dtype": "fp8_w8a8" if experts.is_fp8 else None,
        "block_shape": experts.block and list(experts.block),
        "block_n": block_n,
        "block_k": block_k,
        "per_channel_quant": experts.dtype == "fp8_channel",
        "is_marlin": False,
    }


def _plain(config: Config) -> Config:
    """vLLM's launcher sets SPLIT_K itself, and its files leave it out."""
    whole = dict.fromkeys(KNOBS) | TRITONS_DEFAULTS | config
    return {name: value for name, value in whole.items() if name != "SPLIT_K"}


def _call(function: Callable[..., Any], values: dict[str, Any]) -> Any:
    return function(**{name: values[name] for name in _parameters(function) if name in values})


@cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)
