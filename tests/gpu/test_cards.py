"""What is taken for true of a card that the model was not fitted to."""

import json
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from helpers import DEVICE, WHERE, dense_problem, randn

from tilewright import explain, ops
from tilewright._core.device import DEVICES, described_by
from tilewright._core.launch import Target
from tilewright._core.model import calibration
from tilewright._gpu.probe import probe_gpu
from tilewright._tuner.op import OpSpace
from tilewright._tuner.tunable import SearchStart
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._grouped.problem import Grouped
from tilewright.ops._grouped.task import GroupedTask
from tilewright.ops._matmul.task import MatmulTask

# The capability, SMs, MHz, memory's MHz and bus width; then the data sheet's TB/s and TFLOP/s.
CARDS = {
    "NVIDIA H20": (90, 78, 1980, 2619, 6144, 4.0, 148),
    "NVIDIA H100 PCIe": (90, 114, 1755, 1593, 5120, 2.0, 756),
    "NVIDIA H100 NVL": (90, 132, 1785, 2619, 6016, 3.9, 835),
    "NVIDIA H100 80GB HBM3 MIG 3g.40gb": (90, 60, 1980, 2619, 2560, 3.35 / 2, 989 * 60 / 132),
    "NVIDIA L40S": (89, 142, 2520, 9001, 384, 0.864, 362),
    "NVIDIA A10": (86, 72, 1695, 6251, 384, 0.6, 125),
    "NVIDIA GeForce RTX 5090": (120, 170, 2407, 14001, 512, 1.792, 209.5),
}
_indices = count(100)  # what is probed is remembered by its index


@pytest.fixture
def probed(monkeypatch):
    """None of these cards is at hand, so the driver's answers are given."""

    def probe(name, capability, sms, mhz, memory_mhz, bus_width):
        card = SimpleNamespace(
            name=name,
            major=capability // 10,
            minor=capability % 10,
            warp_size=32,
            multi_processor_count=sms,
            clock_rate=1000 * mhz,
            memory_clock_rate=1000 * memory_mhz,
            memory_bus_width=bus_width,
            L2_cache_size=2**25,
            total_memory=2**34,
        )
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "get_device_properties", lambda _: card)
            patch.setattr(torch.cuda, "is_initialized", lambda: False)
            return probe_gpu(next(_indices))

    return probe


@pytest.mark.parametrize("name", CARDS)
def test_rates_come_from_the_driver_and_are_not_called_fitted(probed, name):
    *attributes, terabytes, teraflops = CARDS[name]
    card = probed(name, *attributes)
    assert card.dram_bytes_per_us / 1e6 == pytest.approx(terabytes, rel=0.03)
    # A data sheet's peak is at a lower clock than the highest.
    assert 0.98 < card.peak_flops_per_us("16-bit") / 1e6 / teraflops < 1.16
    assert "not measured" in card.constants.origin
    stored = described_by({"name": name, "arch": attributes[0], "sm_count": attributes[1]})
    assert "guess" in stored.constants.origin


@pytest.mark.parametrize(("name", "like"), [("H100 80GB HBM3", "h100"), ("H200", "h200")])
def test_the_fitted_cards_keep_their_constants(probed, name, like):
    card = probed(f"NVIDIA {name}", 90, 132, 1980, 2619, 5120)
    assert (card.constants, card.clock_mhz) == (DEVICES[like].constants, DEVICES[like].clock_mhz)


def test_a_card_that_was_not_fitted_is_searched_more_widely(probed):
    def binaries(name):
        task = MatmulTask(dense_problem(512, 4096, 4096), probed(name, 90, 132, 1980, 2619, 5120))
        ranking = task.rank(("triton",), "default")
        space = OpSpace(task, ("triton",), "default", reuses=False)
        first_candidates = space.first_batch(SearchStart("default", []))
        return len(
            {estimate.binary for estimate in ranking if estimate.candidate in first_candidates}
        )

    assert binaries("NVIDIA H800") > 1.3 * binaries("NVIDIA H100 80GB HBM3")


def test_a_calibration_keeps_the_rates_that_it_was_fitted_to(probed):
    """Those that name no rates were fitted against the nearest built-in card's."""
    card = probed("NVIDIA H100 PCIe", *CARDS["NVIDIA H100 PCIe"][:5])
    (path := calibration.path_for(card)).parent.mkdir(parents=True)
    constants = {"clock_ratio": 1.1, "dram_efficiency": 0.7, "start_us": 4.0}
    path.write_text(json.dumps({"format": 1, "device": card.name, "constants": constants}))
    for _ in range(2):
        found = calibration.constants_for(card)
        assert found.clock_ratio * card.clock_mhz == pytest.approx(1.1 * 1580)
        assert found.dram_efficiency * card.dram_bytes_per_us == pytest.approx(0.7 * 3.1e6)
        assert found.start_us == 4 and found.uncertainty == 1
        calibration.save(card, found)


@pytest.mark.parametrize(("capability", "races"), [(90, True), (103, True), (120, False)])
def test_pytorchs_grouped_kernel_races_wherever_it_has_one(capability, races):
    shapes = ((1, 512, 256), (4, 256, 128), (1, 512, 128))
    problem = Grouped(*(Operand.dense("bf16", shape) for shape in shapes))
    task = GroupedTask(problem, replace(DEVICES["b200"], target=Target("cuda", capability, 32)))
    families = {estimate.candidate.family for estimate in task.rank(("triton", "torch"), "default")}
    assert ("grouped_mm" in families) == races


@pytest.mark.parametrize("op", ["mm", "grouped_mm", "conv2d"])
def test_nvidias_variable_turns_tf32_off(op, tf32, ours, monkeypatch):
    a, b = randn(16, 16, dtype=torch.float32), randn(16, 16, dtype=torch.float32)
    arguments = {
        "mm": (a, b),
        "grouped_mm": (a, b[None], torch.tensor([16], dtype=torch.int32, device=WHERE)),
        "conv2d": (a.view(1, 16, 4, 4), b.view(16, 16, 1, 1)),
    }[op]
    assert DEVICE.has_tf32 and "tf32" in explain(op, *arguments).problem
    getattr(ops, op)(*arguments)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert "fp32" in explain(op, *arguments).problem
    exact = b.double() @ a.double() if op == "conv2d" else a.double() @ b.double()
    torch.testing.assert_close(getattr(ops, op)(*arguments).view(16, 16), exact.float())
