"""The model sees a fused product as its dense one, with more or less to do at a tile's end."""

import numpy as np

from tilewright._core.device import Device
from tilewright._core.model.work import Work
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
    moved = (written + LOAD_COST * _kept_bytes(problem)) / problem.product.out.distinct_bytes
    found = activation_named(problem.activation)
    share = (0.5 if fusion.is_paired else 1.0) * (SLOPE_COST if fusion.uses_slope else 1.0)
    share *= fusion.has_statistics or bool(found and found.is_smooth)
    return work._replace(
        tile_bytes=work.tile_bytes * moved,
        tile_activations=share * np.asarray(c.block_m * c.block_n, dtype=float),
        output_bytes=float(written + _kept_bytes(problem)),
    )


def unfused_estimate_us(problem: Fused, device: Device) -> float:
    fusion, product = problem.fusion, problem.product
    passes = (problem.norm is not None) + bool(fusion.derived) + fusion.has_statistics
    moved = 2 * problem.a.distinct_bytes * (problem.norm is not None)
    if fusion.derived or fusion.has_statistics:
        derived_bytes = fusion.derived * problem.outputs[0].distinct_bytes
        moved += product.out.distinct_bytes + _kept_bytes(problem) + derived_bytes
    launches_us = (passes + len(problem.weights) - 1) * PASS_START_US
    return vendor_estimate_us(product, device) + launches_us + moved / device.dram_bytes_per_us


def _kept_bytes(problem: Fused) -> int:
    return sum(kept.distinct_bytes for kept in problem.kept)
