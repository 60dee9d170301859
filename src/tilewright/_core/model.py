"""A wave-aware estimate of a tiled kernel's time: good enough to say what is worth compiling."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tilewright._core.device import Device


class Engine(IntEnum):
    """How a kernel feeds its multipliers."""

    WARP_MMA = 0  # pointer loads, and operands that pass through registers
    GROUP_MMA = 1  # pointer loads, and operands that stay in shared memory
    TMA = 2
    SPECIALISED = 3


class Work(NamedTuple):
    """What a kernel does, in terms that any tiled op can give."""

    engine: Engine
    programs: int
    resident: int  # programs that one SM can hold at once
    warps: int
    stages: int
    tiles: int  # of the busiest program, whole or partial
    steps: int  # of the busiest program, over all its tiles
    total_steps: int
    step_math_clocks: float  # at the SM's peak rate
    step_smem_bytes: float  # read by the multipliers
    step_load_bytes: float
    step_fill_bytes: float  # zeros that TMA writes for rows past the end, in the worst tile
    tile_bytes: int
    tile_activations: int
    stores_by_pointer: bool
    hides_epilogue: bool
    partial_bytes: int  # read by the program that finishes a shared tile
    partial_rounds: int  # ... in this many round trips
    input_bytes: int
    output_bytes: int
    reread_bytes: float  # what the tile order fetches twice, if L2 has let go of it
    copy_bytes: int  # repacked beforehand


@dataclass(frozen=True)
class Constants:
    """Fitted to an H200 (see docs/tuning.md). Tuples go by Engine."""

    start_us: tuple[float, ...] = (4.94, 4.79, 5.61, 5.78)
    math_efficiency: tuple[float, ...] = (0.275, 0.864, 1.05, 1.04)
    step_clocks: tuple[float, ...] = (21.1, 103, 298, 54.1)
    load_bytes_per_clock: tuple[float, ...] = (61.3, 63.7, 299, 347)
    tile_clocks: tuple[float, ...] = (354, 371, 425, 57.3)
    warp_load_bytes_per_clock: float = 18.2
    smem_bytes_per_clock: float = 137
    fill_cost: float = 7.64
    load_latency_clocks: float = 1430
    l2_bytes_per_clock: float = 99.3  # for each SM of the card
    idle_boost: float = 0.0863  # clock gained as SMs idle
    dram_efficiency: float = 0.958
    write_cost: float = 1.31
    reread_cost: float = 0.106
    store_bytes_per_clock: float = 44.5
    pointer_store_cost: float = 1.33
    activations_per_clock: float = 26.9
    partial_bytes_per_clock: float = 59.1
    partial_round_clocks: float = 436
    exchange_clocks: float = 1620
    wave_clocks: float = 1980  # a new wave starts with an empty pipeline
    overlap: float = 4.4  # the higher, the closer to a plain maximum


FITTED = Constants()
COPY_START_US = 3.0


def estimate_us(works: Sequence[Work], device: Device) -> list[float]:
    if not works:
        return []
    columns = Work(*np.array(works, dtype=np.float64).T)
    return list(map(float, price_us(columns, device, FITTED)))


def price_us(work: Any, device: Device, c: Constants) -> Any:
    """`work` is a Work whose fields are arrays."""
    engine = work.engine.astype(int)

    def blend(*limits: Any) -> Any:
        """A soft maximum: limits that are close overlap imperfectly."""
        return sum(limit**c.overlap for limit in limits) ** (1 / c.overlap)

    on_one_sm = np.ceil(work.programs / device.sm_count)
    waves = np.ceil(on_one_sm / work.resident)
    sharing = on_one_sm / waves
    busy_share = work.total_steps / (on_one_sm * work.steps * device.sm_count)
    clock_mhz = device.clock_mhz * (1 + c.idle_boost * (1 - busy_share))

    loaded = work.step_load_bytes + c.fill_cost * work.step_fill_bytes
    by_warps = (engine <= Engine.GROUP_MMA) * loaded / (work.warps * c.warp_load_bytes_per_clock)
    step_clocks = blend(
        sharing * work.step_math_clocks / np.take(c.math_efficiency, engine),
        sharing * work.step_smem_bytes / c.smem_bytes_per_clock,
        sharing * loaded / np.take(c.load_bytes_per_clock, engine),
        np.take(c.step_clocks, engine) + by_warps,
        c.load_latency_clocks / (work.stages - 1),
    )
    loop_clocks = waves * work.steps * step_clocks

    store_clocks = work.tile_bytes / c.store_bytes_per_clock
    tile_clocks = np.take(c.tile_clocks, engine) + work.tile_activations / c.activations_per_clock
    tile_clocks += store_clocks * np.where(work.stores_by_pointer, c.pointer_store_cost, 1)
    # Another program, or the other warpgroup of a ping-pong, multiplies during an epilogue.
    between_clocks = (waves * work.tiles - 1) * tile_clocks
    hidden = np.logical_or(work.hides_epilogue, sharing > 1)
    sm_clocks = np.where(hidden, blend(loop_clocks, between_clocks), loop_clocks + between_clocks)

    l2_clocks = work.total_steps * work.step_load_bytes / (device.sm_count * c.l2_bytes_per_clock)
    # The last wave's stores are still in L2 when the kernel ends.
    written_back = work.output_bytes * (1 - 1 / (waves * work.tiles))
    dram_bytes = work.input_bytes + c.write_cost * written_back + c.reread_cost * work.reread_bytes
    body_us = blend(
        blend(sm_clocks, l2_clocks) / clock_mhz,
        dram_bytes / (device.dram_bytes_per_us * c.dram_efficiency),
    )
    end_clocks = (
        tile_clocks
        + (waves - 1) * c.wave_clocks
        + waves * (work.partial_rounds > 0) * c.exchange_clocks
        + work.partial_rounds * c.partial_round_clocks
        + on_one_sm * work.partial_bytes / c.partial_bytes_per_clock
    )
    copy_us = (work.copy_bytes > 0) * COPY_START_US + 2 * work.copy_bytes / device.dram_bytes_per_us
    return np.take(c.start_us, engine) + copy_us + body_us + end_clocks / clock_mhz


def roofline_us(flops: float, dram_bytes: float, precision: str, device: Device) -> float:
    return max(flops / device.peak_flops_per_us(precision), dram_bytes / device.dram_bytes_per_us)
