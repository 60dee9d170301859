"""Sizes that vary: what is tuned for them, and how well the rest are chosen for."""

import random
from statistics import geometric_mean

import pytest
import torch
from every_config import Forced
from helpers import dense_problem
from torch.nn import functional

from tilewright import ops
from tilewright._core.device import DEVICES
from tilewright._core.search.buckets import correction_of, fill_in, of_side
from tilewright._core.search.ranking import Estimate
from tilewright._core.trial import Candidate
from tilewright._tuner.op import OpSpace
from tilewright._tuner.tunable import SearchStart
from tilewright.ops._matmul.task import MatmulTask
from tilewright.ops._matmul.variants import variants

H100 = DEVICES["h100"]


def test_there_are_a_dozen_and_none_is_twice_a_size_past_the_smallest():
    sizes = [*range(1, 40_000), 2**17, 2**30]
    assert len(set(map(of_side, sizes))) == 12
    assert all(of_side(size) < 2 * size for size in sizes[8:])


@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_a_bucket_is_the_problem_that_a_call_of_its_size_poses(layout):
    bucketed = dense_problem(100, 50257, 37, layout=layout, batch=3).bucketed("bmk")
    assert bucketed == dense_problem(128, 50257, 64, layout=layout, batch=4)


def test_so_it_is_for_the_other_ops():
    def empty(*shape, dtype=torch.half):
        return torch.empty(shape, dtype=dtype, device="meta")

    def convolution(n, side):
        x, weight = empty(n, 8, side, 9).to(memory_format=torch.channels_last), empty(4, 8, 3, 3)
        residual = functional.conv2d(x, weight, None, 2, 1).to(memory_format=torch.channels_last)
        return ops.conv2d, x, weight, None, 2, 1, {"residual": residual}

    def fp8(m):
        a, b = (empty(size, 256, dtype=torch.float8_e5m2) for size in (m, 32))
        return (
            ops.scaled_mm,
            a,
            b.T,
            *(empty(*s, dtype=torch.float32) for s in ((m, 2), (2, 1))),
            {},
        )

    def along_k(k):
        return ops.grouped_mm, empty(k, 8).T, empty(k, 24), empty(3, dtype=torch.int32), {}

    def task(*args):
        return Forced.of(*args[:-1], device=H100, **args[-1]).task

    for given, varying, tuned in (
        (convolution(3, 13), "bh", convolution(4, 16)),
        (fp8(40), "m", fp8(64)),
        (along_k(9000), "k", along_k(16384)),
    ):
        assert task(*given).bucket(varying).key() == task(*tuned).key()


def test_times_correct_the_model_and_compiled_kernels_come_first():
    def ranking(*times_us):
        names = ("hoped", "proven", "untried")
        return [
            Estimate(Candidate("triton", n), t, n) for n, t in zip(names, times_us, strict=True)
        ]

    times_us = {Candidate("triton", "hoped"): 30, Candidate("triton", "proven"): 22}
    for untried_us, order in ((5.5, "proven untried hoped"), (5, "untried proven hoped")):
        filled = fill_in(ranking(8, 12, untried_us), correction_of(ranking(10, 22, 25), times_us))
        assert [estimate.binary for estimate in filled] == order.split()
        assert sorted(estimate.time_us for estimate in filled) == [2 * untried_us, 12, 24]


def test_sizes_in_between_lose_little_and_compile_little():
    """By the model's own times, so this bounds only what reusing a bucket's kernels costs."""
    draw, searched, compiled, speeds, fresh = random.Random(0), {}, set(), [], set()
    for m in draw.sample(range(2, 6000), 60):
        task = MatmulTask(dense_problem(m, 4096, 4096), H100)
        bucket = task.bucket("m")
        if bucket.problem not in searched:
            at_bucket = list(bucket.rank(("triton",), "default"))
            first_candidates = OpSpace(bucket, ("triton",), "default", False).first_batch(
                SearchStart("default", [])
            )
            searched[bucket.problem] = (
                at_bucket,
                {c: t for c, t, *_ in at_bucket if c in first_candidates},
            )
            compiled |= {bucket.plan(c).launches[0].spec(H100.target) for c in first_candidates}
        ranking = task.rank(("triton",), "default")
        at_bucket, times_us = searched[bucket.problem]
        pick = fill_in(
            ranking + task.kernels_like(times_us, "default"), correction_of(at_bucket, times_us)
        )[0]
        speeds.append(ranking[0].time_us / pick.time_us)
        fresh |= {task.plan(pick.candidate).launches[0].spec(H100.target)} - compiled
    assert geometric_mean(speeds) >= 0.98 and min(speeds) >= 0.87 and len(fresh) <= 6


def test_row_counts_that_are_priced_as_one_have_the_same_schedules():
    """Another size's schedule could leave tiles out, or wait for a program that never starts."""
    draw, errors = random.Random(0), []
    for _ in range(60):
        m, tuned_m = (int(2 ** draw.uniform(5, 12.5)) for _ in range(2))
        n, k = (8 * int(2 ** draw.uniform(5, 10.5)) for _ in range(2))
        task = MatmulTask(dense_problem(m, n, k, layout=draw.choice(["nt", "nn"])), H100)
        tuned = task.with_rows(tuned_m).space("default").members
        for config in draw.sample(tuned, 5):
            own = task.priced(variants([config], task.problem, H100))
            typical = MatmulTask(task.typical([config.candidate()]), H100)
            shared = {
                e.candidate: e.time_us
                for e in typical.kernels_like([config.candidate()], "default")
            }
            assert shared.keys() == {estimate.candidate for estimate in own}
            if own and typical.problem != task.problem:
                errors.append(abs(shared[own[0].candidate] / own[0].time_us - 1))
    assert len(errors) > 50 and 0 < sum(errors) / len(errors) < 0.02
