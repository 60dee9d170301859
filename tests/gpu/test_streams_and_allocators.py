"""A search keeps to the caller's stream, SMs and allocator. All of it needs a GPU."""

import subprocess

import pytest
import torch
from helpers import TESTS, run_python
from user_kernels import add_one, blocks, cover, script, zeros

import tilewright

pytestmark = pytest.mark.gpu

GREEN = """
from torch.cuda.green_contexts import GreenContext
from tilewright import ops
from tilewright._core import settings
from tilewright._core.store import catalogue

def time_us(a, b):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    ops.mm(a, b), start.record(), ops.mm(a, b), end.record(), end.synchronize()
    return 1e3 * start.elapsed_time(end)

# The second is shared out along K, by programs that wait for each other.
shapes = (((4096, 4096), (4096, 4096)), ((384, 16384), (1536, 16384)))
problems = [[torch.randn(s, device="cuda").half() / 8 for s in pair] for pair in shapes]
problems = [(a, b.T, (a.double() @ b.double().T).half()) for a, b in problems]
whole_us = [time_us(a, b) for a, b, _ in problems]
green = GreenContext.create(num_sms=16, device_id=0)
torch.cuda.synchronize()
if sys.argv[1] == "stream":
    torch.cuda.set_stream(green.Stream())
else:
    green.set_context()
for a, b, exact in problems * 2:
    torch.testing.assert_close(ops.mm(a, b), exact, rtol=2e-3, atol=2e-3)
assert time_us(*problems[0][:2]) > 4 * whole_us[0]
tilewright.autotune(blocks(128, 256), ["n"])(add_one)[cover(4096)](x := zeros(4096), 4096)
assert (x == 1).all()
torch.cuda.current_stream().synchronize()
if sys.argv[1] == "stream":
    torch.cuda.set_stream(torch.cuda.default_stream())
else:
    green.pop_context()
assert time_us(*problems[0][:2]) < 2 * whole_us[0]
keys = [record.key for record in catalogue.entries(settings.current().store)]
print(sum(key["device"]["sm_count"] == 16 for key in keys), len(keys))
"""


@pytest.mark.alone
@pytest.mark.parametrize("way", ["stream", "context"])
def test_a_green_context_keeps_its_work_to_its_sms(way, tmp_path):
    done = run_python(script(tmp_path, GREEN), way, TILEWRIGHT_BACKENDS="triton")
    assert done.stdout == "3 5\n", done.stderr


ALLOCATOR = """
#include <cuda_runtime_api.h>
extern "C" void* take(size_t size, int, cudaStream_t) {
  void* memory = nullptr;
  cudaMalloc(&memory, size);
  return memory;
}
extern "C" void give(void* memory, size_t, int, cudaStream_t) { cudaFree(memory); }
"""
PLUGGED = """
import sys, torch
memory = torch.cuda.memory
memory.change_current_allocator(memory.CUDAPluggableAllocator(sys.argv[1], "take", "give"))
sys.path.insert(0, sys.argv[2])
from user_kernels import *
from tilewright import ops
a, b = torch.randn(2, 256, 256, device="cuda").half() / 4
torch.testing.assert_close(ops.mm(a, b), (a.double() @ b.double()).half(), rtol=2e-3, atol=2e-3)
tuned = tilewright.autotune(blocks(16, 32), ["n"])
tuned(add_one)[cover(100)](x := zeros(100), 100)
tuned(add_through_table)[(1,)](torch.tensor([x.data_ptr()], device="cuda"), 10)
print(tilewright.explain(ops.mm, a, b).source, x.sum().item())
"""


def test_a_pluggable_allocator(tmp_path):
    (source := tmp_path / "allocator.cpp").write_text(ALLOCATOR)
    library = str(tmp_path / "allocator.so")
    subprocess.run(["nvcc", "-shared", "-Xcompiler", "-fPIC", source, "-o", library], check=True)
    done = run_python("-c", PLUGGED, library, str(TESTS))
    assert done.stdout == "stored 110.0\n" and "cannot say where" in done.stderr, done.stderr


@pytest.mark.alone
def test_a_search_does_not_wait_for_another_stream():
    kernel, other = tilewright.autotune(blocks(16, 32), ["n"])(add_one), torch.cuda.Stream()
    with torch.cuda.stream(torch.cuda.Stream()):
        kernel[cover(96)](zeros(96), 96)  # loading a kernel waits for the whole card
        with torch.cuda.stream(other):
            torch.cuda._sleep(4 * 10**9)
        kernel[cover(112)](x := zeros(112), 112)
        assert not other.query() and (x == 1).all()
    other.synchronize()


@pytest.mark.alone
def test_a_large_pool_is_copied_with_a_warning_and_not_at_all_by_its_advice(caplog):
    kernel, pool = tilewright.autotune(blocks(16, 32), ["n"])(add_one), zeros(9 * 2**28)
    kernel[cover(64)](zeros(64), 64)
    torch.cuda.reset_peak_memory_stats()
    kernel[cover(64)](pool, 64)
    with tilewright.settings(mode="predict"):
        kernel[cover(32)](pool, 32)
    assert torch.cuda.max_memory_allocated() < 1.1 * pool.nbytes and not caplog.records
    kernel[cover(16)](pool, 16)
    assert "first on a small tensor" in caplog.text and pool.sum() == 64 + 32 + 16
