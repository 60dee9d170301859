"""`tilewright.ops.grouped` against fp64."""

import math

import pytest
import torch
from every_config import Forced, check_configs, rounded_once
from helpers import DEVICE, WHERE, randn

import tilewright
from tilewright import ArgumentError
from tilewright._core.device import DEVICES
from tilewright._gpu.program import wait_for_binaries
from tilewright.ops import grouped
from tilewright.ops._grouped import contiguous

BF16 = torch.bfloat16
BY_ROWS = [
    f"{fused}m_grouped_bf16_gemm_{x}_contiguous_tl"
    for fused in ("", "a_fused_")
    for x in ("nt", "nn")
]
ALONG_K = [f"{x}_fused_k_grouped_bf16_gemm_tn_contiguous_tl" for x in "ab"]


@pytest.fixture(autouse=True)
def _default_alignment():
    assert grouped.get_mk_alignment_for_contiguous_layout() == 128
    yield
    grouped.set_mk_alignment_for_contiguous_layout(128)


def table(values):
    return torch.tensor(values, dtype=torch.int32, device=WHERE)


def padded_groups(sizes, alignment):
    """Each row's group, with a block of nothing but padding after the first."""
    blocks = [[g] * size + [-1] * (-size % alignment) for g, size in enumerate(sizes)]
    return table([*blocks[0], *[-1] * alignment, *(g for block in blocks[1:] for g in block)])


def by_rows(name, sizes, n, k, alignment=128):
    """The function's arguments, and what `d` should become."""
    groups = padded_groups(sizes, alignment)
    w = randn(len(sizes), n, k, dtype=BF16, scale=k**-0.5)
    if "fused" in name:
        a, rows = randn(50, k, dtype=BF16), torch.randint_like(groups, -1, 50)
        picked, tables = a[rows].double() * (rows >= 0)[:, None], (groups, rows)
    else:
        a = randn(len(groups), k, dtype=BF16).masked_fill((groups < 0)[:, None], math.nan)
        picked, tables = a.double(), groups
    expected = picked.new_zeros(len(groups), n)
    for group, weights in enumerate(w):
        expected[groups == group] = picked[groups == group] @ weights.double().T
    d = torch.full_like(expected, math.nan, dtype=BF16)
    return (a, w if "_nt_" in name else w.mT.contiguous(), d, tables), expected


def along_k(name, sizes, m, n, acc, alignment=128, dtype=BF16):
    groups = padded_groups(sizes, alignment)
    indices = torch.randint_like(groups, 50).masked_fill(groups < 0, -1)
    starts = [int((groups == g).nonzero()[0]) if size else 0 for g, size in enumerate(sizes)]
    ends = [start + size + -size % alignment for start, size in zip(starts, sizes, strict=True)]
    widths = (m, n) if name[0] == "a" else (n, m)
    source = randn(50, widths[0], dtype=BF16, scale=max(sizes) ** -0.5)
    other = randn(len(groups), widths[1], dtype=BF16).masked_fill((groups < 0)[:, None], math.nan)
    sums = [
        source[indices[groups == g]].double().T @ other[groups == g].double()
        for g in range(len(sizes))
    ]
    a, b, expected = (
        (source, other, torch.stack(sums))
        if name[0] == "a"
        else (other, source, torch.stack(sums).mT)
    )
    d = randn(len(sizes), m, n, dtype=dtype)
    return (a, b, d, (indices, table(starts), table(ends)), acc), expected + d * acc


def forced(name, arguments, device=DEVICE):
    """What the public function would run."""
    alignment = grouped.get_mk_alignment_for_contiguous_layout()
    make = contiguous.along_k if name in ALONG_K else contiguous.by_rows
    kind, op, options, *values = make(name, alignment, *arguments)
    return Forced(kind(op, options, values), device)


@pytest.mark.parametrize("backends", ["triton", "torch"])
@pytest.mark.parametrize("name", BY_ROWS)
def test_by_rows(name, backends):
    arguments, expected = by_rows(name, [5, 0, 130], 40, 72)
    with tilewright.settings(backends=backends, mode="predict"):
        assert getattr(grouped, name)(*arguments) is arguments[2]
    rounded_once(expected, BF16)(arguments[2])


@pytest.mark.parametrize("backends", ["triton", "torch"])
@pytest.mark.parametrize(("acc", "dtype"), [(False, BF16), (True, BF16), (True, torch.float32)])
@pytest.mark.parametrize("name", ALONG_K)
def test_along_k(name, acc, dtype, backends):
    arguments, expected = along_k(name, [5, 0, 130], 24, 40, acc, dtype=dtype)
    with tilewright.settings(backends=backends, mode="predict"):
        getattr(grouped, name)(*arguments)
    rounded_once(expected, dtype)(arguments[2])


@pytest.mark.parametrize("name", [BY_ROWS[0], BY_ROWS[3], *ALONG_K])
def test_tuning_finds_no_fault_and_adds_only_once(caplog, name):
    grouped.set_mk_alignment_for_contiguous_layout(32)
    sizes = [5, 40]
    arguments, expected = (
        along_k(name, sizes, 24, 16, True, 32)
        if name in ALONG_K
        else by_rows(name, sizes, 24, 16, 32)
    )
    getattr(grouped, name)(*arguments)
    rounded_once(expected, BF16)(arguments[2])
    assert "rejected" not in caplog.text


def test_a_choice_holds_only_for_its_alignment(ours):
    for alignment in (128, 16, 48):  # the same number of rows each time
        grouped.set_mk_alignment_for_contiguous_layout(alignment)
        groups = table([row // alignment % 2 for row in range(384)])
        a, b, d = (
            randn(384, 16, dtype=BF16),
            randn(2, 16, 16, dtype=BF16),
            randn(384, 16, dtype=BF16),
        )
        grouped.m_grouped_bf16_gemm_nn_contiguous_tl(a, b, d, groups)
        rounded_once((a.double()[:, None] @ b.double()[groups])[:, 0], BF16)(d)


@pytest.mark.parametrize("alignment", [16, 64, 96, 128, 256])
@pytest.mark.parametrize("card", ["a100", "h100"])
def test_the_tile_divides_the_alignment(card, alignment):
    grouped.set_mk_alignment_for_contiguous_layout(alignment)
    rows = forced(
        BY_ROWS[0], by_rows(BY_ROWS[0], [700, 900], 256, 256, alignment)[0], DEVICES[card]
    )
    sums = forced(
        ALONG_K[0], along_k(ALONG_K[0], [700, 900], 256, 256, True, alignment)[0], DEVICES[card]
    )
    assert rows.configs and all(alignment % config.block_m == 0 for config in rows.configs)
    assert sums.configs and all(alignment % config.block_k == 0 for config in sums.configs)


@pytest.mark.parametrize("name", [*BY_ROWS[::3], *ALONG_K])
def test_the_first_pick_compiles_and_fits_on_an_a100(name):
    a100, sizes = DEVICES["a100"], [2000, 2000]
    arguments, _ = (
        along_k(name, sizes, 2048, 1024, True)
        if name in ALONG_K
        else by_rows(name, sizes, 2048, 1024)
    )
    call = forced(name, arguments, a100)
    for futures in call.start_compiling(call.leaders):
        (binary,) = wait_for_binaries(futures, a100)
        assert 0 < binary.resources.smem_bytes <= 166_912


def test_indices_out_of_range_count_as_padding(ours):
    (a, b, d, (groups, rows)), expected = by_rows(BY_ROWS[2], [100, 100], 24, 16)
    rows[:3], groups[256:] = table([50, 2**31 - 1, -(2**31)]), 2
    expected[:3] = expected[256:] = 0
    rounded_once(expected, BF16)(getattr(grouped, BY_ROWS[2])(a, b, d, (groups, rows)))


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize("name", [BY_ROWS[0], ALONG_K[0]])
def test_a_call_that_needs_gradients_is_refused(name, position, ours, new_compiler):
    arguments, expected = (
        along_k(name, [5], 24, 16, False) if name in ALONG_K else by_rows(name, [5], 24, 16)
    )
    function = getattr(grouped, name)
    function(*arguments)  # so that the call is known
    arguments[position].requires_grad_()
    for call in (function, torch.compile(function, backend="aot_eager")):
        with pytest.raises(ArgumentError, match="has no derivative"):
            call(*arguments)
    with torch.no_grad():
        rounded_once(expected, BF16)(function(*arguments).detach())


def test_errors_name_what_is_wrong():
    (a, b, d, groups), _ = by_rows(BY_ROWS[0], [5, 5], 24, 16)
    (x, y, sums, (indices, starts, ends), _), _ = along_k(ALONG_K[0], [5, 5], 24, 16, False)
    rows, fused, weights = (getattr(grouped, name) for name in (BY_ROWS[0], BY_ROWS[2], ALONG_K[0]))
    for named, call in [
        ("m_indices", lambda: rows(a, b, d, groups.long())),
        ("m_indices", lambda: rows(a, b, d, groups[:128])),
        ("m_indices", lambda: rows(a[:100], b, d[:100], groups[:100])),
        ("b", lambda: rows(a, b.mT, d, groups)),
        ("d", lambda: rows(a, b, d.T, groups)),
        ("mappings", lambda: fused(a, b, d, groups)),
        ("m_row_indices", lambda: fused(a, b, d, (groups, None))),
        ("handle", lambda: weights(x, y, sums, (indices, starts), True)),
        ("k_indices", lambda: weights(x, y, sums, (indices[1:], starts, ends), True)),
        ("k_end", lambda: weights(x, y, sums, (indices, starts, ends[1:]), True)),
        ("d", lambda: weights(x, y, sums.half(), (indices, starts, ends), True)),
    ]:
        with pytest.raises(ArgumentError, match=f"_tl: `{named}`"):
            call()
    with pytest.raises(ArgumentError, match="multiple of 16"):
        grouped.set_mk_alignment_for_contiguous_layout(100)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("name", [*BY_ROWS[::3], *ALONG_K])
def test_every_config_of_the_default_space(name):
    sizes = [700, 0, 1, 129, 256]
    arguments, expected = (
        along_k(name, sizes, 520, 776, False)
        if name in ALONG_K
        else by_rows(name, sizes, 1416, 776)
    )
    right = rounded_once(expected, BF16)

    def check(d):
        result = d.clone()
        d.fill_(math.nan)
        right(result)

    check_configs([(forced(name, arguments), check)], every=True)
