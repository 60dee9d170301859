"""A converted model is the same model to everything that wraps, saves or trains it."""

import copy
import io
import pickle
from math import prod

import pytest
import torch
import transformers
from helpers import WHERE, run_python
from torch.autograd import forward_ad
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

import tilewright
from tilewright._core.store import catalogue

pytestmark = pytest.mark.private_api

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}

RANKS = """
import copy, sys, torch, tilewright
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

def step(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    mesh = distributed.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    plain, x = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)), torch.randn(2, 3, 8)
    replicated, sharded = (tilewright.convert(copy.deepcopy(plain)) for _ in range(2))
    for module in (sharded[0], sharded):
        fully_shard(module, mesh=mesh)
    plain(x).square().mean().backward()
    for model in (nn.parallel.DistributedDataParallel(replicated), sharded):
        before = tilewright.stats().misses
        with tilewright.settings(mode="serve"):
            model(x[rank]).square().mean().backward()
        assert tilewright.stats().misses - before == 5  # two layers, and three gradients
        model.zero_grad()
        with tilewright.settings(mode="predict", backends="triton"):
            model(x[rank]).square().mean().backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            whole = ours.grad.full_tensor() if model is sharded else ours.grad
            torch.testing.assert_close(whole, theirs.grad)
    distributed.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(step, (sys.argv[1],), nprocs=2, start_method="fork")
"""


@pytest.fixture
def plain(ours):
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=1, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).to(WHERE)


def gradients(model):
    words = torch.arange(6, device=WHERE)[None]
    model(words, labels=words).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def test_state_dicts_and_tied_weights_are_as_they_were(plain):
    model = tilewright.convert(copy.deepcopy(plain))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.save(model.state_dict(), file := io.BytesIO())
    plain.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    model.load_state_dict(plain.state_dict())
    torch.testing.assert_close(gradients(model), gradients(plain))


def test_a_layer_that_missed_counts_each_call_and_takes_our_kernel_once_that_is_allowed(store):
    layer = tilewright.convert(torch.nn.Linear(16, 8).to(WHERE))
    prune.random_unstructured(layer, "weight", 0.5)  # its weight is now no parameter
    x, before = torch.randn(3, 16, device=WHERE), tilewright.stats()
    expected = torch.nn.functional.linear(x, layer.weight, layer.bias)
    with torch.no_grad():
        with tilewright.settings(mode="serve"):
            assert all(torch.equal(layer(x), expected) for _ in range(3))
        with tilewright.settings(backends="triton", effort="quick"):
            torch.testing.assert_close(layer(x), expected)
    after = tilewright.stats()
    assert (after.misses - before.misses, after.searches - before.searches) == (3, 1)


def misses_of(call, *args):
    before = tilewright.stats().misses
    call(*args)
    return tilewright.stats().misses - before


@torch.no_grad()
def test_layers_that_were_left_to_pytorch_notice_each_change(monkeypatch):
    layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3)))
    model = tilewright.convert(layers.to(WHERE, torch.half))
    x = torch.randn(3, 16, device=WHERE, dtype=torch.half)
    monkeypatch.setenv("TILEWRIGHT_MODE", "serve")
    assert [misses_of(model, x) for _ in range(3)] == [3] * 3
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x)) and misses_of(twin, x) == 3
    assert misses_of(model.double(), x.double()) == 0  # which has no kernels to miss
    assert misses_of(model.half(), x) == 3

    hidden = model[0](x)
    with tilewright.settings(mode="frozen"), pytest.raises(tilewright.NotTunedError):
        model[1](hidden)  # a block holds at once, even within a pass
    for called in (model, model[2]):
        monkeypatch.setenv("TILEWRIGHT_MODE", "serve")
        model(x)
        monkeypatch.setenv("TILEWRIGHT_MODE", "frozen")
        with pytest.raises(tilewright.NotTunedError):
            called(x)


@torch.no_grad()
def test_a_layer_that_was_left_to_pytorch_takes_our_kernel_at_a_size_that_has_one():
    layer = tilewright.convert(torch.nn.Linear(16, 8).to(WHERE, torch.half))
    tuned, missed = (torch.randn(rows, 16, device=WHERE, dtype=torch.half) for rows in (16, 40))
    with tilewright.settings(backends="triton", effort="quick"):
        layer(tuned)
        with tilewright.settings(mode="serve"):
            found = [misses_of(layer, x) for x in (missed, missed, tuned, tuned, missed)]
    assert found == [1, 1, 0, 0, 1]


@torch.no_grad()
def test_an_empty_store_misses_each_bucket_and_a_later_result_serves_a_new_size(tmp_path):
    layer = tilewright.convert(torch.nn.Linear(24, 8).to(WHERE, torch.half))
    xs = {rows: torch.randn(rows, 24, device=WHERE, dtype=torch.half) for rows in (0, 3, 5, 7, 20)}
    with tilewright.settings(mode="serve", backends="triton", effort="quick"):
        assert [misses_of(layer, xs[rows]) for rows in (3, 5, 0, 20, 5)] == [1, 1, 0, 1, 1]
        tilewright.stats(misses_to=tmp_path / "missed.jsonl")
        with tilewright.settings(mode="tune", buckets=False):
            layer(xs[7])
        assert misses_of(layer, xs[7]) == 0
    missed = (tmp_path / "missed.jsonl").read_text().replace(" ", "")
    assert all(f"[1,{bucket},24]" in missed for bucket in (16, 32))


@torch.no_grad()
@pytest.mark.usefixtures("ours")
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_layer_that_ran_our_kernel_notices_each_change(has_bias):
    def randn(*shape, skip=0):
        return torch.randn(skip + prod(shape), device=WHERE).half()[skip:].view(shape)

    def check(x):
        bias = None if layer.bias is None else layer.bias.double()
        expected = torch.nn.functional.linear(x.double(), layer.weight.double(), bias)
        for _ in range(2):
            torch.testing.assert_close(layer(x).double(), expected, atol=0.02, rtol=0.002)

    layer = tilewright.convert(torch.nn.Linear(16, 16, has_bias).to(WHERE, torch.half))
    x, own = randn(16, 16), dict(layer._parameters)
    for other in (x.view(2, 8, 16), x.T, randn(16, 16, skip=1), layer.weight.data):
        check(x)
        check(other)
    changes = [("weight", randn(*n)) for n in ((16, 16), (8, 16))[: 2 - has_bias]]
    changes += [("weight", randn(16, 16).T), ("weight", randn(16, 16, skip=1)), ("bias", None)]
    for name, tensor in (*changes, ("bias", randn(16)), ("bias", randn(16, skip=1))):
        check(x)
        setattr(layer, name, tensor if tensor is None else torch.nn.Parameter(tensor))
        check(x)
        setattr(layer, name, own[name])

    check(x)
    with torch.autocast(WHERE.type, torch.bfloat16):
        assert layer(x).dtype is torch.bfloat16
    check(x)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * 16**3
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent is not None
    with torch.enable_grad():
        assert layer(x).requires_grad


def test_gpt2s_layers_are_converted_too(ours):
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=32)
    plain = transformers.GPT2LMHeadModel(config).to(WHERE).eval()
    model = tilewright.convert(copy.deepcopy(plain))
    torch.testing.assert_close(gradients(model), gradients(plain))
    before = tilewright.stats().misses
    with tilewright.settings(mode="serve"):
        model(torch.arange(6, device=WHERE)[None])
    assert tilewright.stats().misses - before == 5


@pytest.mark.parametrize("is_converted_first", [True, False])
def test_lora_trains_and_merges(plain, is_converted_first, monkeypatch):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        options = {"target_modules": "all-linear", "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(r=4, **options))

    model = copy.deepcopy(plain)
    if is_converted_first:
        model = adapted(tilewright.convert(model))
    else:
        model = tilewright.convert(adapted(model))
    plain = adapted(plain)
    torch.testing.assert_close(gradients(model), gradients(plain))
    merged, expected = model.merge_and_unload(), plain.merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())
    monkeypatch.setenv("TILEWRIGHT_MODE", "serve")
    before = tilewright.stats().misses
    merged(torch.arange(6, device=WHERE)[None])
    assert tilewright.stats().misses - before == 8  # every layer still calls our op


def test_ddp_and_fsdp_give_the_whole_batchs_gradients(tmp_path):
    (script := tmp_path / "ranks.py").write_text(RANKS)
    variables = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = run_python(str(script), str(tmp_path), **variables)
    assert done.returncode == 0, done.stderr


@pytest.mark.usefixtures("new_compiler")
def test_settings_reach_a_compiled_backward_pass(store, tmp_path):
    layer = tilewright.convert(torch.nn.Linear(16, 8, bias=False).to(WHERE))
    compiled = torch.compile(lambda x: layer(x).view(-1), backend="tilewright")
    x = torch.randn(4, 16, device=WHERE, requires_grad=True)
    for name in ("first", "second"):  # each call has its own, though they share a graph
        with tilewright.settings(store=tmp_path / name, effort="quick"):
            result = compiled(x)
        result.sum().backward()
        assert len([*catalogue.entries(tmp_path / name)]) == 3
    torch.testing.assert_close(layer.weight.grad, 2 * x.sum(0).expand(8, 16).detach())
    assert not store.exists()
