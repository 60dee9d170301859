"""`describe_work` tells the model what each config does."""

import numpy as np

from tilewright._core.columns import Column
from tilewright._core.device import Device
from tilewright._core.model.price import roofline_us
from tilewright._core.model.traffic import Grid
from tilewright._core.model.work import Work
from tilewright.ops._gemm.activation import activation_named
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.families.base import Step
from tilewright.ops._gemm.problem import Matmul

# PyTorch's time against the roofline. Our kernels are priced in detail, and win a close call.
VENDOR_START_US = 9.0
VENDOR_SLOWDOWN = 1.2
VENDOR_UNALIGNED_SLOWDOWN = 6.0


def vendor_estimate_us(problem: Matmul, device: Device) -> float:
    inputs = (problem.a, problem.b.transposed)
    aligned = problem.out.has_aligned_rows and all(x.loads_by_vector for x in inputs)
    slowdown = (
        VENDOR_SLOWDOWN if aligned or problem.precision == "fp32" else VENDOR_UNALIGNED_SLOWDOWN
    )
    floor_us = roofline_us(problem.flops, problem.dram_bytes, problem.precision, device)
    passes = (problem.activation is not None) + (problem.residual is not None)
    epilogue_us = passes * 2 * problem.out.distinct_bytes / device.dram_bytes_per_us
    return VENDOR_START_US + slowdown * floor_us + epilogue_us


def describe_work(c: Config, problem: Matmul, device: Device, is_plain: bool = False) -> Work:
    """`c` holds columns. A plain kernel is a user's, of the usual kind: it reads rows past the end
    as `row % M`, masks the end of K inside its loop, and does not round to TF32.
    """
    height, width = c.block_m.astype(float), c.block_n.astype(float)
    area, row_bytes = height * width, c.block_k * float(problem.a.item_bytes)
    m, n = c.sides(problem)

    resident = c.family.resident(c, problem, device)
    grid = _grid(c, problem, c.family.slices(c))
    distinct = grid._replace(row_bytes=grid.row_bytes / problem.a_reuse)
    read_again, lost = distinct.read_again(device.sm_count * resident, device)
    input_bytes = float(problem.dram_bytes - problem.out.distinct_bytes)

    # The last slice of split-K reads its own sum back too.
    partials = c.split - 1.0 + (c.tail > 0) + (grid.slices > 1)
    steps, real_height = c.steps(problem) / grid.slices, np.minimum(height, m)
    step = Step(grid, steps, row_bytes, real_height, np.minimum(width, n), partials)
    activation = activation_named(problem.activation)
    return Work(
        **c.family.work(c, problem, device, step, is_plain),
        warps=c.warps.astype(float),
        resident=resident,
        items=grid.rows * grid.cols * grid.slices * problem.batch,
        steps=steps,
        tail_steps=c.tail,
        tails=c.tails_per_helper(problem, device) * (c.tail > 0),
        step_math_clocks=area * c.block_k * _clocks_per_product(problem, device),
        stage_bytes=(height + width) * row_bytes,
        step_l2_bytes=grid.neighbourly_bytes() * c.block_k / problem.k,
        step_hot_bytes=(height / real_height - 1) * row_bytes if is_plain else 0.0,
        row_bytes=row_bytes,
        tile_bytes=real_height * width * problem.out.item_bytes,
        tile_activations=area if activation and activation.is_smooth else 0.0,
        partials=partials,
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
    precision = "fp32" if problem.multiplies_by_fma(device) else problem.precision
    return 2 / device.flops_per_clock(precision)
