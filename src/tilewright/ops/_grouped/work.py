"""The model sees a grouped product as a batched one whose sizes scatter."""

import numpy as np

from tilewright._core.device import Device
from tilewright._core.model.work import Work
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.promotion import with_promotions
from tilewright.ops._gemm.work import describe_work
from tilewright.ops._grouped.families import KERNELS
from tilewright.ops._grouped.problem import Grouped

UNEVEN_SHARE = 0.5  # of the groups; the others are taken to have exactly the mean size


def describe(c: Config, problem: Grouped, device: Device) -> Work:
    typical, kernel = problem.typical, KERNELS.of(c)
    work = with_promotions(describe_work(c, typical, device), c, problem, device)
    if problem.along_k:
        steps = _pieces(typical.k, c.block_k)
        zero_bytes = kernel.zero_bytes(work, 1 - typical.k / (steps * c.block_k))
        return work._replace(
            steps=steps,
            last_steps=steps,
            peeled_steps=0.0,
            step_fill_bytes=work.step_fill_bytes + zero_bytes,
            step_usual_fill_bytes=work.step_usual_fill_bytes + zero_bytes,
        )
    tiles = np.ceil(typical.m / c.block_m)
    expected = tiles if problem.alignment else _pieces(typical.m, c.block_m)
    return work._replace(
        items=work.items * expected / tiles,
        step_load_bytes=kernel.step_load_bytes(work),
        peeled_steps=0.0,
        step_fill_bytes=0 * work.step_fill_bytes,
        step_usual_fill_bytes=0 * work.step_fill_bytes,
    )


def _pieces(mean: int, size: np.ndarray) -> np.ndarray:
    """A group needs this many pieces of that size, on average."""
    uneven = np.maximum(mean / size + 0.5, 1)
    pieces: np.ndarray = UNEVEN_SHARE * uneven + (1 - UNEVEN_SHARE) * np.ceil(mean / size)
    return pieces
