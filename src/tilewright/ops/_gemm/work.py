"""`describe_work` tells the model what each config does."""

import numpy as np

from tilewright._core.columns import Column
from tilewright._core.device import Device
from tilewright._core.model.price import roofline_us
from tilewright._core.model.traffic import Grid
from tilewright._core.model.work import Engine, Work, resident_programs
from tilewright._core.problem import VECTOR_BYTES
from tilewright.ops._gemm.activation import activation_named
from tilewright.ops._gemm.config import PARTIAL_BYTES, Config
from tilewright.ops._gemm.problem import Matmul, Operand

MIN_ASYNC_BYTES = 4  # a narrower load is not pipelined
BASE_REGISTERS = 22
REGISTERS_PER_LOAD = 2.5  # its address, and its place in shared memory
MMA_DEPTH_BYTES = 32
ROUNDING_PASSES = 4  # over shared memory, for operands that are rounded to TF32 in registers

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
    floor_us = roofline_us(problem.flops, problem.dram_bytes, problem.precision, device)
    passes = (problem.activation is not None) + (problem.residual is not None)
    epilogue_us = passes * 2 * problem.out.distinct_bytes / device.dram_bytes_per_us
    return VENDOR_START_US + slowdown * floor_us + epilogue_us


def loads_by_vector(operand: Operand) -> bool:
    """The answer is yes if a pointer kernel can read an [M or N, K] operand 16 bytes at a time."""
    return operand.has_aligned_rows or operand.transposed.has_whole_vectors


def multiplies_by_fma(problem: Matmul, device: Device) -> bool:
    """Triton does not use Turing's tensor cores."""
    return problem.precision == "fp32" or device.capability == 75


def describe_work(c: Config, problem: Matmul, device: Device, is_plain: bool = False) -> Work:
    """`c` holds columns. A plain kernel is a user's, of the usual kind: it reads rows past the end
    as `row % M`, masks the end of K inside its loop, and does not round to TF32.
    """
    by_pointer, is_specialised = c.family.by_pointer, c.family.is_specialised
    # Before Hopper the warp's instruction is the only one, so it carries no penalty.
    has_groups = device.has_tma and not multiplies_by_fma(problem, device)
    by_warp = ((c.block_m < 64) | (c.warps < 4)) & has_groups
    height, width, warps = (knob.astype(float) for knob in (c.block_m, c.block_n, c.warps))
    row_bytes = c.block_k * float(problem.a.item_bytes)
    area, stage_bytes = height * width, (height + width) * row_bytes
    m, n = c.sides(problem)
    real_height, threads = np.minimum(height, m), warps * device.target.warp_size

    registers = BASE_REGISTERS + (area + REGISTERS_PER_LOAD / VECTOR_BYTES * stage_bytes) / threads
    resident = resident_programs(warps, c.pointer_smem_bytes(problem, device), registers, device)
    resident = np.where(by_pointer, resident, 1)
    grid = _grid(c, problem, slices=np.where(by_pointer, c.split, 1.0))
    distinct = grid._replace(row_bytes=grid.row_bytes / problem.a_reuse)
    read_again, lost = distinct.read_again(device.sm_count * resident, device)
    input_bytes = float(problem.dram_bytes - problem.out.distinct_bytes)

    steps = c.steps(problem) / grid.slices
    given_away = c.tail + (c.split - 1) * c.slice_steps(problem)
    # The last slice of split-K reads its own sum back too.
    partials = c.split - 1.0 + (c.tail > 0) + (grid.slices > 1)
    gathered = np.where(by_pointer, c.partials_at_once(device), 1)

    written = by_pointer * (1 + ROUNDING_PASSES * (problem.tf32 and not is_plain)) * stage_bytes
    # Every thread loads a vector of each operand, even of a tile that has fewer.
    fewest = by_pointer * threads * VECTOR_BYTES / row_bytes
    a_rows = np.maximum(height, fewest) if is_plain else real_height
    b_rows = np.maximum(np.minimum(width, n), fewest)
    a_load, b_load = _load_bytes(problem.a, c.pack_a), _load_bytes(problem.b.transposed, c.pack_b)
    a_rows = a_rows * np.where(by_pointer, VECTOR_BYTES / a_load, 1)
    b_rows = b_rows * np.where(by_pointer, VECTOR_BYTES / b_load, 1)
    below, beside = _overhang(c, problem, grid, is_specialised)
    fill_row_bytes, activation = ~by_pointer * row_bytes, activation_named(problem.activation)
    return Work(
        engine=np.where(by_pointer, Engine.GROUP_MMA - by_warp, Engine.TMA + is_specialised),
        warps=warps,
        stages=np.where(by_pointer & (np.minimum(a_load, b_load) < MIN_ASYNC_BYTES), 1, c.stages),
        resident=resident,
        items=grid.rows * grid.cols * grid.slices * problem.batch,
        steps=steps,
        last_steps=np.where(by_pointer, np.ceil(steps), steps - given_away),
        peeled_steps=0.0 if is_plain else by_pointer & (problem.k % c.block_k > 0),
        tail_steps=c.tail,
        tails=c.tails_per_helper(problem, device) * (c.tail > 0),
        step_math_clocks=area * c.block_k * _clocks_per_product(problem, device),
        step_chain=by_warp * row_bytes / MMA_DEPTH_BYTES,
        step_is_wide=by_pointer & ~by_warp & (width == 256) & (warps == 8) & has_groups,
        step_smem_bytes=_smem_rows(c, problem, device, by_warp) * row_bytes + written,
        stage_bytes=stage_bytes,
        step_load_bytes=(a_rows + b_rows / c.cluster) * row_bytes,
        step_l2_bytes=grid.neighbourly_bytes() * c.block_k / problem.k,
        step_hot_bytes=(height / real_height - 1) * row_bytes if is_plain else 0.0,
        step_fill_bytes=(below + beside) * fill_row_bytes,
        # An edge tile slows the others too, as they fall out of step and share fewer loads.
        step_usual_fill_bytes=(below / np.cbrt(grid.rows) + beside / np.cbrt(grid.cols))
        * fill_row_bytes,
        row_bytes=row_bytes,
        tile_bytes=real_height * width * problem.out.item_bytes,
        tile_activations=area if activation and activation.is_smooth else 0.0,
        stores_slowly=by_pointer | ~c.stores_by_tma(problem) | (c.staging < 2),
        hides_epilogue=c.family.takes_turns,
        partial_bytes=np.where(by_pointer, real_height, height) * width * PARTIAL_BYTES,
        partials=partials,
        partial_rounds=np.ceil(partials / gathered),
        wave_input_bytes=input_bytes + problem.batch * read_again,
        dram_input_bytes=input_bytes + problem.batch * lost,
        output_bytes=float(problem.out.distinct_bytes),
        copy_bytes=c.pack_a * float(problem.a.distinct_bytes)
        + c.pack_b * float(problem.b.distinct_bytes),
    )


def _grid(c: Config, problem: Matmul, slices: Column) -> Grid:
    rows, cols = (count.astype(float) for count in c.grid(problem))
    depth_bytes = float(problem.k * problem.a.item_bytes)
    a_bytes, b_bytes = (side * depth_bytes for side in c.sides(problem))
    return Grid(rows, cols, c.group_m, a_bytes / rows, b_bytes / cols, slices)


def _clocks_per_product(problem: Matmul, device: Device) -> float:
    precision = "fp32" if multiplies_by_fma(problem, device) else problem.precision
    return 2 / device.flops_per_clock(precision)


def _smem_rows(c: Config, problem: Matmul, device: Device, by_warp: Column) -> Column:
    """The multipliers read this many rows in a step."""
    if multiplies_by_fma(problem, device):  # each thread reads both edges of its patch of the tile
        return 2 * np.sqrt(c.block_m * c.block_n * c.warps * device.target.warp_size)
    # So does each warp, and Triton makes their patches about square.
    down = np.sqrt(c.warps * c.block_m / c.block_n)
    down = np.maximum(np.minimum(down, np.minimum(c.block_m >> 4, c.warps)), 1)
    for_warps = c.block_m * c.warps / down + np.maximum(c.block_n * down, 8 * c.warps)
    # A wgmma reads 64 rows of a and its piece of b. Warpgroups that have no rows share out b.
    slabs = (c.block_m + 63) >> 6
    pieces = np.where(c.family.by_pointer, np.maximum(c.groups / slabs, 1), c.pieces(problem))
    return np.where(by_warp, for_warps, slabs * (64 * pieces + c.block_n))


def _load_bytes(operand: Operand, packed: Column) -> Column:
    """One pointer load from an [M or N, K] operand reads this much."""
    if loads_by_vector(operand):
        return VECTOR_BYTES
    widest = max(operand.row_alignment_bytes, operand.transposed.vector * operand.item_bytes)
    return np.where(packed, VECTOR_BYTES, widest)


def _overhang(
    c: Config, problem: Matmul, grid: Grid, is_specialised: Column
) -> tuple[Column, Column]:
    """TMA fills these rows of a and of b with zeros in the last tile."""
    m, n = c.sides(problem)
    below = (grid.rows * c.block_m - m) * (c.slide == 0)
    if np.min(m) < 128:  # or else it fills a warpgroup's rows, and none is skipped
        below -= is_specialised * (c.group_rows - c.loaded_rows(problem))
    return below, grid.cols * c.block_n - n
