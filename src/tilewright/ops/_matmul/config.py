"""The knobs of our matmul kernels, and what follows from them."""

from typing import NamedTuple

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


def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class Config(NamedTuple):
    family: str
    block_m: int
    block_n: int
    block_k: int
    warps: int  # that multiply; the Hopper kernel adds one that loads
    stages: int
    band: int = 8  # tile order: 1 walks along rows, more walks down bands of that many rows
    split: int = 1  # slices of K; for stream_k, in the last wave only
    tail: int = 0  # stream_k: steps of each tile that go to the SMs left without a slice
    slide: int = 0
    pack_a: int = 0
    pack_b: int = 0
    matrix_instr_nonkdim: int = 0
    kpack: int = 0

    @classmethod
    def of(cls, candidate: Candidate) -> "Config":
        return cls(candidate.family, **dict(candidate.params))

    def candidate(self) -> Candidate:
        params = [
            (name, getattr(self, name))
            for name in sorted(self._fields[1:])
            if getattr(self, name) != self._field_defaults.get(name)
        ]
        return Candidate("triton", self.family, tuple(params))

    @property
    def groups(self) -> int:
        return self.warps // 4

    @property
    def group_rows(self) -> int:
        return self.block_m if self.family == "ping_pong" else self.block_m // self.groups

    @property
    def widths(self) -> tuple[int, ...]:
        """block_n as one or two powers of two."""
        first = 1 << (self.block_n.bit_length() - 1)
        return (first,) if first == self.block_n else (first, self.block_n - first)

    def tiles(self, problem: Matmul) -> int:
        return problem.batch * cdiv(problem.m, self.block_m) * cdiv(problem.n, self.block_n)

    def steps(self, problem: Matmul) -> int:
        return cdiv(problem.k, self.block_k)

    def stage_bytes(self, problem: Matmul) -> int:
        return (self.block_m + self.block_n) * self.block_k * problem.a.item_bytes

    def programs(self, problem: Matmul, device: Device) -> int:
        tiles = self.tiles(problem)
        if self.family in POINTER_FAMILIES:
            return tiles * self.split
        return min(tiles * self.split + self.helpers(problem, device), device.sm_count)

    def last_wave(self, problem: Matmul, device: Device) -> int:
        """The tiles in a persistent kernel's last wave."""
        return (self.tiles(problem) - 1) % device.sm_count + 1

    def helpers(self, problem: Matmul, device: Device) -> int:
        if not self.tail:
            return 0
        leftover = self.last_wave(problem, device)
        return cdiv(leftover, cdiv(leftover, device.sm_count - leftover * self.split))

    def handover_steps(self, problem: Matmul) -> int:
        """The steps that one program could do while another publishes its partial sums."""
        area, stage_bytes = self.block_m * self.block_n, self.stage_bytes(problem)
        step_clocks = max(area * self.block_k * problem.a.item_bytes / 4096, stage_bytes / 72)
        return round((HANDOVER_CLOCKS + area * PARTIAL_BYTES / 48) / step_clocks)

    def slice_steps(self, problem: Matmul) -> int:
        """Of all slices but the last, which is longer so that it need not wait for them."""
        return (self.steps(problem) - self.tail - self.handover_steps(problem)) // self.split

    def partials_at_once(self, device: Device) -> int:
        """Split-K loads as many partial tiles together as fit 64 registers a thread."""
        threads = self.warps * device.target.warp_size
        return min(max(64 * threads // (self.block_m * self.block_n), 1), 16)

    def reads_a_along_k(self, problem: Matmul) -> bool:
        """Then TMA may start and stop at any row."""
        return bool(self.pack_a) or problem.a.has_aligned_rows

    def loaded_rows(self, problem: Matmul) -> int:
        """TMA is slow at filling rows past the end, so the Hopper kernel skips most of them."""
        if problem.m < self.block_m == self.group_rows and self.reads_a_along_k(problem):
            return 8 if problem.m <= 8 else cdiv(problem.m, 16) * 16
        return self.group_rows

    def stores_by_tma(self, problem: Matmul) -> bool:
        # A TMA store runs on to the next 16 bytes, so rows must also end on such a boundary.
        return problem.out.has_whole_vectors and not self.slide

    def chunk(self, problem: Matmul) -> int:
        """Columns that a warpgroup of the Hopper kernel stores at a time: 8 KiB at most."""
        return min(8192 // (self.group_rows * problem.out.item_bytes), self.widths[-1])

    def store_buffers(self, problem: Matmul) -> int:
        return min(2, self.block_n // self.chunk(problem))

    def smem_bytes(self, problem: Matmul, device: Device) -> int:
        """An estimate; the compiler has the last word."""
        stage_bytes, out_bytes = self.stage_bytes(problem), problem.out.item_bytes
        if self.family in POINTER_FAMILIES:
            # wgmma and its successor read shared memory while the next tile is being written.
            asynchronous = device.capability in (90, 100) and self.block_m >= 64
            return stage_bytes * max(self.stages - (not asynchronous), 1)
        if self.family == "tma":
            # A whole tile of an addend passes through shared memory too.
            addend = any(
                o and o.strides[1] and o.strides[2] for o in (problem.bias, problem.residual)
            )
            staging = self.block_m * self.block_n // (1 if addend else 2) * out_bytes
        else:
            buffers = self.store_buffers(problem) if self.stores_by_tma(problem) else 1
            staging = self.groups * buffers * self.group_rows * self.chunk(problem) * out_bytes
        return self.stages * stage_bytes + staging + SMEM_RESERVE_BYTES


def summary(candidate: Candidate) -> str:
    """Short enough for a table: the tile is M x N x K, then warps, stages and what is unusual."""
    if candidate.backend == "torch":
        return candidate.family
    c = Config.of(candidate)
    words = [c.family, f"{c.block_m}x{c.block_n}x{c.block_k}", f"w{c.warps}", f"s{c.stages}"]
    words += [f"/{c.split}"] * (c.split > 1) + ["+tail"] * (c.tail > 0) + ["slid"] * c.slide
    return " ".join(words + ["packed"] * (c.pack_a or c.pack_b))
