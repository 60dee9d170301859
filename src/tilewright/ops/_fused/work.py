"""The model sees a fused product as its dense one, with more or less to do at a tile's end."""

import numpy as np

from tilewright._core.device import Device
from tilewright._core.model.work import Work
from tilewright.ops._fused.kernels.arguments import ROTATED_WEIGHTS
from tilewright.ops._fused.problem import Fused
from tilewright.ops._gemm.activation import activation_named
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.work import describe_work, vendor_estimate_us

PASS_START_US = 2.5
# In units of one activation, for each element of a tile.
SLOPE_COST = 2.0
# A tile's kept sums are waited for, where its stores are not.
LOAD_COST = 2.0


def describe(c: Config, problem: Fused, device: Device) -> Work:
    work, fusion = describe_work(c, problem.product, device), problem.fusion
    written = sum(out.distinct_bytes for out in problem.outputs)
    in_epilogue = c.pack_b == 0 if fusion.rotates else True
    moved = written / problem.product.out.distinct_bytes
    moved += LOAD_COST * len(problem.kept) * in_epilogue
    rotated_bytes = _rotated_bytes(problem) * np.logical_not(in_epilogue)
    found = activation_named(problem.activation)
    share = (0.5 if fusion.is_paired else 1.0) * (SLOPE_COST if fusion.uses_slope else 1.0)
    share *= fusion.has_statistics or bool(found and found.is_smooth)
    share += problem.cap is not None
    return work._replace(
        tile_bytes=work.tile_bytes * moved,
        tile_activations=share * np.asarray(c.block_m * c.block_n, dtype=float),
        output_bytes=float(written + _kept_bytes(problem)),
        copy_bytes=c.pack_a * float(problem.a.distinct_bytes) + rotated_bytes,
    )


def unfused_estimate_us(problem: Fused, device: Device) -> float:
    fusion, product = problem.fusion, problem.product
    passes = (problem.norm is not None) + bool(fusion.derived) + fusion.has_statistics
    passes += fusion.rotates
    moved = 2 * (problem.a.distinct_bytes * (problem.norm is not None) + _rotated_bytes(problem))
    if fusion.derived or fusion.has_statistics:
        derived_bytes = fusion.derived * problem.outputs[0].distinct_bytes
        moved += product.out.distinct_bytes + _kept_bytes(problem) + derived_bytes
    launches_us = (passes + len(problem.weights) - 1) * PASS_START_US
    return vendor_estimate_us(product, device) + launches_us + moved / device.dram_bytes_per_us


def _kept_bytes(problem: Fused) -> int:
    return sum(kept.distinct_bytes for kept in problem.kept.values())


def _rotated_bytes(problem: Fused) -> int:
    return problem.fusion.rotates * sum(o.distinct_bytes for o in problem.outputs[:ROTATED_WEIGHTS])
