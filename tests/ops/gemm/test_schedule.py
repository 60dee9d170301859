"""The Hopper kernel cannot run in the interpreter, but the code that hands out its work can."""

import random
from collections import Counter

import pytest
import torch
import triton
import triton.language as tl
from helpers import DEVICE, WHERE, dense_problem

from tilewright._core.device import DEVICES
from tilewright._core.launch import Launch, Plan, Pointer
from tilewright._core.search.space import Table
from tilewright._gpu import program
from tilewright.ops._gemm.families import STREAM_K
from tilewright.ops._gemm.kernels.schedule import count_jobs, find_job
from tilewright.ops._gemm.plan import make_divisor
from tilewright.ops._matmul.config import DenseConfig
from tilewright.ops._matmul.plan import DensePlanner
from tilewright.ops._matmul.space import space

H100 = DEVICES["h100"]
MOST_JOBS = 140


@triton.jit
def list_jobs(table, sizes, schedule, tiling, MOST_JOBS: tl.constexpr):
    for job in range(count_jobs(schedule)):
        found, _ = find_job(job, 0, sizes, schedule, tiling)
        fields = (found.batch, found.top, found.left, found.first, found.last)
        fields += (found.slot, found.others)
        for index in tl.static_range(7):
            tl.store(table + (tl.program_id(0) * MOST_JOBS + job) * 7 + index, fields[index])


def jobs_of(problem, config):
    launch = DensePlanner(problem, config, H100).plan().launches[-1]
    args = {
        "table": Pointer(0, "i32"),
        "sizes": launch.args["sizes"],
        "schedule": launch.args["schedule"],
        "tiling": launch.args["tiling"]._replace(block_m=1, block_n=1),
        "MOST_JOBS": MOST_JOBS,
    }
    table = torch.full((launch.grid, MOST_JOBS, 7), -1, dtype=torch.int32, device=WHERE)
    plan = Plan((Launch("test_schedule:list_jobs", launch.grid, args, {}),))
    program.load(plan, DEVICE, WHERE)([table])
    return [(pid, *job) for pid, jobs in enumerate(table.tolist()) for job in jobs if job[0] >= 0]


@pytest.mark.parametrize("seed", range(12))
def test_every_step_is_done_once_and_no_program_waits_for_a_later_one(seed):
    rng = random.Random(seed)
    m, n, k = rng.randint(1, 900), 8 * rng.randint(8, 300), 8 * rng.randint(500, 2000)
    problem = dense_problem(m, n, k, batch=rng.choice([1, 1, 2]))
    family = "stream_k" if seed % 4 else "cooperative"
    configs = [c for c in space(problem, H100, "default").members if c.family.name == family]
    config = rng.choice([c for c in configs if bool(c.tail) == bool(seed % 2)])
    if seed % 3 == 0:
        paired = Table.of(DenseConfig, [config._replace(cluster=2, split=1, tail=0)])
        config = (STREAM_K.sharing(paired, problem, H100, False) if seed % 4 else paired).rows()[-1]
    jobs = jobs_of(problem, config)

    done = Counter(((b, r, c), s) for _, b, r, c, lo, hi, _, _ in jobs for s in range(lo, hi))
    m, n = (n, m) if config.swap else (m, n)
    rows, cols = -(-m // config.block_m), -(-n // config.block_n)
    rows += rows % config.cluster
    tiles = [(b, r, c) for b in range(problem.batch) for r in range(rows) for c in range(cols)]
    assert done == Counter((tile, s) for tile in tiles for s in range(-(-k // config.block_k)))
    assert all(last > first for *_, first, last, _, _ in jobs)

    published = {slot: (pid, tile) for pid, *tile, _, _, slot, others in jobs if others < 0}
    finishers = [job for job in jobs if job[-1] >= 0]
    assert len(finishers) == len(tiles) == len(jobs) - len(published)
    assert all(slot < config.programs(problem, H100) for slot in published)
    for pid, *tile, _, _, slot, others in finishers:
        for peer, peer_tile in (published.pop(slot + offset) for offset in range(others)):
            assert peer < pid and peer_tile == tile
    assert not published

    if config.cluster == 2:  # a pair shares its tiles of b, so it must take the same steps
        evens, odds = (
            [
                (pid // 2, b, r // 2, *rest[:3])
                for pid, b, r, *rest in jobs
                if pid % 2 == r % 2 == rank
            ]
            for rank in (0, 1)
        )
        assert evens == odds and 2 * len(evens) == len(jobs)


def test_multiplying_divides_exactly():
    rng = random.Random(0)
    for _ in range(2000):
        value = int(2 ** rng.uniform(0, 30))
        _, multiplier, shift = (field.value for field in make_divisor(value))
        edge = (2**30 - 1) // value * value
        assert multiplier < 2**31
        for x in (0, value - 1, value, edge - 1, edge, 2**30 - 1, rng.randrange(2**30)):
            assert x * multiplier >> shift == x // value
