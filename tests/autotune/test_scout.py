"""A layer's later kernels compile during its first search."""

import json

import pytest
from helpers import TESTS, run_python

pytestmark = pytest.mark.private_api

FIRST = "double double"
FORWARD = "add_one add_one double double"
BOTH = "add_one add_one add_one atomic_sum atomic_sum double double scale scale"


@pytest.fixture
def run(tmp_path):
    def run(body):
        path = [str(TESTS), str(TESTS / "autotune")]
        header = f"import json, sys; sys.path[:0] = {path}; from scouted_layer import *\n"
        done = run_python("-c", header + body, TRITON_CACHE_DIR=str(tmp_path / "triton"))
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def test_what_the_step_will_launch_is_compiled_ahead_and_once(run):
    whole, compiles, without_gradients, checkpointed = run("""
print(json.dumps(step(torch.float)))
print(tilewright.stats().compiles)
with torch.no_grad():
    print(json.dumps(step(torch.half)))
from torch.utils.checkpoint import checkpoint
x = ramp(N).double().requires_grad_()
checkpoint(Layer.apply, x, None, lambda *_: None, use_reentrant=False)
print(json.dumps(" ".join(ahead[-1])))
""")
    assert whole == [BOTH, BOTH] and compiles == len(BOTH.split())
    assert without_gradients == [FORWARD]
    assert checkpointed == BOTH


@pytest.mark.oldest_only
def test_a_dry_run_ends_where_it_needs_data_and_can_be_switched_off(run):
    needs_data, switched_off, message = run("""
print(json.dumps(step(torch.float, extra=lambda x, _: int(x.max()))))
os.environ["TILEWRIGHT_LOOK_AHEAD"] = "0"
print(json.dumps(step(torch.half)))
os.environ["TILEWRIGHT_LOOK_AHEAD"] = "never"
try:
    step(torch.double)
except ValueError as error:
    print(json.dumps(str(error)))
""")
    assert needs_data == [FIRST, BOTH]  # the backward pass has a scout of its own
    assert switched_off == [FIRST, f"{FORWARD} scale scale"]
    assert "TILEWRIGHT_LOOK_AHEAD must be one of" in message


@pytest.mark.oldest_only
def test_the_layers_side_effects_happen_once(run, tmp_path):
    printed = run(f"""
from functools import cache
calls, log, workspace = [], open({str(tmp_path / "log")!r}, "a"), cache(zeros)

def extra(x, _):
    calls.append(workspace(4).sum())
    print('"printed"', flush=True)
    print("written", file=log, flush=True)
    try:
        torch.save(x, {str(tmp_path)!r} + f"/{{os.getpid()}}.pt")
    except Exception:
        pass

print(json.dumps([step(torch.float, extra=extra)[0], [call.item() for call in calls]]))
""")
    assert printed == ["printed", [BOTH, [0]]]
    assert (tmp_path / "log").read_text() == "written\n"
    assert len(list(tmp_path.glob("*.pt"))) == 1


@pytest.mark.oldest_only
def test_large_state_on_the_host_is_updated_once_and_not_copied(run):
    (found,) = run("""
state = torch.zeros(2**25, dtype=torch.uint8)

def extra(x, _):
    assert (state.add_(1).untyped_storage().device.type == "meta") == SCOUT.is_dry_run

print(json.dumps([step(torch.float, extra=extra)[0], state.max().item()]))
""")
    assert found == [BOTH, 1]


def test_offsets_keep_their_values_and_the_card_can_be_asked_about(run):
    (ahead,) = run("""
def size(x, offsets):
    assert triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"]
    if x.is_cuda:
        assert torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
        assert not torch.cuda.is_current_stream_capturing()
        return int((offsets.diff() + torch.zeros(2, device=offsets.device)).sum())
    return offsets.tolist()[-1]

print(json.dumps(step(torch.float, torch.tensor([0, 5, N]).to(zeros(1).device), size)[0]))
""")
    assert ahead == BOTH
