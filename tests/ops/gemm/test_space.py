"""The rules, on every built-in card."""

import random
from dataclasses import replace

import pytest
from helpers import dense_problem

from tilewright._core.device import DEVICES, closest
from tilewright._core.launch import Target
from tilewright.ops._gemm.config import Config
from tilewright.ops._gemm.problem import Operand
from tilewright.ops._matmul.space import space
from tilewright.ops._matmul.task import MatmulTask

LARGE = dense_problem(4096, 4096, 4096, "fp16")


def members(problem, card, effort="default"):
    return space(problem, DEVICES[card], effort).members


@pytest.mark.parametrize("card", DEVICES)
def test_every_space_obeys_the_rules(card):
    rng, device = random.Random(card), DEVICES[card]
    for _ in range(25):
        m, n, k = (int(2 ** rng.uniform(0, 14)) for _ in range(3))
        problem = dense_problem(m, n, k, rng.choice(["fp16", "fp32"]), rng.choice(["nt", "tn"]))
        configs = members(problem, card)
        assert configs and len(set(configs)) == len(configs)
        assert set(configs) <= set(members(problem, card, "exhaustive"))
        for c in configs:
            assert Config.of(c.candidate()) == c
            assert min(c.block_m, c.block_n * (1 + c.swap), c.block_k) >= 16
            m, n = c.sides(problem)
            assert c.block_n <= max(2 * n, 32) and c.block_k <= max(2 * k, 16)
            assert c.block_m <= max(2 * m, 16 if c.family.name in ("pointer", "split_k") else 64)
            assert c.warps * 256 <= c.block_m * c.block_n
            assert c.smem_bytes(problem, device) <= device.smem_bytes


def test_families_by_card():
    families = {card: {c.family.name for c in members(LARGE, card)} for card in DEVICES}
    assert families["a100"] == families["t4"] == families["mi300x"] == {"pointer"}
    assert families["b200"] == {"pointer", "tma"}
    assert families["h100"] == {"pointer", "tma", "cooperative", "ping_pong", "stream_k"}


def test_t4_has_two_stages_and_no_bf16():
    assert {c.stages for c in members(LARGE, "t4", "exhaustive")} == {2}
    refused = space(dense_problem(64, 64, 64, "bf16"), DEVICES["t4"], "default")
    assert not refused.members and set(refused.rejected.values()) == {"the device has this type"}


def test_on_a_t4_cublas_is_predicted_to_win():
    ranking = MatmulTask(LARGE, DEVICES["t4"]).rank(("triton", "torch"), "default")
    assert ranking[0].candidate.backend == "torch"


def test_amd_has_its_own_knobs():
    configs = members(LARGE, "mi300x", "exhaustive")
    assert {c.matrix_instr_nonkdim for c in configs} == {16, 32}
    assert {c.kpack for c in configs} == {1, 2} and {c.stages for c in configs} == {2}
    assert all(c.warps == 1 or c.warps * 512 <= c.block_m * c.block_n for c in configs)
    assert not any(c.kpack or c.matrix_instr_nonkdim for c in members(LARGE, "a100"))


def test_8_bit_types_take_32_of_k_at_least():
    assert min(c.block_k for c in members(dense_problem(64, 64, 8, "i8"), "h100")) == 32


def test_tile_order_is_a_knob():
    assert len({c.group_m for c in members(LARGE, "h100") if c.block_m == 128}) > 1


def test_gaps_do_not_change_the_problem_but_alignment_does():
    def with_pitch(pitch):
        a = Operand.of("fp16", (1, 4096, 4096), (0, pitch, 1))
        return replace(LARGE, a=a).canonical()

    assert with_pitch(4096) == with_pitch(8192) != with_pitch(8193)
    assert with_pitch(2**20).needs_wide_index and not with_pitch(8192).needs_wide_index


@pytest.mark.parametrize(
    ("name", "arch", "expected"),
    [
        ("NVIDIA H200", 90, "H200"),
        ("NVIDIA H800", 90, "H100"),
        ("GeForce RTX 4090", 89, "RTX 4090"),
    ],
)
def test_a_real_card_borrows_the_nearest_description(name, arch, expected):
    assert closest(name, Target("cuda", arch, 32)).name == expected
