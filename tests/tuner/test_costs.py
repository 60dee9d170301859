"""The timer, and what tuning may cost. These need the GPU to themselves."""

import time
from functools import partial

import pytest
import torch
from helpers import DEVICE, WHERE, operands, run_python

from tilewright import ops
from tilewright._core.trial import typical
from tilewright._gpu.race import race
from tilewright._gpu.timer import GpuTimer

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
MIB = 2**20


@pytest.mark.smoke
@pytest.mark.parametrize("size", [256, 2048])
def test_a_kernel_ties_with_itself(size):
    run = partial(torch.mm, *operands(size, size, size))
    first, second = race({"first": run, "second": run}, WHERE).values()
    assert first == pytest.approx(second, rel=0.02)


@pytest.mark.smoke
def test_host_time_is_left_out():
    prompt = partial(torch.mm, *operands(1024, 1024, 1024))

    def tardy():
        time.sleep(0.002)
        prompt()

    times = race({"prompt": prompt, "tardy": tardy}, WHERE)
    assert times["tardy"] == pytest.approx(times["prompt"], rel=0.2)


@pytest.mark.smoke
def test_l2_is_cold():
    """The second of two runs finds its operands in L2, so a pair takes well under twice one."""
    once = partial(torch.mm, *operands(16, 4096, DEVICE.l2_bytes // 4 // 8192))
    once()
    runs = [lambda: None, once, lambda: (once(), once())]
    nothing, cold, pair = map(typical, GpuTimer(DEVICE, WHERE).sample(runs, 40))
    assert pair - cold < 0.95 * (cold - nothing)


@pytest.mark.parametrize("shape", [(8192, 8192, 8192), (4096, 768, 50257), (64, 64, 2**20)])
def test_tuning_memory_is_bounded_and_returned(shape):
    a, b = operands(*shape)
    torch.mm(a[:8], b[:, :8])  # cuBLAS keeps a workspace
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = ops.mm(a, b)
    assert (
        torch.cuda.max_memory_allocated() - before
        <= a.nbytes + b.nbytes + result.nbytes + 256 * MIB
    )
    assert torch.cuda.memory_allocated() - before <= result.nbytes + 2 * MIB


def test_with_no_memory_to_tune_in_the_call_still_succeeds(store):
    """In a new process, since the gaps that earlier tests leave in reserved memory may suffice."""
    script = """
import torch, tilewright
a, b = (torch.randn(4096, 4160, dtype=torch.float16, device="cuda") for _ in "ab")
allowed = torch.cuda.memory_reserved() + 60 * 2**20
torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
result = tilewright.ops.mm(a, b.T)
torch.cuda.set_per_process_memory_fraction(1.0)
torch.testing.assert_close(result.double(), a.double() @ b.double().T, rtol=2e-3, atol=0.02)
"""
    done = run_python("-c", script, TILEWRIGHT_BACKENDS="triton")
    assert done.returncode == 0, done.stderr
    assert "too little free memory" in done.stderr and not list(store.glob("*.json"))


@pytest.mark.parametrize(("mode", "most"), [("predict", 1), ("tune", 12)])
@pytest.mark.parametrize("shape", [(512, 4096, 4096), (300, 1001, 1001)])
def test_a_cold_shape_compiles_few_kernels(mode, most, shape, tmp_path):
    """An unaligned problem's copies are kernels too, which even a prediction needs."""
    m, n, k = shape
    script = f"""
import torch, tilewright
a, b = torch.randn({m}, {k}).cuda().half(), torch.randn({n}, {k}).cuda().half()
tilewright.ops.mm(a, b.T)
"""
    done = run_python("-c", script, TILEWRIGHT_MODE=mode, TRITON_CACHE_DIR=str(tmp_path / "cache"))
    assert done.returncode == 0, done.stderr
    names = [path.stem for path in (tmp_path / "cache").rglob("*.cubin")]
    counted = [name for name in names if mode == "tune" or name != "matmul_pack"]
    assert 1 <= len(counted) <= most
