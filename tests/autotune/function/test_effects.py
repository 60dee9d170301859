"""`tune` compares all that a function returns or writes, and leaves the program as it found it."""

import copy
import gc
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from helpers import WHERE, run_python
from torch import nn
from user_kernels import add_one, double, ramp, script, warnings, zeros

from tilewright import ArgumentError, tune

pytestmark = pytest.mark.private_api

N = 128
# The second is far quicker, and does an eighth of the work.
WHOLE_AND_PART = [{"programs": 8, "repeats": 4}, {"programs": 1, "repeats": 1}]
SIZES = [{"BLOCK": block} for block in (64, 128)]


def doubled(x, config, out=None):
    out = torch.empty_like(x) if out is None else out
    for _ in range(config["repeats"]):
        double[(config["programs"],)](x, out, N, BLOCK=16)
    return out


@dataclass(slots=True)
class Output:
    value: torch.Tensor


FORMS = {
    "a dataclass": lambda x, given, config: Output(doubled(x, config)),
    "an object": lambda x, given, config: [SimpleNamespace(inner={"y": doubled(x, config)})],
    "an array": lambda x, given, config: doubled(x, config).cpu().numpy(),
    "a number": lambda x, given, config: doubled(x, config, 0 * x).sum().item(),
    "in place, and 0": lambda x, given, config: (doubled(x, config, given), 0)[1],
    "in place, and another tensor": lambda x, given, config: (doubled(x, config, given), x)[1],
    "by an operator": lambda x, given, config: given.__setitem__(..., doubled(x, config, 0 * x)),
}


@pytest.mark.alone
@pytest.mark.parametrize("form", FORMS)
def test_a_config_that_does_part_of_the_work_loses(form):
    x, given = ramp(N), zeros(N)
    configs = [*WHOLE_AND_PART, {"programs": 9, "repeats": 4}]
    result = tune(lambda config: FORMS[form](x, given, config), configs)
    assert result.trials[1].status == "wrong" and not given.any()


@pytest.mark.alone
def test_so_does_one_whose_only_result_is_a_gradient():
    x, weight = ramp(N), zeros(N, requires_grad=True)
    configs = [*WHOLE_AND_PART, {"programs": 9, "repeats": 4}]
    result = tune(lambda config: weight.backward(doubled(x, config, 0 * x)), configs)
    assert result.trials[1].status == "wrong" and weight.grad is None


@pytest.mark.parametrize("status", [None, 0, "done"])
def test_a_function_that_leaves_nothing_to_compare_is_refused(status):
    x = ramp(N)

    def work(config):
        doubled(x, config)
        return status

    with pytest.raises(ArgumentError, match="work returns no tensor and writes none"):
        tune(work, WHOLE_AND_PART)
    assert tune(work, WHOLE_AND_PART, verify=False).best is WHOLE_AND_PART[1]


def test_a_workspace_that_the_function_makes_is_not_compared(caplog):
    x, kept = ramp(N), {}

    def work(config):
        if not kept:
            kept["space"] = zeros(N)
        doubled(x, config, kept["space"])
        return 2 * x

    assert tune(work, WHOLE_AND_PART).best is WHOLE_AND_PART[1] and not warnings(caplog)


def state_of(model, optimiser):
    gradients = [parameter.grad for parameter in model.parameters()]
    return copy.deepcopy((model.state_dict(), gradients, optimiser.state_dict()["state"]))


@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize("clears", ["first", "last", "never"])
def test_a_training_step_leaves_no_trace(earlier_steps, clears):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).to(WHERE)
    model.unused = nn.Parameter(zeros(1))
    optimiser = torch.optim.Adam(model.parameters(), foreach=clears == "never")
    x, generator = zeros(N), torch.Generator(WHERE).manual_seed(1)

    def step(config):
        if clears == "first":
            model.zero_grad()
        add_one[(triton.cdiv(N, config["BLOCK"]),)](x, N, **config)
        noise = torch.rand(N, device=WHERE, generator=generator)
        model((x + noise).view(-1, 8)).square().sum().backward()
        optimiser.step()
        if clears == "last":
            optimiser.zero_grad()

    for _ in range(earlier_steps):
        step(SIZES[0])
        model.unused.grad = ramp(1)
    pending = model[0](x.view(-1, 8).clone().requires_grad_()).sum()
    before, random = state_of(model, optimiser), generator.get_state()
    result = tune(step, SIZES)
    torch.testing.assert_close(state_of(model, optimiser), before, rtol=0, atol=0)
    assert torch.equal(generator.get_state(), random) and result.source == "measured"
    pending.backward()  # autograd has not seen the weights change


def test_gradients_that_are_older_than_a_gc_freeze_are_kept():
    x, weight = ramp(N), zeros(N, requires_grad=True)
    weight.grad = gradient = ramp(N)
    gc.freeze()
    try:
        tune(lambda config: weight.backward(doubled(x, config, 0 * x)), WHOLE_AND_PART)
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
    assert weight.grad is gradient and torch.equal(gradient, ramp(N))


def test_a_write_through_from_numpy_is_undone_and_compared():
    array, x = np.zeros(N, np.float32), ramp(N)

    def work(config):
        torch.from_numpy(np.ones(config["programs"])).mul_(2)  # an array of the call's own
        torch.from_numpy(array).add_(doubled(x, config, 0 * x).cpu())

    result = tune(work, WHOLE_AND_PART)
    assert result.best is WHOLE_AND_PART[0] and not array.any()


@pytest.mark.usefixtures("new_compiler")
def test_what_compiled_code_writes_is_undone():
    state, square, x = zeros(N), torch.eye(8, device=WHERE), ramp(N)

    @torch.compile
    def accumulate(state, y):
        state.add_((y.view(-1, 8) @ square).view(-1))

    result = tune(lambda config: accumulate(state, doubled(x, config, 0 * x)), WHOLE_AND_PART)
    assert result.best is WHOLE_AND_PART[0] and not state.any()


def test_a_buffer_that_is_filled_once_stays_filled():
    x, table, filled = ramp(N), zeros(N), []

    def work(config):
        if not filled:
            filled.append(doubled(x, WHOLE_AND_PART[0], table))
        return doubled(table, {"programs": 8, "repeats": config["repeats"]})

    tune(work, WHOLE_AND_PART, verify=lambda: 4 * x)
    assert torch.equal(table, 2 * x)


def test_a_function_that_moves_on_in_each_call_is_not_timed(caplog):
    rows, calls = zeros(64, N), []

    def work(config):
        calls.append(config)
        add_one[(1,)](rows[len(calls)], 64, **config)

    assert tune(work, SIZES).source == "predicted" and not rows.any()
    assert "another part of a tensor in each call" in warnings(caplog)[0]


CACHED_TABLES = """
from collections import Counter

x, tables, finished, cuts = ramp(256), {}, set(), Counter()

def table_for(block):
    if block not in tables:
        table = tables[block] = torch.empty_like(x)
        double[(256 // block,)](x, table, 256, BLOCK=block)
        add_one[(256 // block,)](table, 256, BLOCK=block)
        finished.add(block)
    return tables[block]

def work(config):
    table, out = table_for(config["BLOCK"]), torch.empty_like(x)
    try:
        double[(256 // config["BLOCK"],)](table, out, 256, **config)
    except BaseException:
        cuts[config["BLOCK"]] += 1
        raise
    return out

configs = [{"BLOCK": block, "num_warps": warps} for block in (64, 128, 256) for warps in (1, 2)]
tilewright.tune(work, configs, verify=x.is_cuda and (lambda: 4 * x + 2))
assert finished == {64, 128, 256} and cuts, (finished, cuts)
assert not x.is_cuda or all(torch.equal(table, 2 * x + 1) for table in tables.values())
"""


@pytest.mark.oldest_only
def test_no_call_is_cut_short_while_it_fills_a_cached_table(tmp_path):
    path = script(tmp_path, CACHED_TABLES, compiles=True)
    done = run_python(path, TRITON_CACHE_DIR=str(tmp_path / "triton"))
    assert done.returncode == 0, done.stderr
