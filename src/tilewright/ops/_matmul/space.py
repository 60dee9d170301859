"""Which configs exist for a problem on a device: proposals by family, then the rules."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from tilewright._core.device import MIB, Device
from tilewright._core.launch import COUNTER_COUNT
from tilewright._core.space import Rule, Space
from tilewright.ops._matmul.config import (
    PARTIAL_BYTES,
    POINTER_FAMILIES,
    SHARING_FAMILIES,
    Config,
    cdiv,
)
from tilewright.ops._matmul.problem import Matmul, Operand
from tilewright.ops._matmul.work import loads_by_vector, multiplies_by_fma

MIN_TILE = 16
ELEMENTS_PER_THREAD = 8
MAX_PARTIALS_BYTES = 64 * MIB
MAX_STREAM_K_SLICES = 8  # one program adds them up, one after another
MAX_EXTENT = 2**31 - 1024
# Below this, launching a copy takes longer than reading an operand one element at a time.
MIN_FLOPS_TO_PACK = 2**24


def space(problem: Matmul, device: Device, effort: str) -> Space[Config]:
    """`quick` tries fewer of the default space's configs; `exhaustive` tries all of a wider one."""
    wide = effort == "exhaustive"
    proposals = [*_pointer(problem, device, wide)]
    if device.has_tma and problem.precision != "fp32":
        proposals += _tma(problem, device, wide)
        if device.runs_hopper_kernel:
            proposals += _hopper(problem, device, wide)
    ordered = (c for proposal in proposals for c in _tile_orders(proposal, problem, device, wide))
    return Space.of(ordered, _rules(problem, device))


def _rules(problem: Matmul, device: Device) -> list[Rule[Config]]:
    addressable = max(problem.batch, problem.m, problem.n, problem.k) <= MAX_EXTENT
    multipliable = problem.a.dtype != "bf16" or device.is_amd or device.capability >= 80

    def can_share(c: Config) -> bool:
        if c.family == "split_k":
            return c.tiles(problem) <= COUNTER_COUNT and c.split * c.steps(problem) < 2**30
        return c.slice_steps(problem) > 0

    def partials_bytes(c: Config) -> int:
        return c.programs(problem, device) * c.block_m * c.block_n * PARTIAL_BYTES

    return [
        Rule("the device has this type", lambda c: multipliable),
        Rule("sizes and grid fit 32 bits", lambda c: addressable and c.tiles(problem) < 2**30),
        Rule(
            "the tile feeds every warp",
            lambda c: c.warps <= _most_warps(c.block_m * c.block_n, device),
        ),
        Rule("stages within the device's limit", lambda c: 2 <= c.stages <= device.max_stages),
        Rule("fits shared memory", lambda c: c.smem_bytes(problem, device) <= device.smem_bytes),
        Rule(
            "K can be shared out",
            lambda c: (
                c.family not in SHARING_FAMILIES
                or (can_share(c) and partials_bytes(c) <= MAX_PARTIALS_BYTES)
            ),
        ),
    ]


def _most_warps(area: int, device: Device) -> int:
    return max(area // (ELEMENTS_PER_THREAD * device.target.warp_size), 1)


def _shrunk(sizes: tuple[int, ...], extent: int, least: int = MIN_TILE) -> list[int]:
    """No tile is larger than the first power of two that covers the problem."""
    cover = 1 << (extent - 1).bit_length()
    return sorted({max(min(size, cover), least) for size in sizes})


def _depths(row_bytes: tuple[int, ...], problem: Matmul) -> list[int]:
    item_bytes = problem.a.item_bytes
    sizes = tuple(size // item_bytes for size in row_bytes)
    return _shrunk(sizes, problem.k, least=32 if item_bytes == 1 else MIN_TILE)


def _deepest(config: Config, problem: Matmul, device: Device, residents: int = 1) -> int:
    """The most stages that fit when `residents` programs share an SM."""
    room = device.smem_bytes // residents - config._replace(stages=2).smem_bytes(problem, device)
    return min(2 + room // config.stage_bytes(problem), device.max_stages)


def _readable(operand: Operand, problem: Matmul, by_tma: bool) -> bool:
    """Whether wide loads can read an [M or N, K] operand where it lies."""
    if not by_tma:
        return loads_by_vector(operand)
    transposable = problem.a.item_bytes == 2  # by wgmma
    return operand.has_aligned_rows or (transposable and operand.transposed.has_aligned_rows)


def _packing(problem: Matmul, by_tma: bool) -> dict[str, Any]:
    return {
        "pack_a": int(not _readable(problem.a, problem, by_tma)),
        "pack_b": int(not _readable(problem.b.transposed, problem, by_tma)),
    }


def _pointer(problem: Matmul, device: Device, wide: bool) -> Iterator[Config]:
    packing = _packing(problem, by_tma=False)
    packings: list[dict[str, Any]] = [{}]
    if any(packing.values()) and problem.flops >= MIN_FLOPS_TO_PACK:
        packings.append(packing)
    for tile in _pointer_tiles(problem, device, wide):
        for variant, packed in product(_vendor_variants(tile, device, wide), packings):
            config = variant._replace(**packed)
            yield config
            if config.block_m * config.block_n <= 128 * 128:
                for split in _splits(config, problem, device, residents=4 if wide else 2):
                    yield config._replace(family="split_k", split=split)


def _pointer_tiles(problem: Matmul, device: Device, wide: bool) -> Iterator[Config]:
    sides = (16, 32, 64, 128) if multiplies_by_fma(problem, device) else (16, 32, 64, 128, 256)
    for block_m, block_n in product(_shrunk(sides, problem.m), _shrunk(sides, problem.n)):
        area = block_m * block_n
        if area > 128 * 256 or (not wide and max(block_m, block_n) > 8 * min(block_m, block_n)):
            continue
        most_warps = _most_warps(area, device)
        warp_counts = [8] if area > 128 * 128 else [4, 8] if area == 128 * 128 or wide else [4]
        depths = _depths(_pointer_row_bytes(area, problem, device, wide), problem)
        for block_k, warps in product(depths, warp_counts):
            tile = Config("pointer", block_m, block_n, block_k, min(warps, most_warps), stages=2)
            alone, paired = (_deepest(tile, problem, device, residents) for residents in (1, 2))
            stage_counts = {min(alone, 5), min(alone, 4), min(paired, 3)}
            if wide:
                stage_counts |= {alone, paired, min(alone, 3)}
            for stages in sorted(stage_counts):
                yield tile._replace(stages=max(min(stages, tile.steps(problem) + 1), 2))


def _pointer_row_bytes(area: int, problem: Matmul, device: Device, wide: bool) -> tuple[int, ...]:
    if multiplies_by_fma(problem, device):
        # The multiply is unrolled in full, so deep steps spill.
        return tuple(k * problem.a.item_bytes for k in ((16,) if area > 4096 else (16, 32)))
    if wide:
        return (64, 128, 256, 512, 1024)
    if area >= 128 * 128:
        # Half a cache line a row pays only where shared memory is scarce.
        return (128,) if device.has_tma else (64, 128)
    # Small tiles are bound by latency, and need deep steps to keep enough bytes in flight.
    return (128, 256) if area > 4096 else (256, 512)


def _vendor_variants(config: Config, device: Device, wide: bool) -> Iterator[Config]:
    if not device.is_amd:
        yield config
        return
    for nonkdim, kpack in product((16, 32) if wide else (16,), (1, 2)):
        if nonkdim <= min(config.block_m, config.block_n) and 16 * kpack <= config.block_k:
            yield config._replace(matrix_instr_nonkdim=nonkdim, kpack=kpack)


def _splits(config: Config, problem: Matmul, device: Device, residents: int) -> list[int]:
    """Slice counts that about fill the SMs once, or up to `residents` times."""
    tiles, most = config.tiles(problem), min(problem.k // config.block_k // 2, 64)
    fills = {min(n * device.sm_count // tiles, most) for n in range(1, residents + 1)}
    powers = {1 << (split.bit_length() - 1) for split in fills if split}
    return sorted(split for split in fills | powers if split > 1)


def _tma(problem: Matmul, device: Device, wide: bool) -> Iterator[Config]:
    packing = _packing(problem, by_tma=True)
    heights = _shrunk((64, 128, 256), problem.m, least=64)
    widths = _shrunk((32, 64, 128, 256), problem.n, least=32)
    for block_m, block_n in product(heights, widths):
        area = block_m * block_n
        if area > 128 * 256:
            continue
        row_bytes = (128, 256) if wide else (128,) if area >= 128 * 128 else (256,)
        for block_k in _depths(row_bytes, problem):
            warps = 8 if area > 128 * 128 else 4
            config = Config("tma", block_m, block_n, block_k, warps, 2, **packing)
            deepest = _deepest(config, problem, device)
            for stages in range(min(3, deepest), deepest + 1) if wide else (min(deepest, 6),):
                yield config._replace(stages=stages)


def _hopper(problem: Matmul, device: Device, wide: bool) -> Iterator[Config]:
    packing = _packing(problem, by_tma=True)
    for unpacked in _hopper_tiles(problem):
        tile = unpacked._replace(**packing)
        row_bytes = (128, 256) if tile.block_m + tile.block_n <= (320 if wide else 192) else (128,)
        ragged = problem.m % tile.block_m and problem.m > tile.group_rows
        slides = [0, 1] if ragged and tile.reads_a_along_k(problem) else [0]
        for block_k, slide in product(_depths(row_bytes, problem), slides):
            config = tile._replace(block_k=block_k, slide=slide)
            config = config._replace(stages=_deepest(config, problem, device))
            tiles = config.tiles(problem)
            if config.stages < 3 or (config.family == "ping_pong" and tiles <= device.sm_count):
                continue
            yield config
            if config.family == "cooperative":
                yield from _stream_k(config._replace(family="stream_k"), problem, device)


def _stream_k(config: Config, problem: Matmul, device: Device) -> Iterator[Config]:
    leftover, steps = config.last_wave(problem, device), config.steps(problem)
    handover = config.handover_steps(problem)
    most = min(device.sm_count // leftover, MAX_STREAM_K_SLICES)
    for split in sorted({most, max(most - 1, 1), min(most, 2)}):
        if split > 1:
            yield config._replace(split=split)
        if split == most and (spare := device.sm_count - leftover * split):
            # A helper's tails, each with its handover, should take as long as a last slice.
            turns = split * cdiv(leftover, spare)
            tail = (steps + (split - 1 - turns) * handover) // (turns + 1)
            if tail > 0:
                yield config._replace(split=split, tail=tail)


def _hopper_tiles(problem: Matmul) -> Iterator[Config]:
    """wgmma gives a warpgroup 64 or 128 rows, and its accumulator must fit its registers."""
    # Narrow tiles spread a problem with few rows evenly over the SMs.
    narrow = (16, 48, 80) if problem.m <= 128 else ()
    widths = sorted((32, 64, 96, 128, 160, 192, 256, *narrow))
    widths = widths[: 1 + sum(width < problem.n for width in widths)]
    for groups, rows, block_n in product((1, 2, 3), (64, 128), widths):
        registers = rows * block_n // 128
        if registers > (96 if groups == 3 else 160):
            continue
        if (rows > 64 and block_n < 64) or (groups > 1 and block_n in narrow):
            continue
        if rows * (groups - 1) < problem.m and (rows == 64 or groups == 2):
            yield Config("cooperative", groups * rows, block_n, 0, 4 * groups, 0)
        if groups == 2 and registers >= 64 and rows - 64 < problem.m:
            yield Config("ping_pong", rows, block_n, 0, 8, 0)


def _tile_orders(config: Config, problem: Matmul, device: Device, wide: bool) -> Iterator[Config]:
    """Order matters once there is more than one wave."""
    rows = cdiv(problem.m, config.block_m)
    bands: tuple[int, ...] = (8,)
    if config.tiles(problem) > device.sm_count and problem.n > config.block_n:
        persistent = config.family not in POINTER_FAMILIES
        if wide and persistent:
            bands = (1, 4, 8, 16, 32)
        elif persistent or config.block_m * config.block_n >= 128 * 128:
            bands = (8, 16)
    for band in bands:
        yield config._replace(band=min(band, rows))
