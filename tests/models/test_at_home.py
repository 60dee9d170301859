"""A converted or loaded model works with the tools that surround transformers."""

import copy
import json
import runpy

import pytest
import torch
from backend_passes import generating_no_code
from checkpoints import FOLDER, distance, loaded, logits_of, tiny, transformers
from helpers import TESTS, WHERE, run_python
from torch._dynamo.utils import counters

import tilewright

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
CURE = "skip_fwd_side_effects_in_bwd_under_checkpoint"
IDS = torch.arange(6)[None]


@pytest.fixture(autouse=True)
def _pytorchs_kernels(monkeypatch):
    """In `serve` mode with no bundle, each call of an op counts as a miss."""
    monkeypatch.setenv("TILEWRIGHT_MODE", "serve")


@pytest.fixture
def saved(tmp_path):
    plain = tiny("llama", **SIZES, num_hidden_layers=2)
    plain.save_pretrained(tmp_path / "model")
    return plain, tmp_path / "model"


def calls_of_ops(model):
    before = tilewright.stats().misses
    logits = logits_of(model, IDS)
    return tilewright.stats().misses - before, logits


def test_layers_that_accelerate_has_hooked_reach_our_op(saved, tmp_path):
    hooks = pytest.importorskip("accelerate.hooks")
    plain, folder = saved
    places = {"model.layers.1": "disk", "lm_head": "cpu", "model.embed_tokens": "cpu"}
    places |= dict.fromkeys(("model.layers.0", "model.norm", "model.rotary_emb"), "cpu")
    model = tilewright.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "disk")
    assert hasattr(model.model.layers[1].mlp.up_proj, "_hf_hook")
    count, logits = calls_of_ops(model)
    assert count == 15
    torch.testing.assert_close(logits, logits_of(plain, IDS))
    hooks.remove_hook_from_module(layer := model.model.layers[0], recurse=True)
    before = tilewright.stats().misses
    with torch.no_grad():
        layer.mlp(torch.ones(1, 16))
    assert tilewright.stats().misses == before + 3


@pytest.mark.parametrize("way", ["fx", "jit", "strided", "jagged"])
@pytest.mark.filterwarnings("ignore")
def test_a_converted_layer_gives_what_the_plain_one_does(way, tmp_path):
    plain = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU()).to(WHERE)
    model, x = tilewright.convert(copy.deepcopy(plain)), torch.randn(3, 8, device=WHERE)
    if way == "fx":
        found = torch.fx.symbolic_trace(model)(x)
    elif way == "jit":
        torch.jit.trace(model, x[:2]).save(tmp_path / "traced.pt")
        found = torch.jit.load(tmp_path / "traced.pt")(x)
    else:
        nested = torch.nested.nested_tensor([x[:1], x[1:]], layout=getattr(torch, way))
        found = torch.cat(model(nested).unbind())
    torch.testing.assert_close(found, plain(x))


def with_adapter(model, folder, base):
    peft = pytest.importorskip("peft")
    targets = ["q_proj", "v_proj", "down_proj"]
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    )
    adapted.peft_config["default"].base_model_name_or_path = str(base)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def test_an_adapters_folder_gives_the_adapted_model(saved, tmp_path):
    plain, folder = saved
    expected = logits_of(with_adapter(plain, tmp_path / "lora", folder), IDS)
    count, logits = calls_of_ops(tilewright.from_pretrained(tmp_path / "lora"))
    torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-4)
    assert count == 15 + 2 * 6


@pytest.mark.parametrize("name", ["awq", "w8a16"])
def test_an_adapter_on_a_quantised_model(name, tmp_path):
    """The reference has the weights that the quantised layers are seen to multiply by."""
    peft = pytest.importorskip("peft")
    model = loaded(name)
    config = copy.deepcopy(model.config)
    del config.quantization_config
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for path, parameter in plain.named_parameters():
            layer = model.get_submodule(path.rpartition(".")[0])
            if path.endswith("_proj.weight"):
                ones = torch.eye(layer.in_features, dtype=model.dtype, device=WHERE)
                parameter.copy_((layer(ones) - layer(0 * ones)).T)
            else:
                parameter.copy_(model.get_parameter(path))
    without = logits_of(plain, IDS)
    expected = logits_of(with_adapter(plain, tmp_path, FOLDER / name), IDS)
    assert distance(without, expected) > 0.1
    adapted = peft.PeftModel.from_pretrained(model, tmp_path)
    for each in (adapted, loaded(name, tmp_path)):
        assert distance(logits_of(each, IDS), expected) < 0.02
    with pytest.raises(AttributeError, match="cannot be merged"):
        adapted.merge_and_unload()


@pytest.mark.parametrize(
    ("text", "complaint"), [("{", "not JSON"), (json.dumps({"r": 4}), "names no model")]
)
def test_a_faulty_adapter_is_named(text, complaint, tmp_path):
    (tmp_path / "adapter_config.json").write_text(text)
    with pytest.raises(tilewright.ArgumentError, match=f"adapter_config.json.*{complaint}"):
        tilewright.from_pretrained(tmp_path)


def test_tune_takes_a_name_on_the_hub(tmp_path):
    """The name is found in the Hub's own cache."""
    cached, commit = tmp_path / "models--some--model", "0" * 40
    transformers.LlamaConfig(**SIZES).save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    variables = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1", "TILEWRIGHT_MODE": "predict"}
    done = run_python("-m", "tilewright", "tune", "some/model", "--json", **variables)
    assert done.returncode == 0 and "down" in done.stdout, done.stderr


def test_tune_knows_a_config_of_diffusers(command, tmp_path):
    (file := tmp_path / "config.json").write_text(
        json.dumps({"_class_name": "AutoencoderKL", "_diffusers_version": "0.20.0"})
    )
    for options in ("", "--max-tokens 64"):
        status, _, error = command(f"tune {file} {options}")
        assert status and "diffusers" in error and "--record" in error


@pytest.mark.usefixtures("new_compiler")
def test_the_trainer_example(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setattr("sys.argv", ["trainer.py", str(tmp_path)])
    counters.clear()
    graphs = tilewright.summary().replaced["graphs, compiled by the backend"]
    with generating_no_code(), torch._dynamo.config.patch({CURE: False}):  # which it puts back
        trainer = runpy.run_path(str(TESTS.parent / "examples" / "trainer.py"))["trainer"]
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    assert losses[-1] < 0.8 * losses[0]
    assert tilewright.summary().replaced["graphs, compiled by the backend"] > graphs
    assert CURE not in str(tilewright.summary())
