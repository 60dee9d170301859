"""The knobs of our matmul kernels, and what follows from them."""

from functools import cache
from typing import NamedTuple

import numpy as np

from tilewright._core.columns import Column, cdiv, least, most, nearest_int, pick, power_of_two_in
from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright.ops._matmul.problem import Matmul

POINTER_FAMILIES = ("pointer", "split_k")
HOPPER_FAMILIES = ("cooperative", "ping_pong", "stream_k")
SHARING_FAMILIES = ("split_k", "stream_k")
PARTIAL_BYTES = 4
HANDOVER_CLOCKS = 1200  # a fence and a flag, each a round trip to L2
# Barriers, and the scratch that Triton uses to broadcast a scalar.
SMEM_RESERVE_BYTES = 1024


class Config(NamedTuple):
    """One config, or a Table's columns: the formulas below serve both."""

    family: Column
    block_m: Column
    block_n: Column
    block_k: Column
    warps: Column  # that multiply; the Hopper kernel adds one that loads
    stages: Column
    band: Column = 8  # tile order: 1 walks along rows, more walks down bands of that many rows
    split: Column = 1  # slices of K; for stream_k, in the last wave only
    tail: Column = 0  # stream_k: steps of each tile that go to the SMs left without a slice
    slide: Column = 0
    pack_a: Column = 0
    pack_b: Column = 0
    matrix_instr_nonkdim: Column = 0
    kpack: Column = 0

    @staticmethod
    def families() -> tuple[str, ...]:
        return (*POINTER_FAMILIES, "tma", *HOPPER_FAMILIES)

    @classmethod
    def of(cls, candidate: Candidate) -> "Config":
        return cls(candidate.family, **dict(candidate.params))

    def candidate(self) -> Candidate:
        params = [(name, self[i]) for name, i, default in _PARAMS if self[i] != default]
        return Candidate("triton", self.family, tuple(params))

    def is_a(self, *families: str) -> Column:
        if isinstance(self.family, str):
            return self.family in families
        return _by_family_number(self.families(), families).take(self.family)

    @property
    def groups(self) -> Column:
        return most(self.warps >> 2, 1)

    @property
    def group_rows(self) -> Column:
        return pick(self.is_a("ping_pong"), self.block_m, self.block_m // self.groups)

    @property
    def widths(self) -> tuple[int, ...]:
        """One config's block_n, as one or two powers of two."""
        first = power_of_two_in(self.block_n)
        return (first,) if first == self.block_n else (first, self.block_n - first)

    def tiles(self, problem: Matmul) -> Column:
        return problem.batch * cdiv(problem.m, self.block_m) * cdiv(problem.n, self.block_n)

    def steps(self, problem: Matmul) -> Column:
        return cdiv(problem.k, self.block_k)

    def stage_bytes(self, problem: Matmul) -> Column:
        return (self.block_m + self.block_n) * self.block_k * problem.a.item_bytes

    def programs(self, problem: Matmul, device: Device) -> Column:
        slices = self.tiles(problem) * self.split
        persistent = least(slices + self.helpers(problem, device), device.sm_count)
        return pick(self.is_a(*POINTER_FAMILIES), slices, persistent)

    def last_wave(self, problem: Matmul, device: Device) -> Column:
        """The tiles in a persistent kernel's last wave."""
        return (self.tiles(problem) - 1) % device.sm_count + 1

    def tails_per_helper(self, problem: Matmul, device: Device) -> Column:
        leftover = self.last_wave(problem, device)
        return cdiv(leftover, most(device.sm_count - leftover * self.split, 1))

    def helpers(self, problem: Matmul, device: Device) -> Column:
        needed = cdiv(self.last_wave(problem, device), self.tails_per_helper(problem, device))
        return (self.tail > 0) * needed

    def handover_steps(self, problem: Matmul) -> Column:
        """The steps that one program could do while another publishes its partial sums."""
        area, stage_bytes = self.block_m * self.block_n, self.stage_bytes(problem)
        step_clocks = most(area * self.block_k * problem.a.item_bytes / 4096, stage_bytes / 72)
        return nearest_int((HANDOVER_CLOCKS + area * PARTIAL_BYTES / 48) / step_clocks)

    def slice_steps(self, problem: Matmul) -> Column:
        """Of all slices but the last, which is longer so that it need not wait for them."""
        return (self.steps(problem) - self.tail - self.handover_steps(problem)) // self.split

    def partials_at_once(self, device: Device) -> Column:
        """Split-K loads as many partial tiles together as fit 64 registers a thread."""
        threads = self.warps * device.target.warp_size
        return least(most(64 * threads // (self.block_m * self.block_n), 1), 16)

    def reads_a_along_k(self, problem: Matmul) -> Column:
        """Then TMA may start and stop at any row."""
        return (self.pack_a > 0) | problem.a.has_aligned_rows

    def loaded_rows(self, problem: Matmul) -> Column:
        """TMA is slow at filling rows past the end, so the Hopper kernel skips most of them."""
        rows, covering = self.group_rows, 8 if problem.m <= 8 else cdiv(problem.m, 16) * 16
        skips = (problem.m < rows) & (self.block_m == rows) & self.reads_a_along_k(problem)
        return pick(skips, covering, rows)

    def stores_by_tma(self, problem: Matmul) -> Column:
        # A TMA store runs on to the next 16 bytes, so rows must also end on such a boundary.
        return (self.slide == 0) & problem.out.has_whole_vectors

    def chunk(self, problem: Matmul) -> Column:
        """Columns that a warpgroup of the Hopper kernel stores at a time: 8 KiB at most."""
        narrowest = self.block_n & -self.block_n
        return least(8192 // problem.out.item_bytes // self.group_rows, narrowest)

    def store_buffers(self, problem: Matmul) -> Column:
        return least(self.block_n // self.chunk(problem), 2)

    def smem_bytes(self, problem: Matmul, device: Device) -> Column:
        """An estimate; the compiler has the last word."""
        for_pointers = self.pointer_smem_bytes(problem, device)
        return pick(self.is_a(*POINTER_FAMILIES), for_pointers, self.tma_smem_bytes(problem))

    def pointer_smem_bytes(self, problem: Matmul, device: Device) -> Column:
        # wgmma and its successor read shared memory while the next tile is being written.
        is_blocking = (self.block_m < 64) | (self.warps < 4) | (device.capability not in (90, 100))
        return self.stage_bytes(problem) * most(self.stages - is_blocking, 1)

    def tma_smem_bytes(self, problem: Matmul) -> Column:
        # The tma family passes a whole tile of an addend through shared memory too.
        addend = any(o and o.strides[1] and o.strides[2] for o in (problem.bias, problem.residual))
        chunk = self.chunk(problem)
        columns = pick(self.stores_by_tma(problem), least(self.block_n, 2 * chunk), chunk)
        columns = pick(self.is_a("ping_pong"), 2 * columns, columns)  # it has two tiles under way
        columns = pick(self.is_a("tma"), self.block_n // (1 if addend else 2), columns)
        staging_bytes = self.block_m * columns * problem.out.item_bytes
        return self.stages * self.stage_bytes(problem) + staging_bytes + SMEM_RESERVE_BYTES


_PARAMS = [
    (name, Config._fields.index(name), Config._field_defaults.get(name))
    for name in sorted(Config._fields[1:])
]


@cache
def _by_family_number(known: tuple[str, ...], families: tuple[str, ...]) -> Column:
    return np.array([family in families for family in known])


def summary(candidate: Candidate) -> str:
    """Short enough for a table: the tile is M x N x K, then warps, stages and what is unusual."""
    if candidate.backend == "torch":
        return " ".join([candidate.family, *(f"in {value}" for _, value in candidate.params)])
    c = Config.of(candidate)
    words = [c.family, f"{c.block_m}x{c.block_n}x{c.block_k}", f"w{c.warps}", f"s{c.stages}"]
    words += [f"/{c.split}"] * (c.split > 1) + ["+tail"] * (c.tail > 0) + ["slid"] * c.slide
    return " ".join(words + ["packed"] * (c.pack_a or c.pack_b))
