"""These answer an engine's questions about its surroundings: this card, with default settings."""

import os
import re
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._core.device import Device
from tilewright._gpu.scratch import allocate_scratch_on

# Settings, loggers, and questions about other vendors' cards.
SWITCHED_OFF = (
    "envs",
    "get_bool_env_var",
    "get_moe_padding_size",
    "is_batch_invariant_mode_enabled",
    "is_gfx95_supported",
    "is_hip",
    "is_xpu",
    "logger",
    "resolve_moe_use_td",
    "vllm_is_batch_invariant",
    "warn_if_moe_use_td_ineffective",
)
# SGLang's launcher quantises its input, which takes the same time for every config.
QUANTISERS = ("per_token_group_quant_fp8", "scaled_fp8_quant", "sglang_per_token_group_quant_fp8")


class Off:
    """It is false, and so is whatever is asked of it."""

    VLLM_TUNED_CONFIG_FOLDER = None  # so that the loader finds only what the engine ships

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> "Off":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> bool:
        return False  # which may become an argument of the kernel


def stand_ins(device: Device) -> dict[str, Any]:
    capability = 0 if device.interpreted else device.capability
    platform = SimpleNamespace(
        fp8_dtype=lambda: torch.float8_e4m3fn,
        get_device_name=lambda *_: device.name,
        has_device_capability=lambda wanted: capability >= wanted,
        is_cuda=lambda: True,
        is_device_capability=lambda wanted: capability == wanted,
        is_device_capability_family=lambda wanted: capability // 10 == wanted // 10,
        is_integrated_gpu=_is_integrated,
        is_cpu=Off(),
        is_rocm=Off(),
        is_xpu=Off(),
    )
    return {
        **dict.fromkeys(SWITCHED_OFF, Off()),
        **dict.fromkeys(QUANTISERS, _already_quantised),
        **dict.fromkeys(("get_exec", "get_global_server_args"), Off),
        "current_platform": platform,
        "get_device_name": platform.get_device_name,
        "get_device_name_as_file_name": lambda: re.sub(r"[\s/]+", "_", device.name),
        "is_arch_support_pdl": lambda: capability >= 90,
        "is_cuda": platform.is_cuda,
        "is_sm90_supported": lambda: capability // 10 == 9,
        "next_power_of_2": triton.next_power_of_2,
        "os": SimpleNamespace(**vars(os) | {"environ": {}, "getenv": {}.get}),
        "set_triton_allocator": allocate_scratch_on,
        "tl": tl,
        "triton": triton,
    }


def _is_integrated(*_: Any) -> bool:
    return torch.cuda.is_available() and bool(torch.cuda.get_device_properties().is_integrated)


def _already_quantised(values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return values, values.scales  # type: ignore[attr-defined]
