"""Describes a config's work to the model."""

from math import sqrt

from tilewright._core import model
from tilewright._core.device import Device
from tilewright._core.model import Engine, Work
from tilewright.ops._matmul.config import (
    HOPPER_FAMILIES,
    PARTIAL_BYTES,
    POINTER_FAMILIES,
    Config,
    cdiv,
)
from tilewright.ops._matmul.problem import Matmul, Operand

REGISTERS_PER_SM = 65536
REGISTERS_BESIDE_ACCUMULATOR = 64
NARROW_LOAD_COST = 8  # such loads are also not pipelined
L2_SHARE_KEPT = 0.5  # data may sit in both halves of L2

# PyTorch's time against the roofline. Our kernels are priced in detail, and win a close call.
VENDOR_START_US = 9.0
VENDOR_SLOWDOWN = 1.2
VENDOR_UNALIGNED_SLOWDOWN = 6.0


def vendor_estimate_us(problem: Matmul, device: Device) -> float:
    inputs = (problem.a, problem.b.transposed)
    aligned = problem.out.has_aligned_rows and all(map(loads_by_vector, inputs))
    slowdown = (
        VENDOR_SLOWDOWN if aligned or problem.precision == "fp32" else VENDOR_UNALIGNED_SLOWDOWN
    )
    floor_us = model.roofline_us(problem.flops, problem.dram_bytes, problem.precision, device)
    passes = (problem.activation is not None) + (problem.residual is not None)
    epilogue_us = passes * 2 * problem.out.distinct_bytes / device.dram_bytes_per_us
    return VENDOR_START_US + slowdown * floor_us + epilogue_us


def loads_by_vector(operand: Operand) -> bool:
    """Whether a pointer kernel can read an [M or N, K] operand 16 bytes at a time."""
    return operand.has_aligned_rows or operand.transposed.has_whole_vectors


def multiplies_by_fma(problem: Matmul, device: Device) -> bool:
    """Triton does not use Turing's tensor cores."""
    return problem.precision == "fp32" or device.capability == 75


def describe_work(config: Config, problem: Matmul, device: Device) -> Work:
    programs, tiles = config.programs(problem, device), config.tiles(problem)
    area, engine = config.block_m * config.block_n, _engine(config, problem, device)
    precision = "fp32" if multiplies_by_fma(problem, device) else problem.precision
    steps, partials = config.steps(problem), config.split - 1 + bool(config.tail)
    if config.family in POINTER_FAMILIES:
        own_tiles, own_steps = 1, cdiv(steps, config.split)
        partials += partials > 0  # the last slice reads its own sum back too
        partial_area = min(config.block_m, problem.m) * config.block_n
        partial_rounds = cdiv(partials, config.partials_at_once(device))
    else:
        own_tiles = cdiv(tiles, device.sm_count)
        given_away = config.tail + (config.split - 1) * config.slice_steps(problem)
        own_steps = own_tiles * steps - given_away
        partial_area, partial_rounds = area, partials
    return Work(
        engine,
        programs,
        resident=_resident(config, problem, device),
        warps=config.warps,
        stages=config.stages,
        tiles=own_tiles,
        steps=own_steps,
        total_steps=tiles * steps,
        step_math_clocks=2 * area * config.block_k / device.flops_per_clock(precision),
        step_smem_bytes=_smem_rows(config, problem, device) * config.block_k * problem.a.item_bytes,
        step_load_bytes=_loaded_rows(config, problem) * config.block_k * problem.a.item_bytes,
        step_fill_bytes=_filled_rows(config, problem) * config.block_k * problem.a.item_bytes,
        tile_bytes=min(config.block_m, problem.m) * config.block_n * problem.out.item_bytes,
        tile_activations=area * (problem.activation not in (None, "relu")),
        stores_by_pointer=engine < Engine.TMA or not config.stores_by_tma(problem),
        hides_epilogue=config.family == "ping_pong",
        partial_bytes=partials * partial_area * PARTIAL_BYTES,
        partial_rounds=partial_rounds,
        input_bytes=problem.dram_bytes - problem.out.distinct_bytes,
        output_bytes=problem.out.distinct_bytes,
        reread_bytes=_reread_bytes(config, problem, device),
        copy_bytes=config.pack_a * problem.a.distinct_bytes
        + config.pack_b * problem.b.distinct_bytes,
    )


def _engine(config: Config, problem: Matmul, device: Device) -> Engine:
    if config.family not in POINTER_FAMILIES:
        return Engine.SPECIALISED if config.family in HOPPER_FAMILIES else Engine.TMA
    # Before Hopper the warp's instruction is the only one, so it carries no penalty.
    too_small = device.has_tma and (config.block_m < 64 or config.warps < 4)
    return (
        Engine.WARP_MMA
        if too_small and not multiplies_by_fma(problem, device)
        else Engine.GROUP_MMA
    )


def _resident(config: Config, problem: Matmul, device: Device) -> int:
    if config.family not in POINTER_FAMILIES:
        return 1
    threads = config.warps * device.target.warp_size
    registers = config.block_m * config.block_n + threads * REGISTERS_BESIDE_ACCUMULATOR
    by_smem = device.smem_bytes // config.smem_bytes(problem, device)
    return max(min(by_smem, REGISTERS_PER_SM // registers), 1)


def _smem_rows(config: Config, problem: Matmul, device: Device) -> float:
    if multiplies_by_fma(problem, device):
        # Each thread reads both edges of its own patch of the tile.
        threads = config.warps * device.target.warp_size
        return 2 * sqrt(config.block_m * config.block_n * threads)
    if _engine(config, problem, device) is Engine.WARP_MMA:
        return config.block_m * config.warps + config.block_n
    # Each wgmma reads 64 rows of a, and all of its piece of b.
    return cdiv(config.block_m, 64) * (64 * len(config.widths) + config.block_n)


def _loaded_rows(config: Config, problem: Matmul) -> int:
    a_rows, b_rows = min(config.block_m, problem.m), min(config.block_n, problem.n)
    if config.family in POINTER_FAMILIES:
        a_rows *= 1 if config.pack_a or loads_by_vector(problem.a) else NARROW_LOAD_COST
        b_rows *= 1 if config.pack_b or loads_by_vector(problem.b.transposed) else NARROW_LOAD_COST
    return a_rows + b_rows


def _filled_rows(config: Config, problem: Matmul) -> int:
    if config.family in POINTER_FAMILIES:
        return 0
    overhang = 0 if config.slide else -problem.m % config.block_m
    if config.family in HOPPER_FAMILIES:
        overhang -= config.group_rows - config.loaded_rows(problem)
    return overhang


def _reread_bytes(config: Config, problem: Matmul, device: Device) -> float:
    """Every band reads all of b, and every wave of a band reads the band's rows of a."""
    rows, cols = cdiv(problem.m, config.block_m), cdiv(problem.n, config.block_n)
    band, kept = min(config.band, rows), L2_SHARE_KEPT * device.l2_bytes
    wave_cols = min(max(device.sm_count / band, 1), cols)
    row_bytes = problem.k * problem.a.item_bytes
    band_bytes, b_bytes = band * config.block_m * row_bytes, problem.n * row_bytes
    wave_bytes = band_bytes + wave_cols * config.block_n * row_bytes
    bands = cdiv(rows, max(band, device.sm_count // cols))
    again_a = (cols / wave_cols - 1) * problem.m * row_bytes * min(wave_bytes / kept, 1)
    again_b = (bands - 1) * b_bytes * min((band_bytes + b_bytes) / kept, 1)
    return problem.batch * (again_a + again_b)
