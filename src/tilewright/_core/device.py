"""A `Device` is a GPU as plain data. Spaces and the model read it, and never query a card."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilewright._core.errors import ArgumentError
from tilewright._core.launch import Target
from tilewright._core.model import constants
from tilewright._core.model.constants import DATA_SHEET, Constants

KIB = 1024
MIB = 1024 * KIB


@dataclass(frozen=True)
class Device:
    name: str
    target: Target
    sm_count: int
    smem_bytes: int  # the most that one program may use
    l2_bytes: int
    dram_bytes_per_us: float
    clock_mhz: float  # under a full tensor-core load
    tensor_flops_per_clock: int  # one SM, dense, 16-bit inputs
    fma_flops_per_clock: int  # one SM, fp32
    max_stages: int = 8
    interpreted: bool = False
    constants: Constants = DATA_SHEET
    memory_bytes: int = 0

    @property
    def capability(self) -> int:
        """This is NVIDIA's compute capability, such as 90, and 0 for other vendors."""
        return self.target.arch if isinstance(self.target.arch, int) else 0

    @property
    def is_amd(self) -> bool:
        return self.target.backend == "hip"

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def runs_hopper_kernel(self) -> bool:
        # Blackwell has no wgmma, and the interpreter no Gluon.
        return self.capability == 90 and not self.interpreted

    @property
    def has_bf16(self) -> bool:
        return self.is_amd or self.capability >= 80

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89  # AMD's fp8 formats are others

    @property
    def has_tf32(self) -> bool:
        return self.capability >= 80 or self.target.arch == "gfx942"

    def peak_flops_per_us(self, precision: str) -> float:
        return self.flops_per_clock(precision) * self.sm_count * self.clock_mhz

    def flops_per_clock(self, precision: str) -> float:
        if precision == "fp32":
            return self.fma_flops_per_clock
        return self.tensor_flops_per_clock * {"tf32": 0.5, "8-bit": 2, "16-bit": 1}[precision]


def _nvidia(capability: int) -> Target:
    return Target("cuda", capability, 32)


# The H100's and H200's bandwidth and clock are what large products reach; the rest is from data
# sheets.
_H100 = Device("H100", _nvidia(90), 132, 227 * KIB, 50 * MIB, 3.1e6, 1580, 4096, 256)
_H100 = replace(_H100, constants=constants.H100)
DEVICES = {
    # Turing has no asynchronous copy, so a deeper pipeline gains nothing.
    "t4": Device("T4", _nvidia(75), 40, 64 * KIB, 4 * MIB, 0.32e6, 1590, 1024, 128, max_stages=2),
    "a100": Device("A100", _nvidia(80), 108, 163 * KIB, 40 * MIB, 2.04e6, 1410, 2048, 128),
    "l4": Device("L4", _nvidia(89), 58, 99 * KIB, 48 * MIB, 0.3e6, 2040, 1024, 256),
    "4090": Device("RTX 4090", _nvidia(89), 128, 99 * KIB, 72 * MIB, 1.01e6, 2520, 512, 256),
    "h100": _H100,
    "h200": replace(
        _H100, name="H200", l2_bytes=60 * MIB, dram_bytes_per_us=4.4e6, constants=constants.H200
    ),
    "b200": Device("B200", _nvidia(100), 148, 227 * KIB, 126 * MIB, 8e6, 1850, 8192, 256),
    # Triton's AMD pipeliner is built around two stages, and 64 KiB holds little more.
    "mi300x": Device(
        "MI300X", Target("hip", "gfx942", 64), 304, 64 * KIB, 32 * MIB, 5.3e6, 2100, 2048, 256, 2
    ),
}

_MEMORY_GIB = {"t4": 16, "a100": 80, "l4": 24, "4090": 24, "h100": 80, "h200": 141}
_MEMORY_GIB |= {"b200": 180, "mi300x": 192}
DEVICES = {name: replace(d, memory_bytes=_MEMORY_GIB[name] << 30) for name, d in DEVICES.items()}

# As the driver names them. A PCIe or NVL card, a GH200 and a MIG slice all have other rates.
FITTED_NAMES = {"H100": "NVIDIA H100 80GB HBM3", "H200": "NVIDIA H200"}

DEFAULT_CARD = "h100"  # where there is no GPU

# A Hopper with few SMs, so that small problems take several waves.
INTERPRETER = replace(
    _H100, name="interpreter", sm_count=4, interpreted=True, memory_bytes=256 * MIB
)


def named(name: str) -> Device:
    try:
        return DEVICES[str(name).lower()]
    except KeyError:
        raise ArgumentError(f"device must be one of {', '.join(DEVICES)}, not {name!r}") from None


def closest(name: str, target: Target) -> Device:
    """The result is the built-in card whose rates come nearest to a real one's."""
    capability = target.arch if isinstance(target.arch, int) else 0
    if capability >= 120:  # these have an Ada's tensor cores and shared memory, not a B200's
        return DEVICES["4090"]
    family = [device for device in DEVICES.values() if device.target.backend == target.backend]
    return min(
        family, key=lambda device: (abs(device.capability - capability), device.name not in name)
    )


def described_by(card: Mapping[str, Any]) -> Device:
    """`card` is the `device` of a store's key."""
    if card["name"] == INTERPRETER.name:
        return INTERPRETER
    target = Target("cuda" if isinstance(card["arch"], int) else "hip", card["arch"], 0)
    return real_card(card["name"], target, card["sm_count"])


def real_card(
    name: str, target: Target, sm_count: int, clock_mhz: float = 0, dram_bytes_per_us: float = 0
) -> Device:
    """The rates are the driver's, where it gives them. Only a whole card counts as fitted."""
    like = closest(name, target)
    target = target._replace(warp_size=target.warp_size or like.target.warp_size)
    card = replace(like, name=name, target=target, sm_count=sm_count)
    if name in (like.name, FITTED_NAMES.get(like.name)) and sm_count == like.sm_count:
        return card
    card = replace(card, tensor_flops_per_clock=_tensor_rate(card), constants=constants.GUESSED)
    if not (clock_mhz and dram_bytes_per_us):
        return card
    card = replace(card, clock_mhz=clock_mhz, dram_bytes_per_us=dram_bytes_per_us)
    return replace(card, constants=constants.FROM_DRIVER)


def _tensor_rate(card: Device) -> int:
    """The driver does not tell it, and NVIDIA cuts it down in some cards of an architecture."""
    if re.search(r"\bH20\b", card.name):
        return 1024
    if card.capability in (86, 87, 89) or card.capability >= 120:
        return 512 if re.search(r"GeForce|RTX [345]0[5-9]0|\bL[24]0\b", card.name) else 1024
    return card.tensor_flops_per_clock
