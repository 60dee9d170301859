"""One policy serves ops and users' kernels, so no mode runs what the store knows to be wrong."""

from contextlib import contextmanager

import pytest
import torch
from helpers import DEVICE, WHERE, dense_problem
from user_kernels import Judge, blocks, double, winner

import tilewright
from tilewright._core import settings
from tilewright._core.store import catalogue
from tilewright._core.store.entry import Entry
from tilewright._core.store.folder import Store
from tilewright._core.trial import Status, Trial
from tilewright._tuner.buckets import choose
from tilewright._tuner.keys import store_key
from tilewright.ops._matmul.task import MatmulTask

pytestmark = pytest.mark.private_api

CONDEMNED = pytest.mark.parametrize("status", [Status.WRONG, Status.FATAL])


@contextmanager
def in_mode(mode):
    torch.use_deterministic_algorithms(mode == "deterministic")
    try:
        with tilewright.settings(mode="tune" if mode == "deterministic" else mode):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def task_of(rows):
    return MatmulTask(dense_problem(rows, 64, 128, "fp16"), DEVICE)


def condemn(store, key, candidate, status):
    catalogue.merge(store, [Entry(key, {candidate: Trial(candidate, status, "known to fail")})])


@CONDEMNED
@pytest.mark.parametrize("mode", ["predict", "background", "deterministic", "tune"])
def test_an_op_is_never_given_a_condemned_candidate(mode, status, store, ours):
    first_pick = choose(task := task_of(64), WHERE).candidate
    condemn(store, store_key(task), first_pick, status)
    with in_mode(mode):
        assert choose(task, WHERE).candidate != first_pick
    assert Store(store).load(store_key(task)).trials[first_pick].status is status


@CONDEMNED
def test_nor_one_that_is_condemned_for_its_bucket(status, store, ours):
    with settings.overriding(varying="m"):
        first_pick = choose(task_of(50), WHERE).candidate
        condemn(store, store_key(task_of(64)), first_pick, status)
        assert choose(task_of(50), WHERE).candidate != first_pick


@CONDEMNED
@pytest.mark.parametrize("mode", ["predict", "background", "deterministic", "tune"])
def test_nor_is_a_users_kernel(mode, status, store):
    judge = Judge(score=lambda block: block)
    judge.double(judge.tuned(double, blocks(16, 32)))
    (entry,) = catalogue.entries(store)
    condemn(store, entry.key, entry.best.candidate, status)
    with in_mode(mode):
        judge.double(kernel := judge.tuned(double, blocks(16, 32)))
    assert winner(kernel) == 32
