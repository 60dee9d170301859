"""`grouped_mm` against fp64."""

import math
import random
from itertools import accumulate

import pytest
import torch
from every_config import Forced, check_configs, rounded_once
from helpers import DTYPES, WHERE, randn

import tilewright
from tilewright import ArgumentError, ops
from tilewright.ops._gemm.plan import OUT

pytestmark = pytest.mark.private_api

BF16 = torch.bfloat16


def offsets(sizes):
    return torch.tensor([*accumulate(sizes)], dtype=torch.int32, device=WHERE)


def arguments(split, sizes, n, k, spare=0, dtype=BF16):
    """`spare` rows of NaN lie past the last group. Returns a, b, offs and the product."""
    total, groups = sum(sizes), len(sizes)
    x = randn(total + spare, k, dtype=dtype)
    x[total:] = math.nan
    parts = x[:total].double().split(sizes)
    if split == "along k":
        y = randn(total + spare, n, dtype=dtype, scale=max(*sizes, 1) ** -0.5)
        y[total:] = math.nan
        pairs = zip(y[:total].double().split(sizes), parts, strict=True)
        return y.T, x, offsets(sizes), torch.stack([left.T @ right for left, right in pairs])
    w = randn(groups, n, k, dtype=dtype, scale=k**-0.5).mT
    w = w if split == "rows nt" else w.contiguous()
    products = [part @ weights.double() for part, weights in zip(parts, w, strict=True)]
    return x, w, offsets(sizes), torch.cat([*products, x.new_zeros(spare, n).double()])


def case(*args, **kwargs):
    *inputs, product = arguments(*args, **kwargs)
    return Forced.of(ops.grouped_mm, *inputs), rounded_once(product, inputs[0].dtype)


def leave_nan_in_the_allocator(like):
    torch.full_like(like, math.nan, dtype=BF16)


SPLITS = ["rows nt", "rows nn", "along k"]


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("sizes", [[0, 5, 0, 128, 0], [0, 0, 0], [300, 1, 65]], ids=str)
def test_empty_groups_and_spare_rows_give_zeros(split, sizes):
    check_configs([case(split, sizes, 72, 40, spare=70)])
    *inputs, product = arguments(split, sizes, 72, 40, spare=70)
    leave_nan_in_the_allocator(product)
    with tilewright.settings(backends="torch"):
        rounded_once(product, BF16)(ops.grouped_mm(*inputs))


@pytest.mark.parametrize("seed", range(9))
def test_random_problems(ours, seed):
    draw = random.Random(seed)
    sizes = [draw.choice([0, 1, 16, 37, 130]) for _ in range(draw.randint(1, 6))]
    n, k, dtype = draw.choice([1, 24, 67]), draw.choice([1, 33, 72]), DTYPES[seed // 3]
    *inputs, product = arguments(SPLITS[seed % 3], sizes, n, k, draw.choice([0, 3]), dtype)
    result = ops.grouped_mm(*inputs)
    assert result.dtype is dtype
    rounded_once(product, dtype)(result)


@pytest.mark.parametrize("split", SPLITS)
def test_operands_that_wide_loads_cannot_read_are_copied(split):
    a, b, offs, product = arguments(split, [7, 0, 250], 264, 136 if split == "along k" else 131)
    if split == "along k":
        a, b = a.contiguous(), b.T.contiguous().T
    forced = Forced.of(ops.grouped_mm, a, b, offs)
    copying = {config.family.name: config for config in forced.configs if config.pack_a}
    assert copying
    for config in copying.values():
        rounded_once(product, BF16)(forced.run(config))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    "offs", [[90, 20, 60], [-5, 2**31 - 1, 40], [-(2**31), 64, 10**6]], ids=str
)
def test_bad_offsets_reach_nothing_outside_the_tensors(split, offs):
    """Each tensor lies between margins: NaN that must not be read, or ones not to be written."""
    a, b, _, product = arguments(split, [32, 32, 32], 72, 40)
    margin = 2**14

    def framed(tensor, filler):
        frame = tensor.new_full((tensor.numel() + 2 * margin,), filler)
        return frame, frame.as_strided(tensor.shape, tensor.stride(), margin).copy_(tensor)

    (_, a), (_, b), (frame, out) = (
        framed(a, math.nan),
        framed(b, math.nan),
        framed(product.to(BF16), 1),
    )
    forced = Forced.of(ops.grouped_mm, a, b, torch.tensor(offs, dtype=torch.int32, device=WHERE))
    with tilewright.settings(backends="torch"):
        assert ops.grouped_mm(a, b, forced.call.tensors["offs"]).isfinite().all()
    forced.call.values = (*forced.call.values[:4], out, *forced.call.values[5:])
    for config in forced.leaders:
        out.fill_(math.nan)
        assert forced.run(config).isfinite().all()
        assert (frame[:margin] == 1).all() and (frame[-margin:] == 1).all()


@pytest.mark.parametrize("split", SPLITS)
def test_one_search_serves_every_routing(store, caplog, split):
    for sizes in ([20, 20, 20], [0, 59, 1]):
        *inputs, product = arguments(split, sizes, 24, 32)
        rounded_once(product, BF16)(ops.grouped_mm(*inputs))
    assert len(list(store.glob("*.json"))) == 1
    assert "rejected" not in caplog.text


@pytest.mark.parametrize("split", SPLITS)
def test_gradients(ours, split):
    a, b, offs, product = arguments(split, [9, 0, 30], 24, 16, dtype=torch.float32)
    a, b, weight = a.requires_grad_(), b.requires_grad_(), torch.randn_like(product)
    spans = [slice(0, 9), slice(9, 9), slice(9, 39)]
    if split == "along k":
        plain = torch.stack([a[:, span].double() @ b[span].double() for span in spans])
    else:
        plain = torch.cat([a[span].double() @ w.double() for span, w in zip(spans, b, strict=True)])
    expected = torch.autograd.grad(plain, (a, b), weight)
    actual = torch.autograd.grad(ops.grouped_mm(a, b, offs), (a, b), weight.float())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_empty_sizes(ours):
    assert ops.grouped_mm(randn(0, 8), randn(2, 8, 4), offsets([0, 0])).shape == (0, 4)
    assert ops.grouped_mm(randn(4, 8), randn(8, 4), offsets([])).shape == (0, 4, 4)
    assert not ops.grouped_mm(randn(4, 0), randn(0, 4), offsets([0, 0])).any()
    assert not ops.grouped_mm(randn(4, 8), randn(0, 8, 4), offsets([])).any()


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("a", lambda: {"a": randn(2, 8, 16)}),
        ("b", lambda: {"b": randn(2, 8, 4)}),
        ("b", lambda: {"b": randn(2, 16, 4, dtype=BF16)}),
        ("offs", lambda: {"offs": offsets([4, 4]).long()}),
        ("offs", lambda: {"offs": offsets([4, 2, 2])}),
        ("offs", lambda: {"offs": offsets([4, 4])[None]}),
        ("offs", lambda: {"offs": offsets([4, 4]).to("meta")}),
        ("offs", lambda: {"offs": [4, 8]}),
        ("offs", lambda: {"offs": None}),
    ],
)
def test_an_error_names_what_is_wrong(named, change):
    good = {"a": randn(8, 16), "b": randn(2, 16, 4), "offs": offsets([4, 4])}
    with pytest.raises(ArgumentError, match=f"grouped_mm: `{named}`"):
        ops.grouped_mm(**good | change())


@pytest.mark.gpu
@pytest.mark.parametrize("backends", ["triton", "torch"])
@pytest.mark.parametrize("split", SPLITS)
def test_a_graph_replays_with_new_routing(split, backends):
    *inputs, _ = arguments(split, [100, 100, 100], 136, 264)
    graph = torch.cuda.CUDAGraph()
    with tilewright.settings(backends=backends):
        ops.grouped_mm(*inputs)
        with torch.cuda.graph(graph):
            result = ops.grouped_mm(*inputs)
    *others, product = arguments(split, [3, 0, 290], 136, 264, spare=7)
    for tensor, other in zip(inputs, others, strict=True):
        tensor.copy_(other)
    graph.replay()
    rounded_once(product, BF16)(result)


@pytest.mark.gpu
def test_experts_past_2_to_the_31():
    x, y, offs = (
        randn(260, 4096, dtype=BF16, scale=1 / 64),
        randn(260, 4096, dtype=BF16),
        offsets([2] * 130),
    )
    w = torch.empty(130, 4096, 4096, dtype=BF16, device=WHERE).normal_()

    def check_rows(result):
        rounded_once(x[-2:].double() @ w[-1].double(), BF16)(result[-2:])

    def check_gradient(result):
        rounded_once(x[-2:].T.double() @ y[-2:].double(), BF16)(result[-1])

    check_configs([(Forced.of(ops.grouped_mm, x, w, offs), check_rows)])
    check_configs([(Forced.of(ops.grouped_mm, x.T, y, offs), check_gradient)])


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("split", SPLITS)
def test_tensors_with_no_memory_on_either_side(split):
    def alone(tensor):
        """At the start of an allocation whose neighbours have been given back."""
        blocks = [torch.empty(2**24, dtype=tensor.dtype, device=WHERE) for _ in range(3)]
        blocks.sort(key=torch.Tensor.data_ptr)
        neighbours.extend(blocks[::2])
        return blocks[1].as_strided(tensor.shape, tensor.stride()).copy_(tensor)

    for sizes, n, k in (([3, 0, 700, 129], 520, 264), ([3, 9], 72, 4104)):
        *inputs, offs, product = arguments(split, sizes, n, k)
        torch.cuda.empty_cache()
        neighbours = []
        forced = Forced.of(ops.grouped_mm, *map(alone, inputs), offs)
        out, values = alone(torch.empty_like(product, dtype=BF16)), forced.call.values
        forced.call.values = (*values[:OUT], out, *values[OUT + 1 :])
        neighbours.clear()
        torch.cuda.empty_cache()
        check_configs([(forced, rounded_once(product, BF16))])


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("split", SPLITS)
def test_every_config_of_the_default_space(split):
    dtype = torch.float16 if split == "rows nn" else BF16
    many = [0, 1500, 63, 0, 0, 257, 129, 900, 1, 640, 0]
    cases = [
        case(split, many, 1416, 776, 70, dtype),
        case(split, [5, 0, 9, 1, 33, 0, 2], 264, 1160, 3, dtype),
    ]
    check_configs(cases, every=True)
