"""`from_pretrained`, on checkpoints and logits from each format's own library.

`scripts/quantised_checkpoints.py` made them.
"""

import copy
import json
import shutil

import pytest
import torch
from backend_passes import compiled
from checkpoints import (
    FOLDER,
    NAMES,
    SIXTEEN_BIT,
    error_of,
    loaded,
    safetensors,
    tolerance,
    transformers,
)
from helpers import WHERE

import tilewright
from tilewright import ArgumentError
from tilewright._compiler.listing import tasks_of

pytestmark = pytest.mark.private_api


def changed(folder, name, change):
    config = json.loads((FOLDER / name / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.oldest_only
def test_our_kernels_give_the_librarys_logits(ours, name):
    model = loaded(name)
    assert error_of(model, name) < tolerance(name)
    assert not any(type(module) is torch.nn.Linear for module in model.modules())
    layer = model.model.layers[0].mlp
    assert {t.dtype for t in large(layer)} in ({torch.int8}, {torch.int16}, {torch.float8_e4m3fn})


def large(module):
    return [t for t in module.state_dict().values() if t.numel() >= 2048]


@pytest.mark.parametrize("name", ["gptq-activation-order", "awq-experts", "block-fp8", "w8a8-int8"])
def test_it_is_one_graph(ours, name, new_compiler):
    backend = "tilewright" if WHERE.type == "cuda" or name.startswith("gptq") else "aot_eager"
    compiled = torch.compile(loaded(name), backend=backend, fullgraph=True)
    assert error_of(compiled, name) < tolerance(name)


@pytest.mark.oldest_only
@pytest.mark.parametrize("name", ["awq", "gptq-activation-order", "gptq-8-bit-v2"])
def test_layers_that_share_an_input_become_one_launch(ours, name, new_compiler):
    model, ids = loaded(name), torch.zeros(1, 3, dtype=torch.long, device=WHERE)
    with torch.no_grad():
        tasks = tasks_of(model, input_ids=ids, use_cache=False)
    # Q, K and V; the output; gate and up; down.
    assert [task.problem.n for task in tasks if task.op == "mixed"] == [128, 64, 256, 64]
    attention = copy.deepcopy(model).to("meta").model.layers[0].self_attn
    assert len({id(layer.joined.values) for layer in (attention.q_proj, attention.v_proj)}) == 1


def test_a_decoding_step_has_its_gate_and_its_norm_folded_in(new_compiler):
    """The store that it leaves must serve the same graph."""
    model = tilewright.from_pretrained(FOLDER / "awq", dtype=torch.bfloat16).to(WHERE)
    ids = torch.tensor([[5], [9]], device=WHERE)
    with torch.no_grad(), tilewright.settings(backends="triton", effort="quick"):
        with tilewright.settings(mode="predict"):
            expected = model(input_ids=ids, use_cache=False).logits
        for mode in ("tune", "frozen"):
            torch.compiler.reset()
            ours, graphs = compiled(model)
            with tilewright.settings(mode=mode):
                logits = ours(input_ids=ids, use_cache=False).logits
            assert "is_gated = True" in graphs[0] and "squares = getitem" in graphs[0]
            assert (logits - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("name", ["awq", "w8a8-int8-experts"])
def test_generate_follows_the_logits(name, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKENDS", "torch")
    model, ids = loaded(name), torch.load(FOLDER / name / "reference.pt")["ids"].to(WHERE)
    text = model.generate(ids, max_new_tokens=3, min_new_tokens=3, do_sample=False)
    with torch.no_grad():
        logits = model(text[:, :-1]).logits[0, -3:, 2:]  # the first two tokens end a text
    chosen = logits.gather(1, text[0, -3:, None] - 2)[:, 0]
    assert text.shape == (1, 9) and (chosen >= logits.amax(1) - 0.02).all()


@pytest.mark.parametrize("name", ["awq-experts", "w4a16", "w8a8-fp8-static", "w8a8-int8-experts"])
@pytest.mark.oldest_only
def test_tune_knows_the_problems_that_the_model_poses(name, command, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_EFFORT", "quick")
    monkeypatch.setenv("TILEWRIGHT_BACKENDS", "triton")
    status, out, error = command(f"tune {FOLDER / name} --tokens 6")
    assert status == 0 and "skipped" not in out and "not tuned" not in error
    model = tilewright.from_pretrained(FOLDER / name)
    for parameter in model.parameters():  # on a CPU they lie in the file, at any alignment
        parameter.data = parameter.data.clone()
    with tilewright.settings(mode="frozen"):
        assert error_of(model, name) < 0.06


def inputs(scheme):
    return next(iter(scheme["config_groups"].values()))["input_activations"]


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("awq", lambda s: s.update(quant_method="bitsandbytes"), "method 'bitsandbytes'"),
        ("awq", lambda s: s.update(version="gemv"), "AWQ packed for 'gemv'"),
        ("gptq-8-bit-v2", lambda s: s.update(bits=3), "3-bit GPTQ"),
        ("gptq-8-bit-v2", lambda s: s.update(checkpoint_format="marlin"), "'marlin'"),
        ("gptq-8-bit-v2", lambda s: s.update(dynamic={"+:.*mlp.*": {"bits": 4}}), "`dynamic`"),
        ("block-fp8", lambda s: s.update(weight_block_size=[64, 64]), r"of \[64, 64\]"),
        ("w8a8-int8", lambda s: inputs(s).update(symmetric=False), "points in the activations"),
        ("w8a8-int8", lambda s: inputs(s).update(num_bits=4), "int W8A4"),
        ("w4a16", lambda s: s.update(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
    ],
)
def test_another_scheme_is_refused_by_name_with_no_weights(name, change, named, tmp_path):
    with pytest.raises(ArgumentError, match=f"tilewright does not run .*{named}"):
        tilewright.from_pretrained(changed(tmp_path, name, change))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda s: s.update(group_size=64), r"_proj: it holds .* but its config gives"),
        (lambda s: s.clear(), "has no quantization_config"),
    ],
)
def test_a_config_that_does_not_fit_its_tensors_is_refused(change, cause, tmp_path):
    shutil.copy(FOLDER / "awq" / "model.safetensors", tmp_path)
    folder = changed(tmp_path, "awq", change)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != {}}))
    with pytest.raises(ArgumentError, match=cause):
        tilewright.from_pretrained(folder)


def test_shards_and_transformers_own_keywords(ours, tmp_path):
    tensors = safetensors.load_file(FOLDER / "awq" / "model.safetensors")
    files = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(tensors)}
    for file in set(files.values()):
        safetensors.save_file(
            {k: t for k, t in tensors.items() if files[k] == file}, tmp_path / file
        )
    index = {"metadata": {}, "weight_map": files}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    shutil.copy(FOLDER / "awq" / "config.json", tmp_path)
    options = {"dtype": torch.half, "attn_implementation": "eager", "use_cache": False}
    model, info = tilewright.from_pretrained(tmp_path, output_loading_info=True, **options)
    assert not any(info.values()) and error_of(model, "awq") < SIXTEEN_BIT
    assert model.dtype is torch.half and not model.config.use_cache
    assert model.config._attn_implementation == "eager"


def test_a_plain_model_is_converted_and_keeps_its_weights(ours, tmp_path):
    config = transformers.AutoConfig.from_pretrained(FOLDER / "awq")
    del config.quantization_config
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(WHERE)
    plain.save_pretrained(tmp_path)
    model, ids = tilewright.from_pretrained(tmp_path), torch.arange(5, device=WHERE)[None]
    assert type(model.lm_head) is not torch.nn.Linear
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    for each in (model, plain):
        each(ids, labels=ids).loss.backward()
    gradients = ([p.grad for p in each.parameters()] for each in (model, plain))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
