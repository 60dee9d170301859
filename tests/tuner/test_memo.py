from itertools import product

import pytest
import torch
from helpers import WHERE

from tilewright import ops
from tilewright._tuner.memo import Memo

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


def test_a_sparse_operand_goes_to_pytorch_before_and_after_a_dense_one(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_MODE", "predict")
    a, b = torch.randint(-2, 3, (2, 16, 16), device=WHERE).float()
    for left in (a.to_sparse(), a, a.to_sparse(), a):
        assert torch.equal(ops.mm(left, b), a @ b)
