"""A `Config` holds the knobs of our tiled kernels, and computes what follows from them."""

from typing import NamedTuple

from tilewright._core.columns import Column, cdiv, least, most, nearest_int, pick, power_of_two_in
from tilewright._core.device import Device
from tilewright._core.trial import Candidate
from tilewright.ops._gemm.families import FAMILIES, Family
from tilewright.ops._gemm.kernels.arguments import PARTIAL_BYTES
from tilewright.ops._gemm.problem import Matmul

HANDOVER_CLOCKS = 1200  # a fence and a flag, each a round trip to L2
CHUNK_BYTES = 8192
SWAPPED_CHUNK = 32  # a wider one would add more unused columns to stream-K's partial sums


class Config(NamedTuple):
    """It is one config, or a Table's columns: the formulas below serve both."""

    family: Column
    block_m: Column
    block_n: Column
    block_k: Column
    warps: Column  # that multiply; the Hopper kernel adds one that loads
    stages: Column
    group_m: Column = 8  # tile order: 1 walks along rows, more walks down groups of that many rows
    split: Column = 1  # slices of K; for stream_k, in the last wave only
    tail: Column = 0  # stream_k: steps of each tile that go to the SMs left without a slice
    slide: Column = 0
    pack_a: Column = 0
    pack_b: Column = 0
    matrix_instr_nonkdim: Column = 0
    kpack: Column = 0
    swap: Column = 0  # the kernel computes the transposed product, so `block_n` covers the rows
    cluster: Column = 1  # programs that share their tile of b by multicast
    staging: Column = 2  # CHUNK_BYTES for each warpgroup's stores; 1 may make room for a stage

    @staticmethod
    def families() -> tuple[Family, ...]:
        return FAMILIES

    @classmethod
    def of(cls, candidate: Candidate) -> "Config":
        family = {family.name: family for family in cls.families()}[candidate.family]
        return cls(family, **{_FIELDS.get(name, name): value for name, value in candidate.params})

    @classmethod
    def can_read(cls, candidate: Candidate) -> bool:
        """Whether a stored candidate has a known family, and a sound value for each knob."""
        knobs = {name: default for name, _, default in _PARAMS} | dict(candidate.params)
        if len(knobs) > len(_PARAMS) or candidate.family not in (f.name for f in cls.families()):
            return False
        least = {name: 0 if default == 0 else 1 for name, _, default in _PARAMS}
        return all(type(v) is int and least[name] <= v < 2**31 for name, v in knobs.items())

    def candidate(self) -> Candidate:
        """A knob at its default is left out, so a new knob keeps the stored results."""
        params = [(name, self[i]) for name, i, default in _PARAMS if self[i] != default]
        return Candidate("triton", self.family.name, tuple(params))

    @property
    def groups(self) -> Column:
        return most(self.warps >> 2, 1)

    @property
    def group_rows(self) -> Column:
        return self.block_m * self.family.turns // self.groups

    @property
    def widths(self) -> tuple[int, ...]:
        """One config's `block_n` is the sum of these one or two powers of two."""
        first = power_of_two_in(self.block_n)
        return (first,) if first == self.block_n else (first, self.block_n - first)

    def sides(self, problem: Matmul) -> tuple[Column, Column]:
        """`block_m` and `block_n` tile these."""
        return problem.m, problem.n

    def pieces(self, problem: Matmul) -> Column:
        """It takes so many wgmmas to cover `block_n`."""
        return 1 + (self.block_n & (self.block_n - 1) > 0)

    @property
    def slabs(self) -> Column:
        """Count the tile's runs of 64 rows, which one wgmma takes."""
        return (self.block_m + 63) >> 6

    def wgmma_rows(self, pieces: Column) -> Column:
        """Count the rows of shared memory that a step reads. A wgmma reads a slab and a piece."""
        return self.slabs * (64 * pieces + self.block_n)

    def sums_in_fixed_order(self, problem: Matmul, device: Device) -> Column:
        """Whether it adds up K in the one order that `batch_invariant` allows."""
        return self.family.sums_in_order(problem)

    def grid(self, problem: Matmul) -> tuple[Column, Column]:
        """These are the rows and columns of tiles, made up to whole clusters."""
        m, n = self.sides(problem)
        return cdiv(m, self.block_m * self.cluster) * self.cluster, cdiv(n, self.block_n)

    def tiles(self, problem: Matmul) -> Column:
        rows, cols = self.grid(problem)
        return problem.batch * rows * cols

    def steps(self, problem: Matmul) -> Column:
        return cdiv(problem.k, self.block_k)

    def stage_bytes(self, problem: Matmul) -> Column:
        return (self.block_m + self.block_n) * self.block_k * problem.a.item_bytes

    def programs(self, problem: Matmul, device: Device) -> Column:
        return self.family.programs(self, problem, device)

    def last_wave(self, problem: Matmul, device: Device) -> Column:
        """A persistent kernel's last wave has this many tiles."""
        return (self.tiles(problem) - 1) % device.sm_count + 1

    def tails_per_helper(self, problem: Matmul, device: Device) -> Column:
        leftover = self.last_wave(problem, device)
        return cdiv(leftover, most(device.sm_count - leftover * self.split, 1))

    def helpers(self, problem: Matmul, device: Device) -> Column:
        needed = cdiv(self.last_wave(problem, device), self.tails_per_helper(problem, device))
        return (self.tail > 0) * (needed + needed % self.cluster)

    def handover_steps(self, problem: Matmul) -> Column:
        """One program could do this many steps while another publishes its partial sums."""
        area, stage_bytes = self.block_m * self.block_n, self.stage_bytes(problem)
        step_clocks = most(area * self.block_k * problem.a.item_bytes / 4096, stage_bytes / 72)
        return nearest_int((HANDOVER_CLOCKS + area * PARTIAL_BYTES / 48) / step_clocks)

    def slice_steps(self, problem: Matmul) -> Column:
        """All slices but the last have so many. That one is longer, and need not wait for them."""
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
        rows, (m, _) = self.group_rows, self.sides(problem)
        skips = (m < rows) & (self.block_m == rows) & self.reads_a_along_k(problem)
        return pick(skips, pick(m <= 8, 8, cdiv(m, 16) * 16), rows)

    def stores_by_tma(self, problem: Matmul) -> Column:
        # A TMA store runs on to the next 16 bytes, so rows must also end on such a boundary.
        return (self.slide == 0) & (problem.out.has_whole_vectors | (self.swap > 0))

    def chunk(self, problem: Matmul) -> Column:
        """A warpgroup of the Hopper kernel stores so many columns at a time.

        TMA can cut a last chunk short only if the operands are swapped.
        """
        covering = least(power_of_two_in(2 * self.block_n - 1), SWAPPED_CHUNK)
        widest = pick(self.swap > 0, covering, self.block_n & -self.block_n)
        return least(CHUNK_BYTES // problem.out.item_bytes // self.group_rows, widest)

    def store_buffers(self, problem: Matmul) -> Column:
        chunk = self.chunk(problem)
        fitting = self.staging * CHUNK_BYTES // (chunk * self.group_rows * problem.out.item_bytes)
        return least(cdiv(self.block_n, chunk), pick(self.swap > 0, fitting, self.staging))

    def smem_bytes(self, problem: Matmul, device: Device) -> Column:
        return self.family.smem_bytes(self, problem, device)

    def most_stages(self, spare_bytes: Column, problem: Matmul, device: Device) -> Column:
        """Count the stages that fit, if so much shared memory is left beside the present ones."""
        return least(self.stages + spare_bytes // self.stage_bytes(problem), device.max_stages)


_STORED_NAMES = {"group_m": "band"}  # the store's format fixes these
_FIELDS = {stored: name for name, stored in _STORED_NAMES.items()}
_PARAMS = sorted(
    (_STORED_NAMES.get(name, name), index, Config._field_defaults.get(name))
    for index, name in enumerate(Config._fields[1:], 1)
)
