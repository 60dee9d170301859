"""Checks that an installed engine asks for the files that `tilewright moe` writes, and loads them.

    check_engine.py vllm|sglang

It imports the engine, which `tilewright moe` never does, and compares the engine's own answers with
ours: the shared experts that it fuses, the fp8 blocks that it refines, and the configs that it
loads. It needs no GPU: the kernel is tuned in Triton's interpreter, and the engine is told of the
card. Installing an engine takes some gigabytes, so CI does not run this.
"""

import importlib
import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import transformers

from tilewright import ArgumentError
from tilewright._core.device import named
from tilewright._engines import files
from tilewright._engines.engines import Engine, folder_of
from tilewright._engines.experts import BATCH_SIZES
from tilewright._engines.model import experts_of

TINY = {"model_type": "mixtral", "hidden_size": 128, "intermediate_size": 256}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
TINY |= {"num_local_experts": 4, "num_experts_per_tok": 2}
DTYPES = ("bf16", "fp8", "fp8_channel", "fp8_block")
CARDS = ("NVIDIA H100 80GB HBM3", "NVIDIA H200 NVL", "NVIDIA A100-SXM4-80GB")

TP = 8
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
FP4_EXPERTS = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
FP4_EXPERTS["quantized_layers"] = {
    f"model.language_model.layers.{layer}.mlp.experts": {"quant_algo": "W4A16_NVFP4"}
    for layer in range(4)
}


def model(kind, architecture, experts, chosen, hidden, width, **others):
    """The fields of a config.json that shape its experts. The rest are transformers' defaults."""
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "num_hidden_layers": 4}
    count = "num_experts" if kind.startswith(("qwen", "gemma")) else "n_routed_experts"
    top_k = "top_k_experts" if kind.startswith("gemma") else "num_experts_per_tok"
    fields = sizes | {count: experts, top_k: chosen} | others
    if architecture.endswith("ConditionalGeneration"):
        outer = {name: fields.pop(name) for name in BLOCKS if name in fields}
        fields = outer | {"text_config": fields}
    return {"model_type": kind, "architectures": [architecture], **fields}


V4 = (256, 6, 4096, 2048)
MODELS = {
    "GLM-4.5": model("glm4_moe", "Glm4MoeForCausalLM", 160, 8, 5120, 1536),
    "GLM-4.7-Flash": model("glm4_moe_lite", "Glm4MoeLiteForCausalLM", 64, 4, 2048, 1536),
    "GLM-5": model("glm_moe_dsa", "GlmMoeDsaForCausalLM", 256, 8, 6144, 2048),
    "Qwen3-Next": model("qwen3_next", "Qwen3NextForCausalLM", 512, 10, 2048, 512),
    "Qwen3-235B-FP8": model("qwen3_moe", "Qwen3MoeForCausalLM", 128, 8, 4096, 1536, **BLOCKS),
    "DeepSeek-V3": model("deepseek_v3", "DeepseekV3ForCausalLM", 256, 8, 7168, 2048, **BLOCKS),
    "DeepSeek-V4-Flash-FP8": model("deepseek_ref", "DeepseekV4ForCausalLM", *V4, **BLOCKS),
    "Gemma-4-26B-A4B": model(
        "gemma4", "Gemma4ForConditionalGeneration", 128, 8, 2816, 704, enable_moe_block=True
    ),
}
# Each with what its refusal must name.
REFUSED = {
    "DeepSeek-V4-Flash": (
        model("deepseek_v4", "DeepseekV4ForCausalLM", *V4, expert_dtype="fp4", **BLOCKS),
        "fp4",
    ),
    "Qwen3.6-35B-A3B-NVFP4": (
        model("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", 256, 8, 2048, 512)
        | {"quantization_config": FP4_EXPERTS},
        "NVFP4",
    ),
    "Kimi-K2.5": (
        model("kimi_k2", "DeepseekV3ForCausalLM", 384, 8, 7168, 2048)
        | {
            "quantization_config": {
                "quant_method": "compressed-tensors",
                "format": "pack-quantized",
                "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"],
                "config_groups": {
                    "group_0": {
                        "weights": {"type": "int", "num_bits": 4}
                        | {"strategy": "group", "group_size": 32}
                    }
                },
            }
        },
        "int4",
    ),
}


@contextmanager
def loader_of(engine, card):
    """The engine's module that loads configs, on that card."""
    if engine == "vllm":
        module = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
        module.get_device_name_as_file_name.cache_clear()
        module.get_moe_configs.cache_clear()
        with patch.object(module.current_platform, "get_device_name", lambda *_: card):
            yield module
    else:
        from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as module
        from sglang.srt.runtime_context import get_context

        module.get_moe_configs.cache_clear()
        with (
            patch.object(module, "get_device_name", lambda: card),
            get_context().override_server_args(),
        ):
            yield module


def loaded(experts, card, tokens):
    """The configs that the engine loads for the two projections. The second may be missing."""
    w1 = (experts.count, experts.up_width, experts.hidden)
    w2 = (experts.count, experts.hidden, experts.width)
    dtype, block = "fp8_w8a8" if experts.is_fp8 else None, experts.block and list(experts.block)
    with loader_of(experts.engine, card) as module:
        load = module.try_get_optimal_moe_config
        if experts.engine == "sglang":
            options = {"per_channel_quant": experts.dtype == "fp8_channel", "block_shape": block}
            up, (down, _) = load(w1, w2, 2, dtype, tokens, return_down_config=True, **options)
            return up, down
        downs = block == [128, 128] and module.get_moe_configs(*w2[::2], dtype, *block, True)
        down = downs and downs[min(downs, key=lambda size: abs(size - tokens))]
        return load(w1, w2, 2, dtype, tokens, block_shape=block), down


def check(experts, card, configs, title):
    """Each config must come back, for both projections."""
    for tokens, config in configs.items():
        up = {name: value for name, value in config.items() if name != "down"}
        found_up, found_down = loaded(experts, card, tokens)
        assert found_up == up, (tokens, found_up, up)
        assert (found_down or up) == config.get("down", up), (tokens, found_down)
    print(f"ok: {title}, {experts}, on {card}")


def check_the_command(experts, scratch, folder):
    (scratch / "config.json").write_text(json.dumps(TINY))
    line = f"moe {scratch} --engine {experts.engine} --tp 2 --dtype {experts.dtype} -o {folder}"
    done = subprocess.run(
        [sys.executable, "-m", "tilewright", *f"{line} --tokens 2 --max-trials 2 --json".split()],
        env=os.environ | {"TRITON_INTERPRET": "1", "TILEWRIGHT_STORE": str(scratch / "store")},
        stdout=subprocess.PIPE,
        check=True,
    )
    (row,) = json.loads(done.stdout)["batch_sizes"]
    check(experts, row["device"], {2: row["config"]}, "the command")


def check_a_card(experts, card, folder, title):
    """No engine has these configs of its own, so they can only have come from the file."""
    engine = Engine(experts.engine, folder_of(experts.engine), replace(named("h100"), name=card))
    configs = {n: engine.own_config(experts, n)[0] | {"GROUP_SIZE_M": 7 * n} for n in BATCH_SIZES}
    for config in configs.values():
        config.pop("down", None)
    paths = [folder / name for name in engine.file_names(experts)]
    if paths[1:]:
        configs[8] |= {"down": configs[8] | {"USE_TMA": True}}
    files.write(paths, configs, {}, engine.ships_down_file(experts))
    check(experts, card, configs, title)


def check_that_other_models_keep_their_files(folder):
    """SGLang's variable hides its own files, of which the command has left a copy."""
    experts, card = experts_of(MODELS["DeepSeek-V3"], "sglang", tp=TP), "NVIDIA H200"
    with_folder = loaded(experts, card, 1024)
    with patch.dict(os.environ):
        del os.environ[files.VARIABLES["sglang"]]
        assert with_folder == loaded(experts, card, 1024) and with_folder[1]["USE_TMA"]
    print(f"ok: {folder.name} keeps the files that SGLang ships")


def fused_by_sglang(document):
    """Imports the model's class, and asks SGLang as its loader does, on an H100."""
    from sglang.srt.layers.moe.utils import resolve_shared_experts_config
    from sglang.srt.layers.quantization.fp8 import Fp8Config
    from sglang.srt.runtime_context import get_context

    (architecture,) = document["architectures"]
    models = (folder_of("sglang") / "srt" / "models").glob("*.py")
    file = next(file for file in models if f"\nclass {architecture}(" in file.read_text())
    kind = getattr(importlib.import_module(f"sglang.srt.models.{file.stem}"), architecture)
    fields = {name: value for name, value in document.items() if name != "model_type"}
    config = getattr(transformers, architecture).config_class(**fields)
    scheme = document.get("quantization_config")
    quantisation = scheme and Fp8Config.from_config(scheme | {"activation_scheme": "dynamic"})
    with ExitStack() as stack:
        stack.enter_context(get_context().override_server_args())
        stack.enter_context(patch("torch.cuda.get_device_capability", lambda *_: (9, 0)))
        for name, module in list(sys.modules.items()):
            if name.startswith("sglang.srt.models.") and hasattr(module, "_is_cuda"):
                stack.enter_context(patch.object(module, "_is_cuda", True))
        return resolve_shared_experts_config(kind, config, quantisation).num_fused_shared_experts


def block_of_vllm(document):
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import refine_fp8_moe_block_shape

    block = document["quantization_config"]["weight_block_size"]
    layer = SimpleNamespace(hidden_dim=document["hidden_size"], tp_size=TP)
    layer.intermediate_size_per_partition = document["moe_intermediate_size"] // TP
    return tuple(refine_fp8_moe_block_shape(layer, block) or block)


def check_a_model(name, engine, folder):
    document = MODELS[name]
    # SGLang cannot split this model's blocks eight ways.
    tp = 4 if (name, engine) == ("Qwen3-235B-FP8", "sglang") else TP
    experts, fields = experts_of(document, engine, tp), document.get("text_config", document)
    shared = fused_by_sglang(document) if engine == "sglang" else 0
    routed = fields.get("num_experts") or fields["n_routed_experts"]
    chosen = fields.get("top_k_experts") or fields["num_experts_per_tok"]
    width = fields["moe_intermediate_size"] // tp
    wanted = (routed + shared, chosen + shared, width, 2 * width)
    assert (experts.count, experts.chosen, experts.width, experts.up_width) == wanted, name
    if engine == "vllm" and experts.block:
        assert experts.block == block_of_vllm(document), name
    check_a_card(experts, "NVIDIA H200", folder, name)


def check_a_refusal(name, engine):
    document, cause = REFUSED[name]
    try:
        experts = experts_of(document, engine, TP)
    except ArgumentError as error:
        assert cause in str(error), error
        print(f"ok: {name} is refused for its {cause}")
    else:
        raise AssertionError(f"{name} was taken for {experts}")


def main(engine):
    for model_name in REFUSED:
        check_a_refusal(model_name, engine)
    with TemporaryDirectory() as name:
        scratch, folder = Path(name), Path(name, "configs")
        os.environ[files.VARIABLES[engine]] = str(folder)
        for dtype in DTYPES:
            experts = experts_of(TINY, engine, tp=2, dtype=dtype)
            check_the_command(experts, scratch, folder)
            for card in CARDS:
                check_a_card(experts, card, folder, "a tiny model")
        if engine == "sglang":
            check_that_other_models_keep_their_files(folder)
        for model_name in MODELS:
            check_a_model(model_name, engine, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
