"""Weights are read off the modules that transformers builds for a model, on the meta device."""

import json
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

from tilewright._core.columns import cdiv
from tilewright._models.classes import named_class
from tilewright._workloads.weights import Weight, share, share_of_key_value_heads

# The modules give the sizes. Their names decide only labels, fusion and the split between ranks.
ROLES = {
    "q": r"q|q_proj|q_b_proj|q_lin|query",
    "k, v": r"[kv]|[kv]_proj|[kv]_lin|key|value",
    "kv": r"kv_b_proj",
    "q down": r"q_a_proj",
    "kv down": r"kv_a_proj\w*",
    "qkv": r"qkv|qkv_proj|c_attn|Wqkv|query_key_value",
    "up": r"(gate_|up_|gate_up_)proj|w[13]|wi(_[01])?|fc1|c_fc|fc_in|dense_h_to_4h|input_linear",
    "down": r"down_proj|w2|wo|fc2|fc_out|dense_4h_to_h|output_linear",
    "out": r"o|o_proj|out_proj|out_lin",
    "router": r"gate|router",
}
ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
CROSS_ATTENTION = re.compile(r"cross|EncDec|encoder_attn")
ONE_EXPERT = re.compile(r"(.*experts)\.(expert_)?\d+(\.|$)")
SPLIT_BY_COLUMNS, SPLIT_BY_ROWS = ("q", "kv", "qkv", "up"), ("out", "down")


class NotBuiltError(Exception):
    """Its message completes "as ..."."""


def read(document: dict[str, Any], ranks: int, is_fused: bool) -> tuple[list[Weight], list[str]]:
    """One rank's weights come with remarks on what was left out. The model's code is not run."""
    model, remarks = build(document)
    layers = _Layers(model, ranks, is_fused)
    weights = list(layers.weights())
    if layers.unread:
        remarks.append(f"these weights are not tuned: {', '.join(layers.unread)}")
    return weights, remarks


def build(document: dict[str, Any], attention: str | None = "eager") -> tuple[Any, list[str]]:
    """The model lies on the meta device. With no `attention` it has transformers' default."""
    try:
        import transformers
    except ImportError:
        raise NotBuiltError("transformers is not installed") from None
    kind, library = document.get("model_type"), f"transformers {transformers.__version__}"
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise NotBuiltError(f"{library} knows no model_type {str(kind)[:40]!r}")
    try:
        with TemporaryDirectory() as folder:  # its own reader also upgrades older configs
            Path(folder, "config.json").write_text(json.dumps(_without_kernels(document)))
            config = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, attn_implementation=attention
            )
        text = config if config.is_encoder_decoder else config.get_text_config()
        config = text if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else config
        with torch.device("meta"):
            model = _class_for(transformers, config)(config)
    except Exception as error:  # it checks a config's values by using them
        cause = " ".join(str(error).split())[:200]
        raise NotBuiltError(f"{library} cannot build it ({cause})") from None
    has_others = any(document.get(name) for name in ("vision_config", "audio_config"))
    return model, ["only the language model is tuned, not its other encoders"] * has_others


def _without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    """A config may name an implementation of attention or experts that would be downloaded."""
    return {
        name: _without_kernels(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if "_implementation" not in name
    }


def _class_for(transformers: Any, config: Any) -> Any:
    if named := named_class(transformers, config):
        return named
    tasks = ["SEQ_TO_SEQ_CAUSAL_LM"] * config.is_encoder_decoder
    tasks += ["CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"]
    mappings = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in tasks]
    return next((m for m in mappings if type(config) in m), transformers.MODEL_MAPPING)[
        type(config)
    ]


class _Layers:
    def __init__(self, model: Any, ranks: int, is_fused: bool) -> None:
        self._model, self._ranks, self._is_fused = model, ranks, is_fused
        self._head, self._config = model.get_output_embeddings(), model.config
        self._body = model
        if not self._config.is_encoder_decoder:
            self._config = model.config.get_text_config()
            self._body = model if self._config is model.config else model.get_decoder()
        self.unread: dict[str, None] = {}

    def weights(self) -> Iterator[Weight]:
        """They come in the model's order, with the head last."""
        siblings: dict[str, list[Weight]] = {}
        for path, module in self._body.named_modules():
            for weight in self._of_module(path, module) if module is not self._head else ():
                siblings.setdefault(path.rpartition(".")[0], []).append(weight)
        for parent, weights in siblings.items():
            yield from self._fused(parent, weights)
        if isinstance(head := self._head, nn.Linear):
            n, k = head.weight.shape
            yield Weight("head", cdiv(n, self._ranks), k, head.bias is not None)

    def _of_module(self, path: str, module: nn.Module) -> Iterator[Weight]:
        if isinstance(module, nn.Embedding | nn.modules.conv._ConvNd):
            return
        for name, tensor in module.named_parameters(recurse=False):
            full = path if name == "weight" else f"{path}.{name}"
            if tensor.dim() < 2 or "bias" in name or not tensor.numel():
                continue
            if tensor.dim() == 2 and name == "weight":
                yield self._matrix(path, module)
            elif tensor.dim() == 3 and re.search("expert|moe", path):
                yield self._experts(full, module, *tensor.shape)
            elif min(tensor.shape[-2:]) > 1 and "embed" not in full:
                self.unread[".".join(full.split(".")[-2:])] = None

    def _matrix(self, path: str, module: Any) -> Weight:
        n, k = module.weight.shape
        weight = Weight(_role(path), n, k, getattr(module, "bias", None) is not None)
        if type(module).__name__ == "Conv1D":  # GPT-2's linear layer
            weight = weight._replace(n=k, k=n, layout="nn")
        weight = self._split(path, weight)
        if match := ONE_EXPERT.match(path):
            return self._routed(weight, len(self._body.get_submodule(match[1])))
        is_shared = "shared" in path and weight.label in ("up", "down")
        return weight._replace(label="shared " * is_shared + weight.label)

    def _experts(self, path: str, module: nn.Module, count: int, rows: int, cols: int) -> Weight:
        role = _role(path)
        looks_transposed = (rows if role == "down" else cols) != self._config.hidden_size
        weight = Weight(role, rows, cols)
        if getattr(module, "is_transposed", looks_transposed):
            weight = Weight(role, cols, rows, layout="nn")
        return self._routed(self._split(path, weight), count)

    def _routed(self, weight: Weight, experts: int) -> Weight:
        counts = (getattr(module, "top_k", None) for module in self._body.modules())
        chosen = getattr(self._config, "num_experts_per_tok", None)
        chosen = next((n for n in chain([chosen], counts) if type(n) is int), 1)
        label = f"experts {weight.label}"
        return weight._replace(label=label, has_bias=False, experts=experts, chosen=chosen)

    def _split(self, path: str, weight: Weight) -> Weight:
        """The split is the serving engines'. For other layers, transformers' plan decides."""
        if (ranks := self._ranks) == 1:
            return weight
        role, n, k = weight[:3]
        heads = getattr(self._config, "num_attention_heads", None) or ranks
        ours = share(heads, ranks, "attention heads")
        shared = 1 if getattr(self._config, "multi_query", False) else heads
        shared = getattr(self._config, "num_key_value_heads", None) or shared
        if role == "k, v" and n % shared == 0:
            return weight._replace(n=n // shared * share_of_key_value_heads(shared, ranks))
        if role == "qkv" and n % (heads + 2 * shared) == 0:
            ours += 2 * share_of_key_value_heads(shared, ranks)
            return weight._replace(n=n // (heads + 2 * shared) * ours)
        plan = {} if role in ROLES else getattr(self._config, "base_model_tp_plan", None) or {}
        style = next((s for pattern, s in plan.items() if fnmatch(path, f"*{pattern}")), "")
        if role in (*SPLIT_BY_COLUMNS, "k, v") or "colwise" in style:
            return weight._replace(n=share(n, ranks, f"width of the layer {role}"))
        if role in SPLIT_BY_ROWS or "rowwise" in style:
            return weight._replace(k=share(k, ranks, f"depth of the layer {role}"))
        return weight

    def _fused(self, parent: str, weights: list[Weight]) -> list[Weight]:
        """Layers of one module that read the same input become one."""
        sets = {label: [label] * 2 for label in ("up", "shared up", "experts up")}
        if not CROSS_ATTENTION.search(parent):
            sets["qkv"] = ["k, v", "k, v", "q"]
        for label, labels in sets.items() if self._is_fused else ():
            parts = [weight for weight in weights if weight.label in labels]
            if sorted(p.label for p in parts) == labels and len({p.k for p in parts}) == 1:
                n, has_bias = sum(p.n for p in parts), any(p.has_bias for p in parts)
                whole = parts[0]._replace(label=label, n=n, has_bias=has_bias)
                weights = [whole, *(weight for weight in weights if weight.label not in labels)]
        return weights


def _role(path: str) -> str:
    owner, _, name = path.rpartition(".")
    if name in ("c_proj", "dense", "wo"):  # each is used in both halves of a block
        if ATTENTION.search(owner):
            return "out"
        if owner.endswith("intermediate"):
            return "up"
        if name != "dense" or owner.endswith("output"):
            return "down"
    return next((role for role, names in ROLES.items() if re.fullmatch(names, name)), name)
