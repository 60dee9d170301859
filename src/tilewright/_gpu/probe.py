"""Describes the device that a tensor is on."""

import os
from dataclasses import replace
from functools import cache

import torch

from tilewright._core.device import INTERPRETER, STAND_IN_CARD, Device, closest, named
from tilewright._core.launch import Target

OLDEST_CAPABILITY = 75


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def probe(device: torch.device) -> Device | None:
    """None where no Triton kernel can run."""
    if device.type in ("cpu", "cuda") and interpreting():
        return INTERPRETER
    if device.type != "cuda":
        return None
    gpu = probe_gpu(torch.cuda.current_device() if device.index is None else device.index)
    return gpu if gpu.is_amd or gpu.capability >= OLDEST_CAPABILITY else None


def current_gpu() -> torch.device | None:
    if interpreting() or not torch.cuda.is_available():
        return None
    where = torch.device("cuda", torch.cuda.current_device())
    return where if probe(where) else None


def capturing(where: torch.device) -> bool:
    if where.type != "cuda":
        return False
    if where.index == torch._C._cuda_getDevice():
        return torch._C._cuda_isCurrentStreamCapturing()
    with torch.cuda.device(where):
        return torch.cuda.is_current_stream_capturing()


def find_card(name: str | None) -> tuple[Device, torch.device | None]:
    """The built-in card of that name; else the current GPU, with its place; else a stand-in."""
    where = current_gpu() if name is None else None
    return (where and probe(where)) or named(STAND_IN_CARD if name is None else name), where


def card_for(where: torch.device, name: str | Device | None) -> tuple[Device, torch.device | None]:
    """As `find_card`, for tensors that are at `where`."""
    if isinstance(name, Device):
        return name, None
    here = None if name is not None else probe(where)
    return here or named(STAND_IN_CARD if name is None else name), where if here else None


@cache
def probe_gpu(index: int) -> Device:
    card = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        target = Target("hip", card.gcnArchName.partition(":")[0], card.warp_size)
    else:
        target = Target("cuda", 10 * card.major + card.minor, card.warp_size)
    described = closest(card.name, target)
    return replace(
        described,
        name=card.name,
        target=target,
        sm_count=card.multi_processor_count,
        smem_bytes=getattr(card, "shared_memory_per_block_optin", described.smem_bytes),
        l2_bytes=max(card.L2_cache_size, described.l2_bytes if described.is_amd else 0),
    )
