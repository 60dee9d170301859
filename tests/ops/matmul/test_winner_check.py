"""The check that stands between a fast wrong kernel and the store."""

from dataclasses import replace

import pytest
import torch
from helpers import DEVICE, WHERE, dense_problem, operands

from tilewright.ops._gemm.problem import Operand
from tilewright.ops._gemm.tensors import describe
from tilewright.ops._matmul import vendor
from tilewright.ops._matmul.task import MatmulTask


def skip_the_k_tail(a, b, bias, out):
    torch.addmm(bias, a[:, :-8], b[:-8], out=out)


def forget_the_bias(a, b, bias, out):
    torch.mm(a, b, out=out)


def miss_the_last_column(a, b, bias, out):
    out[:, :-1] = torch.addmm(bias, a, b)[:, :-1]


def spoil_one_small_tile(a, b, bias, out):
    torch.addmm(bias, a, b, out=out)[160:176, 208:224] += 1


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize(
    "mistake", [skip_the_k_tail, forget_the_bias, miss_the_last_column, spoil_one_small_tile]
)
def test_a_right_result_passes_and_a_mistake_does_not(dtype, mistake):
    bias = Operand.of(dtype, (1, 300, 260), (0, 0, 1))
    harness = MatmulTask(dense_problem(300, 260, 520, dtype, bias=bias), DEVICE).harness(WHERE)
    assert harness.check(harness.bind(vendor.CUBLAS)) is None
    a, b, bias, _, out, *_ = harness.values
    assert "differ" in harness.check(lambda: mistake(a, b, bias, out))


def test_nan_in_a_borrowed_input_raises_no_alarm():
    harness = MatmulTask(dense_problem(64, 64, 64, "fp32"), DEVICE).harness(WHERE)
    harness.values[0][3, 5] = torch.nan
    assert harness.check(harness.bind(vendor.CUBLAS)) is None
    assert harness.check(lambda: None) is not None


def test_a_large_input_that_some_candidate_copies_gets_no_sample():
    """The caller's, a sample input and the copy together would pass the bound on memory."""
    a, b = (x[None] for x in operands(8, 3001, 3001))
    task = MatmulTask(dense_problem(8, 3001, 3001, "fp16"), DEVICE, {"a": a, "b": b})
    sampled_a, sampled_b, *_ = task.harness(WHERE).values
    assert sampled_b.data_ptr() == b.data_ptr() and sampled_a.data_ptr() != a.data_ptr()


def test_a_borrowed_input_with_gaps_is_read_by_its_own_strides():
    """A search plans for the problem with its gaps closed, before it runs anything."""
    a, b = (x[None] for x in operands(8, 3001, 3101))
    a, b = a[:, :, :3001].contiguous(), b[:, :3001]
    problem = replace(dense_problem(8, 3001, 3001, "fp16"), b=describe(b))
    task = MatmulTask(problem, DEVICE, {"a": a, "b": b})
    candidate = task.kernels("default")[0].candidate
    task.plan(candidate)
    harness = task.harness(WHERE)
    assert task.problem.b != problem.b and harness.values[1].data_ptr() == b.data_ptr()
    assert harness.check(harness.bind(candidate)) is None
