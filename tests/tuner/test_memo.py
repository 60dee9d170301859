from itertools import product

import pytest
import torch
from helpers import WHERE

from tilewright import ops
from tilewright._tuner.memo import Memo
from tilewright.ops._framework import dispatch

pytestmark = pytest.mark.private_api


def test_one_key_tells_absent_and_misaligned_tensors_apart():
    memory = torch.zeros(9)
    aligned, shifted = memory[:8], memory[1:]
    calls = [*product((aligned, shifted), *[(None, aligned, shifted)] * 2)]
    memo = Memo()
    for index, tensors in enumerate(calls):
        assert memo.find("key", tensors) is None
        memo.add("key", tensors, index)
    assert [memo.find("key", tensors) for tensors in calls] == [*range(len(calls))]


def test_slices_of_ever_longer_tensors_are_found_with_a_few_checks():
    class Counted(torch.Tensor):
        def data_ptr(self):
            checks.append(1)
            return super().data_ptr()

    def last_token(length):
        return torch.empty(2, length, 8)[:, -1:].as_subclass(Counted)

    memo, checks = Memo(), []
    for length in range(1, 3001):
        memo.add("key", [last_token(length)], length)
    checks.clear()
    assert [memo.find("key", [last_token(n)]) for n in (1, 3000, 3001)] == [1, 3000, None]
    assert len(checks) == 2
    memo.forget("key")
    assert memo.find("key", [last_token(1)]) is memo.find("key", [last_token(3000)]) is None


def test_the_last_token_of_one_sequence_is_the_same_call_at_any_length(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_MODE", "predict")
    weight, counts = torch.randint(-2, 3, (24, 16), device=WHERE).float(), []
    for batch, length in ((1, 5), (1, 9), (2, 5), (2, 9)):
        x = torch.randint(-2, 3, (batch, length, 16), device=WHERE).float()[:, -1:]
        assert torch.equal(ops.linear(x, weight), x @ weight.T)
        counts.append(dispatch._memo._count)
    assert [count - counts[0] for count in counts] == [0, 0, 1, 2]


def test_a_sparse_operand_goes_to_pytorch_before_and_after_a_dense_one(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_MODE", "predict")
    a, b = torch.randint(-2, 3, (2, 16, 16), device=WHERE).float()
    for left in (a.to_sparse(), a, a.to_sparse(), a):
        assert torch.equal(ops.mm(left, b), a @ b)
