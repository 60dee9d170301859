"""An `Engine` has an installed engine's own launcher, loader and default configs.

Functions are found by name and are given arguments by name, so most releases work unchanged.
"""

import ast
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tilewright._core.device import Device
from tilewright._core.errors import ArgumentError
from tilewright._engines.excerpt import MISREAD, Excerpt, MissingError, Module
from tilewright._engines.experts import ENGINES, Experts
from tilewright._engines.files import VARIABLES
from tilewright._engines.routing import Assignment, assign
from tilewright._engines.space import KNOBS, Config
from tilewright._engines.stand_ins import Off, stand_ins
from tilewright._triton.source import digest, source_digest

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
FOLDER = "/tuned"  # stands for the user's, while the loader is asked for its paths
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
        self.name, self._folder, self._device = name, folder, device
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
        """Refuse, in one line, an engine whose code is not as we know it."""
        try:
            yield
        except MISREAD as error:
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
        """The config that the engine would use, and whether it is "shipped" or its "default"."""
        values = self._names_for(experts) | {"M": tokens}
        config, origin = self._shipped(values | {"down_moe": False}), "shipped"
        if not config:
            config, origin = _call(self._function("get_default_config"), values), "default"
        config = _plain(config)
        down = self._reads_down_file(experts) and self._shipped(values | {"down_moe": True})
        if not down or (self.name == "vllm" and not self._sorts_rows_for_tma(experts, down)):
            return config, origin
        down = _plain(down) | {"BLOCK_SIZE_M": config["BLOCK_SIZE_M"]}  # as both share one sort
        return (config if down == config else config | {"down": down}), origin

    def file_names(self, experts: Experts) -> list[str]:
        """The files that the loader looks for in the user's folder. A second is for `down`."""
        kinds = (False, True) if self._reads_down_file(experts) else (False,)
        paths = (self._first_path(experts, is_down, FOLDER) for is_down in kinds)
        return [str(path.relative_to(FOLDER)) for path in paths]

    def ships_down_file(self, experts: Experts) -> bool:
        """Whether the loader finds a config for the down projection, unless we write one too."""
        values = self._names_for(experts) | {"M": 1, "down_moe": True, "reuse_up_config": False}
        return self._reads_down_file(experts) and bool(self._shipped(values))

    def hidden_folder(self, experts: Experts) -> Path | None:
        """The engine's own folder of files, if the user's folder takes its place."""
        if self.name == "vllm":  # which looks in both
            return None
        own = self._first_path(experts, False, None)
        return own.parents[len(Path(self.file_names(experts)[0]).parts) - 1]

    def _reads_down_file(self, experts: Experts) -> bool:
        is_possible = self.name == "sglang" or experts.block == (128, 128)
        return is_possible and "down_moe" in _parameters(self._function("get_moe_configs"))

    def _sorts_rows_for_tma(self, experts: Experts, down: Config) -> bool:
        """vLLM takes a down config only then. Its test is in a method that needs a server."""
        return (
            bool(down.get("USE_TMA"))
            and self._device.runs_hopper_kernel
            and experts.count == experts.total
            and experts.hidden >= 4096
            and experts.hidden % down["BLOCK_SIZE_N"] == experts.width % 128 == 0
        )

    def _first_path(self, experts: Experts, is_down: bool, folder: str | None) -> Path:
        """Run the loader, with its variable set to `folder`, up to the first file that it tries."""
        module = self._find("get_moe_configs")[0]["__name__"]
        loader = _watched_excerpt(self._folder, self._device, VARIABLES[self.name], folder)
        values = self._names_for(experts) | {"down_moe": is_down}
        try:
            _call(loader.module(module)["get_moe_configs"], values)
        except _Looked as looked:
            return Path(looked.args[0])
        raise MissingError("its loader looks for no file")

    def _names_for(self, experts: Experts) -> dict[str, Any]:
        block_n, block_k = experts.block or (0, 0)
        return {
            "E": experts.count,
            "N": experts.width,
            "K": experts.hidden,
            "topk": experts.chosen,
            "dtype": self._name_of_type(experts),
            "block_shape": experts.block and list(experts.block),
            "block_n": block_n,
            "block_k": block_k,
            "per_channel_quant": experts.dtype == "fp8_channel",
            "is_marlin": False,
        }

    def _name_of_type(self, experts: Experts) -> Any:
        dtype = torch.float16 if experts.dtype == "fp16" else torch.bfloat16
        with suppress(MissingError):
            module, name = self._find("get_config_dtype_str", "_get_config_dtype_str")
            return module[name](dtype=dtype, use_fp8_w8a8=experts.is_fp8)
        return "fp8_w8a8" if experts.is_fp8 else None

    def _shipped(self, values: dict[str, Any]) -> Config | None:
        try:
            configs = _call(self._function("get_moe_configs"), values)
        except FileNotFoundError:  # the package has no folder of them
            return None
        if not configs:
            return None
        return dict(configs[min(configs, key=lambda size: abs(size - values["M"]))])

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


class _Looked(Exception):
    """The loader has asked whether this path exists."""


@cache
def _watched_excerpt(engine: Path, device: Device, variable: str, folder: str | None) -> Excerpt:
    def exists(path: str) -> bool:
        raise _Looked(path)

    variables = {} if folder is None else {variable: folder}
    paths = SimpleNamespace(**vars(os.path) | {"exists": exists})
    system = SimpleNamespace(**vars(os) | {"environ": variables, "path": paths})
    settings = Off()
    vars(settings).update(variables)
    return Excerpt(engine, stand_ins(device) | {"os": system, "envs": settings})


def _plain(config: Config) -> Config:
    """vLLM's launcher sets SPLIT_K itself, and its files leave it out."""
    whole = dict.fromkeys(KNOBS) | TRITONS_DEFAULTS | config
    return {name: value for name, value in whole.items() if name != "SPLIT_K"}


def _call(function: Callable[..., Any], values: dict[str, Any]) -> Any:
    return function(**{name: values[name] for name in _parameters(function) if name in values})


@cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)
