"""Reads a model's weights off its modules: each one's role, share of a rank, and quantisation."""

import re
from collections.abc import Iterator
from fnmatch import fnmatch
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from tilewright._core.columns import cdiv
from tilewright._core.device import DEFAULT_CARD, Device, named
from tilewright._core.errors import ArgumentError
from tilewright._gpu.program import TORCH_DTYPES
from tilewright._models.classes import experts_per_token, target_classes
from tilewright._models.internals import Renamer, renamer_for, stays_in_fp32
from tilewright._models.schemes import Quantisation, Scheme
from tilewright._models.widening import is_widened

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
NEVER_QUANTISED = ("router", "shared_expert_gate")
# Inside a model that also takes images, a language model's names start so in place of "model.".
INNER_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.")


class Weight(NamedTuple):
    """As much of a layer as decides its products. The sizes are one rank's share."""

    label: str
    n: int
    k: int
    has_bias: bool = False
    experts: int = 0
    chosen: int = 0  # experts for each token
    layout: str = "nt"
    scheme: Scheme | None = None  # None if it is multiplied in a float type
    is_fp32: bool = False  # whatever the type of the rest of the model


class Loading(NamedTuple):
    """How the model is going to be loaded, which decides the form of each weight."""

    quantisation: Quantisation | None = None
    dtype: str = "bf16"
    card: Device = named(DEFAULT_CARD)


def read_weights(
    model: Any, ranks: int, is_fused: bool, loading: Loading
) -> tuple[list[Weight], list[str]]:
    """List one rank's weights, with remarks on what was left out."""
    layers, remarks = _Layers(model, ranks, is_fused, loading), []
    weights = list(layers.weights())
    if layers.unread:
        remarks.append(f"these weights are not tuned: {', '.join(layers.unread)}")
    return weights, remarks


def share(count: int, ranks: int, what: str) -> int:
    if count % ranks:
        raise ArgumentError(f"--tp {ranks} does not divide the {what}, {count}")
    return count // ranks


def share_of_key_value_heads(count: int, ranks: int) -> int:
    """Count a rank's heads. With more ranks than heads, each rank has a copy of one."""
    return 1 if ranks % count == 0 else share(count, ranks, "key-value heads")


class _Layers:
    def __init__(self, model: Any, ranks: int, is_fused: bool, loading: Loading) -> None:
        self._model, self._ranks, self._is_fused, self._loading = model, ranks, is_fused, loading
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._head, self._config = model.get_output_embeddings(), model.config
        self._body = model
        if not self._config.is_encoder_decoder:
            self._config = model.config.get_text_config()
            self._body = model if self._config is model.config else model.get_decoder()
        self.unread: dict[str, None] = {}

    def weights(self) -> Iterator[Weight]:
        """Yield them in the model's order, with the head last."""
        siblings: dict[str, list[Weight]] = {}
        for path, module in self._body.named_modules():
            if module is not self._head:
                for weight in self._of_module(path, module):
                    siblings.setdefault(path.rpartition(".")[0], []).append(weight)
        for parent, weights in siblings.items():
            yield from self._fused(parent, weights)
        head = self._head
        if isinstance(head, nn.Linear):
            n, k = head.weight.shape
            weight = Weight("head", cdiv(n, self._ranks), k, head.bias is not None)
            yield self._as_loaded(weight, head, "weight")

    def _of_module(self, path: str, module: nn.Module) -> Iterator[Weight]:
        if isinstance(module, nn.Embedding | nn.modules.conv._ConvNd):
            return
        for name, tensor in module.named_parameters(recurse=False):
            full = path if name == "weight" else f"{path}.{name}"
            if tensor.dim() < 2 or "bias" in name or not tensor.numel():
                continue
            if tensor.dim() == 2 and name == "weight":
                yield self._as_loaded(self._matrix(path, module), module, name)
            elif tensor.dim() == 3 and re.search("expert|moe", path):
                yield self._as_loaded(self._experts(full, module, *tensor.shape), module, name)
            elif min(tensor.shape[-2:]) > 1 and "embed" not in full:
                self.unread[".".join(full.split(".")[-2:])] = None

    def _matrix(self, path: str, module: Any) -> Weight:
        n, k = module.weight.shape
        weight = Weight(_role(path), n, k, getattr(module, "bias", None) is not None)
        if type(module).__name__ == "Conv1D":  # GPT-2's linear layer
            weight = weight._replace(n=k, k=n, layout="nn")
        weight = self._split(path, weight)
        if match := ONE_EXPERT.match(path):
            experts = self._body.get_submodule(match[1])
            return self._routed(weight, experts, len(experts))
        if "shared" in path and weight.label in ("up", "down"):
            return weight._replace(label=f"shared {weight.label}")
        return weight

    def _experts(self, path: str, module: nn.Module, count: int, rows: int, cols: int) -> Weight:
        role = _role(path)
        looks_transposed = (rows if role == "down" else cols) != self._config.hidden_size
        weight = Weight(role, rows, cols)
        if getattr(module, "is_transposed", looks_transposed):
            weight = Weight(role, cols, rows, layout="nn")
        return self._routed(self._split(path, weight), module, count)

    def _routed(self, weight: Weight, experts: nn.Module, count: int) -> Weight:
        path = self._paths[id(experts)]
        if (chosen := experts_per_token(self._model, path)) is None:
            raise ArgumentError(f"tilewright cannot tell how many of {path} a token chooses")
        label = f"experts {weight.label}"
        return weight._replace(label=label, has_bias=False, experts=count, chosen=chosen)

    def _as_loaded(self, weight: Weight, module: nn.Module, name: str) -> Weight:
        """Give the weight the scheme or the type that the loaded model multiplies it in."""
        path, dtype = self._paths[id(module)], TORCH_DTYPES.get(self._loading.dtype, torch.float32)
        scheme = self._scheme(weight, module, f"{path}.{name}")
        if scheme and not is_widened(self._model, path, scheme, self._loading.card):
            return weight._replace(scheme=scheme)
        return weight._replace(is_fp32=stays_in_fp32(self._model, f"{path}.{name}", dtype))

    def _scheme(self, weight: Weight, module: nn.Module, parameter: str) -> Scheme | None:
        quantisation = self._loading.quantisation
        if quantisation is None or weight.label in NEVER_QUANTISED:
            return None
        if module is self._head and not quantisation.quantises_head:
            return None
        if not (weight.experts or isinstance(module, nn.Linear)):
            return None
        saved = self._renamer.saved_name(parameter) if self._renamer else parameter
        names = {parameter.rpartition(".")[0], saved.removesuffix(".weight")}
        for name in list(names):
            names |= {prefix + name.removeprefix("model.") for prefix in INNER_PREFIXES}
        classes = target_classes(module)
        if quantisation.excludes(names, classes):
            return None
        return quantisation.scheme_for(names, classes)

    @cached_property
    def _renamer(self) -> Renamer | None:
        return renamer_for(self._model)

    def _split(self, path: str, weight: Weight) -> Weight:
        """Take a rank's share as the engines do. For other layers, transformers' plan decides."""
        ranks = self._ranks
        if ranks == 1:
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
        """Join the layers of one module that read the same input."""
        if not self._is_fused:
            return weights
        sets = {label: [label] * 2 for label in ("up", "shared up", "experts up")}
        if not CROSS_ATTENTION.search(parent):
            sets["qkv"] = ["k, v", "k, v", "q"]
        for label, labels in sets.items():
            parts = [weight for weight in weights if weight.label in labels]
            forms = {(part.k, part.scheme, part.is_fp32) for part in parts}
            if sorted(part.label for part in parts) == labels and len(forms) == 1:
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
