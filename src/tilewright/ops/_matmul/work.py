"""Describes a config's work to the model."""

from tilewright._core import model
from tilewright._core.device import Device
from tilewright.ops._matmul.config import PARTIAL_BYTES, POINTER_FAMILIES, Config, cdiv
from tilewright.ops._matmul.problem import Matmul


def estimate_us(config: Config, problem: Matmul, device: Device) -> float:
    time_us = model.estimate_us(_work(config, problem, device), device)
    for packed, operand in ((config.pack_a, problem.a), (config.pack_b, problem.b)):
        if packed:
            time_us += 3 + 2 * operand.distinct_bytes / device.dram_bytes_per_us
    return time_us


def vendor_estimate_us(problem: Matmul, device: Device) -> float:
    floor_us = model.roofline_us(problem.flops, problem.dram_bytes, problem.precision, device)
    return model.LAUNCH_US + 1.3 * floor_us + 3


def _work(config: Config, problem: Matmul, device: Device) -> model.Work:
    programs, tiles = config.programs(problem, device), config.tiles(problem)
    area = config.block_m * config.block_n
    pointer = config.family in POINTER_FAMILIES
    if config.family == "stream_k":
        last = config.steps(problem) - config.tail - (config.split - 1) * config.slice_steps(problem)
        steps = (tiles - 1) // device.sm_count * config.steps(problem) + last
    elif pointer:
        steps = cdiv(tiles * config.steps(problem), programs)
    else:
        steps = cdiv(tiles, programs) * config.steps(problem)
    sharers = config.split + bool(config.tail)
    rows = min(config.block_m, problem.m)
    step_bytes = (rows + config.block_n) * config.block_k * problem.a.item_bytes
    if pointer and not (config.pack_a or config.pack_b):
        if not all(
            o.has_aligned_rows or o.transposed.has_whole_vectors
            for o in (problem.a, problem.b.transposed)
        ):
            step_bytes *= 5
    return model.Work(
        programs=programs,
        resident=max(
            min(device.smem_bytes // config.smem_bytes(problem, device), 40000 // area, 8), 1
        )
        if pointer
        else 1,
        tiles=cdiv(tiles, programs),
        steps=steps,
        step_flops=2 * area * config.block_k,
        step_bytes=step_bytes,
        precision=problem.precision,
        efficiency=(0.8 if config.block_m >= 64 else 0.5) if pointer else 1,
        loads_in_flight=config.stages - 1,
        store_bytes=area * problem.out.item_bytes * (0.2 if config.family == "ping_pong" else 1),
        exchange_bytes=sharers * area * PARTIAL_BYTES if sharers > 1 else 0,
        dram_bytes=problem.dram_bytes,
    )
