"""Has each format's own library quantise a model, and checks `from_pretrained` against it.

    quantised_checkpoints.py write FOLDER [MODEL]    needs autoawq, gptqmodel and llmcompressor
    quantised_checkpoints.py check FOLDER            needs tilewright

Without a MODEL it quantises tiny random ones, which is how tests/fixtures/checkpoints was made.
Beside each checkpoint lie the logits of the library's dequantised model, in fp32 and in bf16.
Neither step needs a GPU.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file

REFERENCE = "reference.pt"
TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest to rest."
TINY = {"vocab_size": 32, "num_hidden_layers": 1, "initializer_range": 0.08}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TINY |= {"hidden_size": 64, "intermediate_size": 128}
TINY |= {"bos_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": True}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 64}
WIDTHS = ("hidden_size", "intermediate_size", "head_dim")
TINY_MODELS = {
    "qwen2": ("qwen2", {}),  # which has biases
    "wide": ("llama", {"hidden_size": 128, "intermediate_size": 256, "head_dim": 128}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2}),
    "wide_mixtral": ("mixtral", EXPERTS | dict.fromkeys(WIDTHS, 128)),
}


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def tensor_by_tensor(source, target, quantise, scheme):
    """`quantise` gives a layer's saved tensors, and the weights that they stand for."""
    saved, plain = {}, load_file(source / "model.safetensors")
    for key, weight in list(plain.items()):
        layer, _, name = key.rpartition(".")
        if name == "weight" and layer.endswith(("_proj", "w1", "w2", "w3")):
            tensors, plain[key] = quantise(weight)
            saved |= {f"{layer}.{name}": t.contiguous() for name, t in tensors.items()}
        else:
            saved[key] = weight
    config = json.loads((source / "config.json").read_text())
    target.mkdir(parents=True)
    (target / "config.json").write_text(json.dumps(config))
    save_file({key: t.contiguous() for key, t in plain.items()}, target / "model.safetensors")
    dequantised = load(target)
    (target / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))
    save_file(saved, target / "model.safetensors")
    return dequantised


def awq(source, target, group):
    """AutoAWQ's search does not run on transformers 5, so this uses its rounding and packing."""
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    def quantise(weight):
        options = SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(options, weight.half())
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
        linear.weight.data = rounded
        layer = WQLinear_GEMM.from_linear(linear, 4, group, False, scales.T, zeros.T)
        widened = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group)
        return layer.state_dict(), widened.T

    scheme = AwqConfig(q_group_size=group).to_transformers_dict()
    return tensor_by_tensor(source, target, quantise, scheme)


def block_fp8(source, target, group):
    """transformers quantises each tensor, and dequantises the checkpoint as it loads it."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    scheme = transformers.FineGrainedFP8Config()
    operation = Fp8Quantize(SimpleNamespace(quantization_config=scheme))

    def quantise(weight):
        tensors = operation.convert({"layer.weight": [weight]})
        return {key.removeprefix("layer."): t for key, t in tensors.items()}, weight

    tensor_by_tensor(source, target, quantise, scheme.to_dict())
    options = transformers.FineGrainedFP8Config(dequantize=True)
    model = load(target, quantization_config=options, experts_implementation="batched_mm").float()
    for name, module in model.named_modules():  # as its GPU kernels round them
        if name.endswith(("_proj", "experts")):
            module.register_forward_pre_hook(lambda _, args: (in_fp8(args[0]), *args[1:]))
        if name.endswith("experts"):
            module._apply_gate = lambda x, gate=module._apply_gate: in_fp8(gate(x))
    return model


def in_fp8(x):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    how = preset_name_to_scheme("FP8_BLOCK", []).input_activations
    scale, zero = compute_dynamic_scales_and_zp(value=x, args=how, module=None)
    return fake_quantize(x, scale, zero, how)


def gptq(source, target, group, **options):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # it cannot start with fewer
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(group_size=group, device="cpu", offload_to_disk=False, **options)
    model = GPTQModel.load(str(source), config)
    samples = torch.randint(2, model.config.vocab_size, (8, 64)).tolist()
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples])
    model.save(str(target))
    loaded = GPTQModel.load(str(target), device="cpu", backend=BACKEND.GPTQ_TORCH).model
    plain = load(source)
    for name, layer in loaded.named_modules():
        if hasattr(layer, "dequantize_weight"):
            plain.get_submodule(name).weight.data = layer.dequantize_weight().T.float()
    return plain


def compressed(source, target, group, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import enable_quantization, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = group
    recipe = QuantizationModifier(config_groups={"all": scheme}, ignore=["lm_head", "re:.*gate$"])
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    ids = torch.randint(2, model.config.vocab_size, (8, 64))
    samples = torch.utils.data.DataLoader([{"input_ids": row} for row in ids])
    oneshot(model=model, recipe=recipe, dataset=samples if preset == "FP8" else None)
    model.save_pretrained(target, save_compressed=True)
    if hasattr(model.config, "num_experts_per_tok"):  # transformers cannot load these experts
        ModelCompressor.from_pretrained_model(model).decompress_model(model)
        return model.float().apply(enable_quantization)
    options = transformers.CompressedTensorsConfig(run_compressed=False)
    return load(target, quantization_config=options)


# By name: its writer, and its tiny model.
CHECKPOINTS = {
    "awq": (awq, "qwen2"),
    "awq-experts": (awq, "mixtral"),
    "gptq-activation-order": (partial(gptq, bits=4, desc_act=True, sym=False), "qwen2"),
    "gptq-8-bit-v2": (partial(gptq, bits=8, format="gptq_v2"), "qwen2"),
    "w4a16": (partial(compressed, preset="W4A16"), "qwen2"),
    "w4a16-zero-points": (partial(compressed, preset="W4A16_ASYM"), "qwen2"),
    "w8a16": (partial(compressed, preset="W8A16"), "qwen2"),
    "w8a8-int8": (partial(compressed, preset="W8A8"), "qwen2"),
    "w8a8-int8-experts": (partial(compressed, preset="W8A8"), "qwen3_moe"),
    "w8a8-fp8": (partial(compressed, preset="FP8_DYNAMIC"), "qwen2"),
    "w8a8-fp8-static": (partial(compressed, preset="FP8"), "qwen2"),
    "w8a8-fp8-block": (partial(compressed, preset="FP8_BLOCK"), "wide"),
    "block-fp8": (block_fp8, "wide_mixtral"),
}
# SmolLM2 has no experts, and both writers of blocks need widths that 128 divides.
ONLY_TINY = {"awq-experts", "w8a8-int8-experts", "w8a8-fp8-block", "block-fp8"}


def save_tiny(name, folder):
    from tokenizers import Tokenizer, models

    kind, fields = TINY_MODELS[name]
    config = transformers.AutoConfig.for_model(
        kind, **TINY | {"moe_intermediate_size": 64} | fields
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter, values in model.named_parameters():
        if parameter.endswith("bias"):
            values.data.normal_(std=0.3)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(config.vocab_size)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="1", pad_token="0"
    )
    tokenizer.save_pretrained(folder)
    return torch.randint(2, config.vocab_size, (1, 6))


def save_real(name, folder):
    transformers.AutoModelForCausalLM.from_pretrained(name).save_pretrained(folder)
    (tokenizer := transformers.AutoTokenizer.from_pretrained(name)).save_pretrained(folder)
    return tokenizer(TEXT, return_tensors="pt").input_ids


def write(folder, model=None):
    for name, (writer, tiny) in CHECKPOINTS.items():
        target = Path(folder, name)
        if (target / REFERENCE).exists() or (model and name in ONLY_TINY):
            continue
        torch.manual_seed(0)
        with TemporaryDirectory() as source:
            ids = save_real(model, source) if model else save_tiny(tiny, source)
            dequantised = writer(Path(source), target, 64 if model else 32)
            with torch.no_grad():
                logits = dequantised(ids).logits.float()
                in_bf16 = dequantised.to(torch.bfloat16)(ids).logits.float()
        for file in target.iterdir():
            if file.name not in ("config.json", "model.safetensors"):
                file.unlink()
        torch.save({"ids": ids, "logits": logits, "in_bf16": in_bf16}, target / REFERENCE)


def check(folder):
    import tilewright

    for target in sorted(Path(folder).iterdir()):
        model, reference = tilewright.from_pretrained(target), torch.load(target / REFERENCE)
        with torch.no_grad():
            logits = model(reference["ids"].to(model.device)).logits.float().cpu()
        ours, theirs = (
            median_error(x, reference["logits"]) for x in (logits, reference["in_bf16"])
        )
        print(f"{target.name}: ours {ours:.2%}; the library's own model in bf16 {theirs:.2%}")


def median_error(logits, exact):
    return ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).median()


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]](*sys.argv[2:])
