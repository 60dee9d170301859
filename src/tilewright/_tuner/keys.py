"""A result holds for one card, one Triton and one torch, which its key names."""

from typing import Any

import torch

from tilewright._core.device import Device
from tilewright._triton.build import triton_build
from tilewright._tuner.task import Task


def store_key(task: Task[Any]) -> dict[str, Any]:
    return {**task.key(), **platform_key(task.device)}


def platform_key(device: Device) -> dict[str, Any]:
    return {
        "device": {"name": device.name, "arch": device.target.arch, "sm_count": device.sm_count},
        **builds_key(),
    }


def builds_key() -> dict[str, Any]:
    return {"triton": triton_build(), "torch": str(torch.__version__)}
