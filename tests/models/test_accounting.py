"""Every tensor and field of a checkpoint is used as its library would, or is refused by name."""

import json
from functools import partial

import pytest
import torch
from checkpoints import (
    FOLDER,
    SIXTEEN_BIT,
    as_awq,
    as_block_fp8,
    as_gptq,
    contents,
    distance,
    error_of,
    in_fp8,
    loaded,
    logits_of,
    packed,
    quantised,
    saved,
    tiny,
    tolerance,
)
from helpers import WHERE

import tilewright
from tilewright import ArgumentError, ops
from tilewright._core.device import named

pytestmark = pytest.mark.private_api

IDS = torch.tensor([[3, 9, 4, 17, 21, 8]])
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SIZES = {"vocab_size": 32, "num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.08, "bos_token_id": 0, "eos_token_id": 1}
LLAMA = SIZES | {"intermediate_size": 128}
EIGHT_BIT = 0.1  # of the logits' norm, beside a reference that does not round its activations
K_PROJ = "model.layers.0.self_attn.k_proj"


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    """These tests are of the loader. On a CPU, our kernels would only be slow."""
    monkeypatch.setenv("TILEWRIGHT_MODE", "predict")
    if WHERE.type == "cpu":
        monkeypatch.setenv("TILEWRIGHT_BACKENDS", "torch")


def edited(folder, name, change):
    config, tensors = contents(FOLDER / name)
    change(config, tensors)
    return saved(folder, config, tensors)


def error_against(reference, folder, config, tensors, **inputs):
    model = tilewright.from_pretrained(saved(folder, config, tensors))
    return distance(logits_of(model, IDS, **inputs), logits_of(reference, IDS, **inputs)), model


def rename(tensors, old, new):
    for key in [key for key in tensors if old in key]:
        tensors[key.replace(old, new)] = tensors.pop(key)


@pytest.mark.parametrize("new", ["scale", "qscale_weight"])
def test_block_scales_under_another_name(new, tmp_path):
    folder = edited(tmp_path, "block-fp8", lambda _, t: rename(t, "weight_scale_inv", new))
    assert error_of(loaded("block-fp8", folder), "block-fp8") < tolerance("block-fp8")


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("width", [128, 384])  # at 128, the gate and up projections are square
def test_experts_that_are_saved_as_one_stack(is_transposed, width, tmp_path):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": width}
    text = SIZES | experts | {"hidden_size": 256, "num_key_value_heads": 1, "head_dim": 128}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 256, "deepstack_visual_indexes": [], "patch_size": 2}
    auto = "AutoModelForImageTextToText"
    reference = tiny("qwen3_vl_moe", auto, text_config=text, vision_config=vision)
    reference.save_pretrained(tmp_path, save_original_format=False)
    config, tensors = contents(tmp_path)
    for name, stack in reference.named_parameters():
        if ".experts." in name:
            values, scales, real = map(torch.stack, zip(*map(in_fp8, stack.data), strict=True))
            stack.data = real
            tensors[name] = values.mT if is_transposed else values
            tensors[f"{name}_scale_inv"] = scales.mT if is_transposed else scales
    config["quantization_config"] = BLOCKS
    error, model = error_against(reference, tmp_path, config, tensors)
    assert error < EIGHT_BIT
    assert model.model.language_model.layers[0].mlp.experts.down.values.element_size() == 1


@pytest.mark.parametrize(
    ("kind", "fields", "activation"),
    [
        ("starcoder2", LLAMA | {"num_key_value_heads": 1}, "mlp.act"),
        ("falcon", SIZES, "mlp.act"),
        ("mpt", SIZES, "ffn.act"),
        ("bloom", SIZES, "mlp.gelu_impl"),
    ],
)
def test_awq_divides_the_activation_by_its_scales(kind, fields, activation, tmp_path):
    reference = tiny(kind, **fields | {"num_hidden_layers": 2})
    config, tensors = quantised(reference, tmp_path, as_awq, AWQ)
    paths = [path for path, _ in reference.named_modules() if path.endswith(activation)]
    for path in paths:
        scales = 0.3 + torch.rand(fields.get("intermediate_size", 256))
        tensors[f"{path}.scales"] = scales
        reference.get_submodule(path).register_forward_hook(lambda _, __, y, s=scales: y / s)
    assert len(paths) == 2
    assert error_against(reference, tmp_path, config, tensors)[0] < SIXTEEN_BIT
    del tensors[f"{paths[1]}.scales"]
    with pytest.raises(ArgumentError, match=f"{paths[1]}.scales is not in the checkpoint"):
        tilewright.from_pretrained(saved(tmp_path, config, tensors))


def as_nvidia_releases_it(folder, **fields):
    edited(folder, "w8a8-fp8-static", lambda config, _: config.pop("quantization_config"))
    scheme = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    document = {"producer": {"name": "modelopt"}, "quantization": scheme | fields}
    (folder / "hf_quant_config.json").write_text(json.dumps(document))
    return folder


def test_a_scheme_that_is_only_in_nvidias_file(tmp_path, command):
    name = "w8a8-fp8-static"
    assert error_of(loaded(name, as_nvidia_releases_it(tmp_path)), name) < tolerance(name)
    problems = json.loads(command(f"tune {tmp_path} --tokens 2 --json")[1])["problems"]
    assert {(row["label"] == "head", row["op"]) for row in problems} == {
        (False, "eight_bit"),
        (True, "mm"),
    }
    for fields, cause in (({"kv_cache_quant_algo": "FP8"}, "KV"), ({"quant_algo": "NVFP4"}, "FP4")):
        with pytest.raises(ArgumentError, match=f"does not run ModelOpt's .*{cause}"):
            tilewright.from_pretrained(as_nvidia_releases_it(tmp_path, **fields))


@pytest.mark.parametrize("stored_zero", [7, 8])
@pytest.mark.parametrize("stated", [{}, {"checkpoint_format": "gptq"}, {"format": "gptq_v2"}])
def test_a_symmetric_zero_point_is_the_middle_however_it_is_stored(stored_zero, stated, tmp_path):
    reference, write = tiny("llama", **LLAMA), partial(as_gptq, stored_zero=stored_zero)
    checkpoint = quantised(reference, tmp_path, write, GPTQ | stated)
    assert error_against(reference, tmp_path, *checkpoint)[0] < SIXTEEN_BIT


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        (["re:.*_proj"], None),  # by name
        (["Linear"], ["re:.*_proj"]),
        (["re:model.*"], ["re:.*_proj"]),  # the library sorts them
        (["Linear"], ["Linear"]),  # the later group's
    ],
)
def test_the_most_specific_target_decides(wrong, right, tmp_path):
    def change(config, tensors):
        names = [key.removesuffix(".weight_packed") for key in tensors if "packed" in key]
        groups = config["quantization_config"]["config_groups"]
        eight = groups["group_0"]
        four = eight | {"weights": eight["weights"] | {"num_bits": 4}}
        groups.update(
            group_0=four | {"targets": wrong}, group_1=eight | {"targets": right or names}
        )

    assert error_of(loaded("w8a16", edited(tmp_path, "w8a16", change)), "w8a16") < SIXTEEN_BIT


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("block-fp8", {"fmt": "float8_e4m3fn"}),
        ("gptq-8-bit-v2", {"dynamic": {"lm_head": {}, "+:.*embed.*": {}, "-:.*visual.*": {}}}),
    ],
)
def test_fields_that_change_nothing(name, fields, tmp_path):
    folder = edited(tmp_path, name, lambda config, _: config["quantization_config"].update(fields))
    assert error_of(loaded(name, folder), name) < tolerance(name)


def with_scheme(**fields):
    return lambda config, _: config["quantization_config"].update(fields)


def without(key):
    return lambda _, tensors: tensors.pop(key)


def with_tensor(key, tensor):
    return lambda _, tensors: tensors.update({key: tensor})


def without_scheme(config, _):
    del config["quantization_config"]


def without_scheme_or_scales(config, tensors):
    del config["quantization_config"]
    for key in [key for key in tensors if "scale" in key]:
        del tensors[key]


def with_gap(_, tensors):
    rename(tensors, "experts.2.", "experts.3.")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("block-fp8", with_scheme(weight_scale_semantics="inverse"), "`weight_scale_semantics`"),
        ("block-fp8", with_scheme(store_dtype="mxfp4"), "`store_dtype`"),
        ("block-fp8", lambda config, _: config.update(expert_dtype="fp4"), "experts .* 'fp4'"),
        ("gptq-8-bit-v2", with_scheme(bits=4), r"_proj: it holds `q\w+` of"),
        ("block-fp8", without(f"{K_PROJ}.weight_scale_inv"), "k_proj: it has no `weight_scale"),
        ("gptq-activation-order", without(f"{K_PROJ}.g_idx"), "k_proj: it has no `g_idx`"),
        ("w4a16", without_scheme, r"weight_\w+ is no tensor .* no quantization_config"),
        ("w8a8-fp8", without_scheme_or_scales, "weight is F8_E4M3, .* no quantization_config"),
        ("awq-experts", with_gap, "expert 2 is missing"),
        ("block-fp8", with_gap, "expert 2 is missing"),
        ("awq", with_tensor(f"{K_PROJ}.pre_quant_scale", torch.ones(64)), "`pre_quant_scale`"),
        ("awq", with_tensor("model.layers.0.self_attn.k_scale", torch.ones(1)), "k_scale"),
        ("awq", with_tensor("model.layers.0.mlp.up_proj.bias", torch.ones(128)), "up_proj.bias"),
        ("awq", with_tensor("model.layers.0.mlp.norm.weight", torch.ones(64)), "mlp.norm.weight"),
        (
            "awq",
            with_tensor("model.norm.weight", torch.ones(64).to(torch.int8)),
            "norm.weight is I8",
        ),
        ("awq", with_tensor("model.norm.weight", torch.ones(32)), r"norm.weight has the shape"),
        ("w4a16", with_tensor(f"{K_PROJ}.weight_zero_point", packed(torch.ones(2, 32)).T), "zero"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(name, change, cause, tmp_path):
    with pytest.raises(ArgumentError, match=cause):
        tilewright.from_pretrained(edited(tmp_path, name, change))


@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        ("model.layers.1.self_attn.k_proj.qweight", torch.ones(64, 4, dtype=torch.int32)),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(16)),
        ("model.layers.0.mlp.up_proj.bias", torch.zeros(128)),
        ("value_head.summary.weight", torch.ones(1, 64)),
    ],
)
def test_tensors_that_are_known_to_be_spare(key, tensor, tmp_path):
    folder = edited(tmp_path, "awq", with_tensor(key, tensor))
    assert error_of(loaded("awq", folder), "awq") < SIXTEEN_BIT


def test_a_file_that_was_cut_short_is_named(tmp_path):
    file = edited(tmp_path, "awq", with_scheme()) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ArgumentError, match=r"model\.safetensors is damaged or cut short"):
        tilewright.from_pretrained(tmp_path)


def test_t5_and_mamba_read_their_layers_weights(tmp_path):
    sizes = {"vocab_size": 32, "d_model": 64, "d_ff": 128, "d_kv": 32, "num_heads": 2}
    t5 = tiny("t5", "AutoModelForSeq2SeqLM", **sizes, num_layers=1)
    checkpoint = quantised(t5, tmp_path / "t5", as_gptq, GPTQ)
    error, model = error_against(t5, tmp_path / "t5", *checkpoint, decoder_input_ids=IDS)
    assert error < SIXTEEN_BIT
    assert model.encoder.block[0].layer[1].DenseReluDense.wi.values.dtype is torch.int16
    mamba = tiny("mamba", **SIZES, time_step_rank=32, state_size=16)
    checkpoint = quantised(mamba, tmp_path / "mamba", as_awq, AWQ)
    assert error_against(mamba, tmp_path / "mamba", *checkpoint)[0] < SIXTEEN_BIT


def test_a_quantised_head_beside_tied_embeddings(tmp_path):
    reference = tiny("llama", **LLAMA, tie_word_embeddings=True)
    checkpoint = quantised(reference, tmp_path, as_gptq, GPTQ | {"lm_head": True}, skips=())
    error, model = error_against(reference, tmp_path, *checkpoint)
    model.tie_weights()  # as PEFT and resizing do
    assert error < SIXTEEN_BIT and not isinstance(model.lm_head.weight, torch.Tensor)


def test_a_subclass_of_linear_keeps_its_own_forward(tmp_path):
    sizes = {"head_dim": 32, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2}
    sizes |= {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
    kinds = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
    reference = tiny("deepseek_v4", **SIZES, **sizes, **kinds)
    checkpoint = quantised(reference, tmp_path, as_block_fp8, BLOCKS)
    error, model = error_against(reference, tmp_path, *checkpoint)
    grouped = model.model.layers[0].self_attn.o_a_proj
    assert error < EIGHT_BIT and type(grouped).__name__ == "DeepseekV4GroupedLinear"


@pytest.mark.parametrize("name", ["w8a8-fp8-static", "block-fp8", "awq"])
def test_casting_a_model_leaves_its_quantised_weights_alone(name):
    model = loaded(name)
    before = {key: t.clone() for key, t in model.named_buffers() if ".layers." in key}
    after = dict(model.to(torch.bfloat16).named_buffers())
    for key, tensor in before.items():
        assert after[key].dtype is tensor.dtype and torch.equal(after[key].float(), tensor.float())
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    assert error_of(model, name) < EIGHT_BIT


@pytest.mark.parametrize("name", ["block-fp8", "w8a8-fp8-block", "w8a8-fp8"])
def test_a_card_without_fp8_gets_the_weights_widened_once(name, monkeypatch, command):
    monkeypatch.setattr("tilewright._gpu.probe.named", lambda _: named("a100"))
    monkeypatch.setattr("tilewright._gpu.probe.current_gpu", lambda: None)
    model = loaded(name)
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float32}
    assert error_of(model, name) < EIGHT_BIT
    problems = json.loads(command(f"tune {FOLDER / name} --tokens 2 --json")[1])["problems"]
    assert {row["op"] for row in problems} <= {"mm", "linear", "grouped"}
    assert not any("fp8" in row["shape"] for row in problems)


def test_without_a_kernel_block_fp8_is_widened_a_block_at_a_time():
    (values, scale, real), largest = in_fp8(torch.randn(256, 1024)), [0]
    a, scale_a = torch.randn(4, 1024).to(torch.float8_e4m3fn), torch.rand(4, 8)

    class Sizes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            largest.append(0 if func.is_view else result.nbytes)
            return result

    def product(a):
        return ops.scaled_mm(a, values.T, scale_a, scale.T, out_dtype=torch.float32)

    with Sizes():  # a transform takes PyTorch's form, as a card with no kernel does
        result = torch.vmap(product)(a[None])[0]
    expected = (a.double() * scale_a.repeat_interleave(128, 1)) @ real.double().T
    torch.testing.assert_close(result.double(), expected, rtol=1e-4, atol=1e-4)
    assert max(largest) <= values.nbytes
