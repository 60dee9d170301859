"""These build four layers of a language model from transformers' own classes, as users run them."""

import csv
from importlib.resources import files
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from tilewright import from_pretrained
from tilewright._bench.inference import INT4_GROUP
from tilewright._bench.networks import DECODE_CONTEXT, Network, unmasked

LAYERS = 4
FIELDS = {
    "hidden": "hidden_size",
    "intermediate": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocabulary": "vocab_size",
}


def models() -> dict[str, dict[str, str]]:
    lines = (files(__package__) / "shapes" / "models.csv").read_text().splitlines()
    return {row["model"]: row for row in csv.DictReader(lines)}


def prefill(name: str, attention: str = "stock") -> Network:
    """As in `generate`, the head sees only the last token."""
    model = _model(name, attention).eval()
    words = _words(name, models()[name]["prefill_batch"], models()[name]["tokens"])
    return model, lambda words: model(words, logits_to_keep=1).logits, (words,)


def training(name: str, attention: str = "stock") -> Network:
    model = _model(name, attention).train()
    words = _words(name, models()[name]["training_batch"], models()[name]["tokens"])
    return model, lambda words: model(words, labels=words, use_cache=False).loss, (words,)


def decode(name: str, batch: str, *traits: str) -> Network:
    """Every step writes the last place of a full `StaticCache`. It may be "awq", or "headless"."""
    from transformers import StaticCache

    model = (_awq_model(name) if "awq" in traits else _model(name)).eval()
    if "headless" in traits:
        model.lm_head = torch.nn.Identity()
    cache = StaticCache(config=model.config, max_cache_len=DECODE_CONTEXT)
    with torch.no_grad():
        model(_words(name, batch, DECODE_CONTEXT - 1), past_key_values=cache, logits_to_keep=1)

    def step(words: Tensor) -> Any:
        logits = model(words, past_key_values=cache).logits
        for layer in cache.layers:
            layer.cumulative_length.sub_(1)
        return logits

    return model, step, (_words(name, batch, 1),)


def config_of(name: str, **others: Any) -> Any:
    import transformers

    row = models()[name]
    fields = {field: int(row[column]) for column, field in FIELDS.items()}
    return getattr(transformers, f"{row['class']}Config")(**fields, **others)


def _model(name: str, attention: str = "stock") -> Any:
    """With "unmasked" attention, the compiler is given the call that runs eagerly."""
    import transformers

    others = unmasked() if attention == "unmasked" else {}
    config = config_of(name, num_hidden_layers=LAYERS, **others)
    return getattr(transformers, f"{models()[name]['class']}ForCausalLM")(config).bfloat16()


def _awq_model(name: str) -> Any:
    """It is loaded from a checkpoint of random bits."""
    from safetensors.torch import save_file

    plain, tensors = _model(name), {}
    for key, weight in plain.state_dict().items():
        if not key.endswith("_proj.weight"):
            tensors[key] = weight.clone()
            continue
        (n, k), layer = weight.shape, key.removesuffix("weight")
        for part, rows in (("qweight", k), ("qzeros", k // INT4_GROUP)):
            tensors[layer + part] = torch.randint(-(2**31), 2**31, (rows, n // 8)).int()
        tensors[layer + "scales"] = (torch.rand(k // INT4_GROUP, n) * weight.std() / 4).half()
    plain.config.quantization_config = {"quant_method": "awq", "bits": 4, "group_size": INT4_GROUP}
    with TemporaryDirectory() as folder, torch.device("cpu"):
        plain.config.save_pretrained(folder)
        save_file(tensors, f"{folder}/model.safetensors")
        return from_pretrained(folder, dtype=torch.bfloat16)


def _words(name: str, *shape: str | int) -> Tensor:
    return torch.randint(int(models()[name]["vocabulary"]), [*map(int, shape)])
