"""`probe` describes the device that a tensor is on."""

import os
from dataclasses import replace
from functools import cache

import torch

from tilewright._core.device import DEFAULT_CARD, INTERPRETER, Device, named, real_card
from tilewright._core.launch import Target
from tilewright._gpu.cuda_driver import green_sm_count
from tilewright._torch.cuda import current_device, current_stream, is_capturing

OLDEST_CAPABILITY = 75


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def probe(device: torch.device) -> Device | None:
    """The result is None where no Triton kernel can run."""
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
    if where.index == current_device():
        return bool(is_capturing())
    with torch.cuda.device(where):
        return torch.cuda.is_current_stream_capturing()


def find_card(name: str | None) -> tuple[Device, torch.device | None]:
    """The card is the named one, or else the current GPU with its place, or else an H100."""
    where = current_gpu() if name is None else None
    return (where and probe(where)) or named(DEFAULT_CARD if name is None else name), where


def card_for(where: torch.device, name: str | Device | None) -> tuple[Device, torch.device | None]:
    if isinstance(name, Device):
        return name, None
    here = None if name is not None else probe(where)
    return here or named(DEFAULT_CARD if name is None else name), where if here else None


def sms_of_stream(where: torch.device) -> int | None:
    """The result is None if the stream has the whole card, as it does outside a green context."""
    if where.type != "cuda" or torch.version.hip or not torch.cuda.is_initialized():
        return None
    return green_sm_count(where.index, current_stream(where.index))


def probe_gpu(index: int) -> Device:
    """The description has only the SMs that the current stream may use."""
    return _describe(index, sms_of_stream(torch.device("cuda", index)))


@cache
def _describe(index: int, sm_count: int | None) -> Device:
    card = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        target = Target("hip", card.gcnArchName.partition(":")[0], card.warp_size)
    else:
        target = Target("cuda", 10 * card.major + card.minor, card.warp_size)
    # The clocks are in kHz, and memory moves data on both edges. ROCm counts them another way.
    clock_mhz, dram_bytes_per_us = 0.0, 0.0
    if not torch.version.hip:
        clock_mhz = card.clock_rate / 1e3
        dram_bytes_per_us = 2 * card.memory_clock_rate / 1e3 * card.memory_bus_width / 8
    sm_count = sm_count or card.multi_processor_count
    described = real_card(card.name, target, sm_count, clock_mhz, dram_bytes_per_us)
    return replace(
        described,
        smem_bytes=getattr(card, "shared_memory_per_block_optin", described.smem_bytes),
        l2_bytes=max(card.L2_cache_size, described.l2_bytes if described.is_amd else 0),
        memory_bytes=card.total_memory,
    )
