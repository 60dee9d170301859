"""What surrounds the rewrites: Inductor's own patterns, a rewrite that raises, the cache's key."""

import pytest
import torch
from backend_passes import OF_FUSED_ATTENTION, compiled
from helpers import WHERE, randn
from torch.nn import functional as f

import tilewright
from tilewright._compiler import backend, undo
from tilewright._compiler.fusions import fuse

FP32 = torch.float32
pytestmark = [pytest.mark.private_api, pytest.mark.usefixtures("ours", "new_compiler")]


def graphs_of(function, *shapes, dtype=FP32):
    args = [randn(*shape, dtype=dtype) for shape in shapes]
    ours, graphs = compiled(function, fullgraph=True)
    bound = 1e-3 if dtype is FP32 else 1e-2
    torch.testing.assert_close(ours(*args), function(*args), rtol=bound, atol=bound)
    return "".join(graphs)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, r: torch.add(a @ b, r, alpha=-2),
        lambda a, b, r: torch.add(r, a @ b, alpha=-2),
        lambda a, b, r: torch.add(a @ b, r[0], alpha=3),
        lambda a, b, r: torch.add(a @ b, r @ b, alpha=0.5),
        lambda a, b, r: torch.addmm(r[0], a, b, beta=2, alpha=3).sin(),
    ],
)
def test_an_alpha_is_kept(function):
    assert "tilewright" in graphs_of(function, *[(16, 16)] * 3)


@pytest.mark.parametrize(
    ("divisor", "axis", "is_fused"),
    [(8**0.5, -1, True), (1.5, -1, None), (-1.5, -1, False), (8**0.5, -2, False)],
)
@pytest.mark.parametrize("has_mask", [True, False])
def test_attention_that_is_written_out(divisor, axis, is_fused, has_mask):
    def attention(q, k, v, mask):
        scores = q @ k.mT / divisor
        return (scores + mask if has_mask else scores).softmax(axis) @ v

    graphs = graphs_of(attention, *[(2, 2, 8, 8)] * 4, dtype=OF_FUSED_ATTENTION)
    assert is_fused in (None, "scaled_dot_product" in graphs)


def test_causal_attention_under_a_transform():
    def loss(q):
        mask = torch.ones(6, 6, dtype=torch.bool, device=WHERE).tril()
        return f.scaled_dot_product_attention(q, q, q, attn_mask=mask).sin().sum()

    assert "attention" in graphs_of(torch.func.grad(loss), (1, 2, 6, 8))


def test_a_rewrite_that_raises_half_way_is_undone_with_one_warning(monkeypatch, caplog):
    def layer(x, gate, up):
        return f.silu(f.linear(x, gate)) * f.linear(x, up)

    def erase_and_raise(nodes, erase=fuse.erase_with_inputs):
        erase(nodes)
        raise KeyError("a fault of ours")

    monkeypatch.setattr(fuse, "erase_with_inputs", erase_and_raise)
    for rows in (5, 7):
        torch.compiler.reset()
        graphs = graphs_of(layer, (rows, 16), (16, 16), (16, 16))
        assert "_fused" not in graphs and graphs.count("tilewright.") == 2
    (warning,) = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert "fuse failed" in warning and "a fault of ours" in warning
    undo._failed.clear()


def test_the_caches_key_holds_each_setting_that_decides_a_graph(monkeypatch, tmp_path):
    def key(**settings):
        with tilewright.settings(**settings):
            torch.compiler.reset()
            torch.compile(torch.mm, backend="tilewright")(*randn(2, 8, 8, dtype=FP32))
        return repr(keys[-1])

    def noting(module, inputs, options, passes, identity):
        keys.append(identity)
        return module

    keys = []
    monkeypatch.setattr(backend, "compile_with_passes", noting)
    changes = [{}, {"mode": "tune"}, {"mode": "background"}, {"effort": "quick"}]
    assert len({key(**change) for change in changes}) == len(changes)
    assert key(store=tmp_path) == key()
