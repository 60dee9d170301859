"""A compiled graph calls our ops through sites, which skip the dispatcher and the memo."""

import sys

import pytest
import torch
from backend_passes import generating_triton
from helpers import WHERE, randn
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

import tilewright
from tilewright import ops

FP32 = torch.float32
pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("new_compiler", "ours")]


@pytest.fixture(autouse=True)
def _triton():
    with generating_triton():
        yield


def compiled(function, **options):
    return torch.compile(function, backend="tilewright", fullgraph=True, **options)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def files_entered(function, *args):
    """Names the files of ours in which a call runs Python."""
    entered = set()
    sys.setprofile(lambda frame, *_: entered.add(frame.f_code.co_filename))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return {name.rpartition("/")[2] for name in entered if "/tilewright/" in name}


def layers(x, image, weight, filters):
    hidden = functional.silu(x @ weight.T) * (x @ weight.flip(0).T)
    scaled = ops.addmm(hidden, x, weight.T, alpha=2, beta=3) + ops.addmm(
        hidden, x, weight.T, beta=0
    )
    return scaled, ops.conv2d(image, filters, padding="same", activation="relu")


def operands(rows=5):
    shapes = [(rows, 16), (rows, 8, 4, 4), (32, 16), (8, 8, 3, 3)]
    return [randn(*shape, dtype=FP32) / 2 for shape in shapes]


def reference(x, image, weight, filters):
    product = x @ weight.T
    hidden = functional.silu(product) * (x @ weight.flip(0).T)
    return 3 * hidden + 3 * product, functional.conv2d(image, filters, padding=1).relu()


@pytest.mark.parametrize("dynamic", [False, None])
@torch.no_grad()
def test_a_warm_call_meets_neither_the_dispatcher_nor_the_memo(dynamic):
    function = compiled(layers, dynamic=dynamic)
    for rows in (5, 7, 3, 7) if dynamic is None else (5, 5):
        given = operands(rows)
        assert_close(function(*given), reference(*given))
    entered = files_entered(function, *given)
    assert "sites.py" in entered and not entered & {"operators.py", "dispatch.py", "memo.py"}


def test_a_backward_graph_has_sites_and_ignores_autocast():
    x, _, weight, _ = operands()

    def gradient(function, is_autocast=False):
        loss = function(x, weight.requires_grad_()).square().sum()
        with torch.autocast(WHERE.type, enabled=is_autocast):
            return torch.autograd.grad(loss, weight)

    expected, function = gradient(functional.linear), compiled(functional.linear)
    found, codes = run_and_get_code(gradient, function)
    assert_close(found, expected)
    assert len(codes) == 2 and all("= tilewright_sites[" in code for code in codes)
    assert gradient(function, is_autocast=True)[0].dtype is FP32


@torch.no_grad()
def test_a_parameter_may_lose_its_alignment():
    layer, x = torch.nn.Linear(16, 32).to(WHERE), randn(5, 16, dtype=FP32)
    function = compiled(layer)
    assert_close(function(x), layer(x))
    layer.weight.data = randn(1 + 32 * 16, dtype=FP32)[1:].view(32, 16)
    assert_close(function(x), layer(x))


@torch.no_grad()
def test_a_site_follows_the_settings():
    function, (x, _, weight, _) = compiled(functional.linear), operands()
    function(x, weight)
    with tilewright.settings(mode="frozen"), pytest.raises(tilewright.NotTunedError):
        function(x, weight)
    misses = tilewright.stats().misses
    with tilewright.settings(mode="serve"):
        for _ in range(3):
            assert_close(function(x, weight), x @ weight.T)
    assert tilewright.stats().misses == misses + 3


@torch.no_grad()
def test_sites_in_both_branches_and_after_them():
    def branching(x, weight):
        ways = (lambda x: ops.linear(x, weight), lambda x: ops.linear(x, weight, activation="relu"))
        return ops.mm(torch.cond(x.sum() > 0, *ways, (x,)), weight)

    function, (x, _, weight, _) = compiled(branching), operands()
    assert_close(function(x.abs(), weight), x.abs() @ weight.T @ weight)
    assert_close(function(-x.abs(), weight), (-x.abs() @ weight.T).relu() @ weight)


@torch.no_grad()
def test_a_call_that_is_rewritten():
    def grouped(a, b, offs):
        return ops.grouped_mm(a, b, offs[::2])

    a, b = randn(8, 16, dtype=FP32), randn(2, 16, 8, dtype=FP32)
    offs = torch.tensor([3, 0, 8, 0], dtype=torch.int32, device=WHERE)
    function = compiled(grouped)
    for _ in range(2):
        assert_close(function(a, b, offs), torch.cat([a[:3] @ b[0], a[3:] @ b[1]]))


@pytest.mark.gpu
@torch.no_grad()
def test_reduce_overhead_captures_the_sites():
    function = compiled(layers, mode="reduce-overhead")
    for _ in range(4):
        given = operands()
        assert_close(function(*given), reference(*given))
    assert "sites.py" not in files_entered(function, *given)
