"""The README's recipe for a service, on tiny models of real classes."""

import json
import runpy
import shutil
import sys
from contextlib import nullcontext

import pytest
import torch
import transformers
from backend_passes import generating_no_code
from helpers import FIXTURES, TESTS, WHERE

import tilewright
from tilewright._cases.options import Options
from tilewright._workloads import files

pytestmark = pytest.mark.private_api

SIZES = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "dtype": "float32"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "head_dim": 16}
# Sequences and their length. The first of an order is compiled for its own sizes.
ORDERS = [[(1, 5), (1, 19), (2, 3)], [(1, 19), (1, 1), (1, 5)]]

# On a CPU, torch 2.11 writes C++ that does not compile for that check of transformers 5.17's mask.
COMPILING = {"backend": "tilewright", "fullgraph": True}
COMPILING |= {"options": {"assert_indirect_indexing": False}}


@pytest.fixture(autouse=True)
def _our_kernels_quickly(monkeypatch, new_compiler):
    monkeypatch.setenv("TILEWRIGHT_EFFORT", "quick")
    monkeypatch.setenv("TILEWRIGHT_BACKENDS", "triton")


def saved(config, folder):
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return model.to(WHERE).eval()


def logits_of(model, words):
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    given = {"attention_mask": torch.ones_like(words), "max_new_tokens": 2, "pad_token_id": 0}
    return torch.stack(model.generate(words, min_new_tokens=2, **given, **options).logits)


@pytest.mark.oldest_only
def test_a_bundle_serves_requests_in_any_order(command, tmp_path, monkeypatch):
    folder, bundle = tmp_path / "model", tmp_path / "tuned.jsonl"
    plain = saved(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True), folder)
    requests = {shape: torch.randint(3, 64, shape, device=WHERE) for o in ORDERS for shape in o}
    expected = {shape: logits_of(plain, words) for shape, words in requests.items()}

    status, out, error = command(f"tune {folder} --max-tokens 32 --json")
    assert status == 0 and "tilewright:" not in error, error
    assert {row["source"] for row in json.loads(out)["problems"]} == {"measured"}
    assert command(f"cache export {bundle}")[0] == 0

    monkeypatch.setenv("TILEWRIGHT_STORE", str(tmp_path / "empty"))
    monkeypatch.setenv("TILEWRIGHT_RECORD", str(tmp_path / "work.jsonl"))
    with tilewright.settings(mode="frozen", bundle=bundle):
        tilewright.warm_up()
        before, eager = tilewright.stats(), {}
        for order, generating in zip(ORDERS, (nullcontext, generating_no_code), strict=True):
            model = tilewright.from_pretrained(folder)
            with tilewright.settings(buckets=True):
                for shape in order:
                    found = logits_of(model, requests[shape])
                    assert torch.equal(eager.setdefault(shape, found), found)
                    torch.testing.assert_close(found, expected[shape], rtol=1e-4, atol=1e-5)
            torch.compiler.reset()
            model.forward = torch.compile(model.forward, **COMPILING)
            for shape in order:
                with generating():
                    found = logits_of(model, requests[shape])
                torch.testing.assert_close(found, expected[shape], rtol=1e-4, atol=1e-5)
    assert tilewright.stats() == before and not (tmp_path / "empty").exists()
    used = {
        str(item.posed).split()[0] for item, *_ in files.read_recording(tmp_path / "work.jsonl")
    }
    assert used >= {"matmul", "norm+linears", "norm+gate+silu", "gate+silu", "rotary"}


def test_with_no_bundle_a_compiled_model_is_served_by_pytorch(store):
    layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    x, before = torch.randn(5, 8, device=WHERE), tilewright.stats()
    with tilewright.settings(mode="serve"), torch.no_grad():
        found = torch.compile(layers.to(WHERE), backend="tilewright")(x)
    torch.testing.assert_close(found, layers(x))
    assert tilewright.stats().misses - before.misses == 2 and not store.exists()


@pytest.mark.oldest_only
def test_a_mixture_of_experts_is_listed_with_all_that_it_then_asks_for(tmp_path, monkeypatch):
    """Its first layer is dense, so a trace must reach past it."""
    sizes = SIZES | EXPERTS | {"dtype": "bfloat16", "mlp_only_layers": [0]}
    model = saved(transformers.Qwen3MoeConfig(**sizes), tmp_path)
    listed = files.read(tmp_path / "config.json", Options(max_tokens=40))
    experts = {item.posed.rows for item in listed if item.op == "grouped"}
    assert experts == {16, 32, 64, 128}  # 3 to 120 rows
    monkeypatch.setenv("TILEWRIGHT_RECORD", str(tmp_path / "work.jsonl"))
    with tilewright.settings(mode="predict", buckets=True), torch.no_grad(), generating_no_code():
        compiled = torch.compile(tilewright.convert(model), backend="tilewright", fullgraph=True)
        compiled(torch.randint(64, (1, 7), device=WHERE))
        model.set_experts_implementation("batched_mm")  # as `generate` may, to decode
        word = torch.randint(64, (1, 1), device=WHERE)
        torch.testing.assert_close(compiled(word).logits, model(word).logits, rtol=0.02, atol=0.01)
    asked = {item.posed for item, *_ in files.read_recording(tmp_path / "work.jsonl")}
    assert len(asked) >= 8 and asked <= {item.posed for item in listed}


def test_the_example_serves_a_quantised_checkpoint(command, tmp_path, monkeypatch, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = shutil.copytree(FIXTURES / "checkpoints" / "awq", tmp_path / "model")
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate("abcdef")}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    assert command(f"tune {folder} --max-tokens 8")[0] == 0
    assert command(f"cache export {tmp_path / 'tuned.jsonl'}")[0] == 0
    monkeypatch.setattr(sys, "argv", ["", str(folder), "b c d", "e", "--new-tokens", "2"])
    before = tilewright.stats()
    with tilewright.settings(mode="serve", bundle=tmp_path / "tuned.jsonl", store=tmp_path / "no"):
        runpy.run_path(str(TESTS.parent / "examples" / "generate.py"))
    assert f"searches={before.searches}" in (out := capsys.readouterr().out)
    assert f"misses={before.misses})" in out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("CONFIG --max-tokens 0", "from 1 to"),
        ("CONFIG --max-tokens 99999999999", "from 1 to"),
        ("CONFIG --max-tokens 16 --tokens 4", "takes no --tokens"),
        ("CONFIG --max-tokens 16 --tp 2", "--tp"),
        ("mm 8x8x8 --max-tokens 16", "for a model"),
        ("absent.json --max-tokens 16", "must be a file"),
    ],
)
def test_bad_options_get_one_line(command, options, cause):
    config = FIXTURES / "llama-3-8b-config.json"
    status, _, error = command(f"tune {options.replace('CONFIG', str(config))}")
    assert status == 2 and cause in error and error.count("\n") == 1
