"""A wave-aware estimate of a tiled kernel's time: good enough to say what is worth compiling."""

from math import ceil
from typing import NamedTuple

from tilewright._core.device import Device

LAUNCH_US = 5.0
LOAD_LATENCY_US = 0.6
SM_LOAD_BYTES_PER_CLOCK = 64
SM_STORE_BYTES_PER_CLOCK = 48
EXCHANGE_US = 1.2


class Work(NamedTuple):
    """What a kernel does, in terms that any tiled op can give."""

    programs: int
    resident: int  # programs that one SM can hold at once
    tiles: int  # for the busiest program, whole or partial
    steps: int  # for the busiest program, over all its tiles
    step_flops: int
    step_bytes: float
    precision: str
    efficiency: float  # share of the peak rate that the main loop can reach
    loads_in_flight: int
    store_bytes: float  # a tile's, less what overlaps the next tile
    exchange_bytes: int  # partial sums written and read on the way to one finished tile
    dram_bytes: int


def estimate_us(work: Work, device: Device) -> float:
    on_one_sm = ceil(work.programs / device.sm_count)
    waves = ceil(on_one_sm / work.resident)
    math_clocks = work.step_flops / (device.flops_per_clock(work.precision) * work.efficiency)
    load_clocks = work.step_bytes / SM_LOAD_BYTES_PER_CLOCK
    busy_us = on_one_sm * work.steps * _blend(math_clocks, load_clocks) / device.clock_mhz
    waiting_us = waves * work.steps * LOAD_LATENCY_US / work.loads_in_flight
    loop_us = _blend(_blend(busy_us, waiting_us), work.dram_bytes / device.dram_bytes_per_us)
    tail_bytes = work.tiles * work.store_bytes + work.exchange_bytes
    tail_us = waves * tail_bytes / SM_STORE_BYTES_PER_CLOCK / device.clock_mhz
    return LAUNCH_US + loop_us + tail_us + (EXCHANGE_US if work.exchange_bytes else 0)


def roofline_us(flops: float, dram_bytes: float, precision: str, device: Device) -> float:
    return max(flops / device.peak_flops_per_us(precision), dram_bytes / device.dram_bytes_per_us)


def _blend(first: float, second: float) -> float:
    """A soft maximum: two limits that are close overlap imperfectly."""
    return float((first**8 + second**8) ** 0.125)
