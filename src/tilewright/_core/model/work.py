"""`Work` says what a tiled kernel does, in terms that any op can give the model."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tilewright._core.columns import Column
from tilewright._core.device import Device

MAX_WARPS_PER_SM = 64
MAX_REGISTERS = 256
REGISTERS_PER_SM = 65536
SMEM_PER_PROGRAM_BYTES = 1024  # that the driver keeps


class Engine(IntEnum):
    """An engine is how a kernel feeds its multipliers. The last two are persistent."""

    WARP_MMA = 0  # pointer loads, and operands that pass through registers
    GROUP_MMA = 1  # pointer loads, and operands that stay in shared memory
    TMA = 2
    SPECIALISED = 3  # TMA, issued by a warp of its own


class Work(NamedTuple):
    """An item is a tile, or a slice of its reduction. A step is one turn of the main loop."""

    engine: Column
    warps: Column
    stages: Column
    resident: Column  # programs that an SM holds at once
    items: Column
    steps: Column  # of an item
    last_steps: Column  # of the last wave's busiest program, which stream-K relieves
    peeled_steps: Column  # of an item, outside the pipeline
    tail_steps: Column  # of each of the last wave's items, that go to a helper
    tails: Column  # that one helper takes

    step_math_clocks: Column  # at an SM's peak rate
    step_chain: Column  # warp MMAs that each wait for the one before
    step_is_wide: Column  # see Constants.wide_tile_clocks
    step_smem_bytes: Column  # that the multipliers read and the warps write
    stage_bytes: Column
    step_load_bytes: Column  # that a program asks for
    step_l2_bytes: Column  # ... less what its neighbours ask for at the same time
    step_hot_bytes: Column  # asked again and again of the few lines that all programs read
    step_fill_bytes: Column  # zeros that TMA writes past the edges, in the worst tile
    step_usual_fill_bytes: Column
    row_bytes: Column  # contiguous in a load

    tile_bytes: Column  # of the output
    tile_activations: Column
    stores_slowly: Column  # by pointer, or through one buffer
    hides_epilogue: Column
    partial_bytes: Column  # of one partial sum
    partials: Column  # that the program that finishes a shared tile reads
    partial_rounds: Column  # ... in this many round trips

    wave_input_bytes: Column  # what each wave reads, summed over the waves
    dram_input_bytes: Column  # ... of which L2 does not have this much
    output_bytes: Column
    copy_bytes: Column  # repacked beforehand


def resident_programs(
    warps: Column, smem_bytes: Column, registers: Column, device: Device
) -> Column:
    """`registers` is for each thread."""
    granted = np.minimum(np.ceil(registers / 8) * 8, MAX_REGISTERS)
    by_registers = REGISTERS_PER_SM // device.target.warp_size / (granted * warps)
    by_smem = (device.smem_bytes + SMEM_PER_PROGRAM_BYTES) / (smem_bytes + SMEM_PER_PROGRAM_BYTES)
    limit = np.minimum(np.minimum(by_registers, by_smem), MAX_WARPS_PER_SM / warps)
    return np.maximum(np.floor(limit), 1)
