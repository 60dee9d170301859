"""The products of a transformer, from its Hugging Face `config.json`."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright._bench.cases import LLAMA_TOKENS, Case
from tilewright._bench.names import parse_dtype
from tilewright._core.columns import cdiv
from tilewright._core.errors import ArgumentError
from tilewright._workloads.items import Item, Posed
from tilewright._workloads.options import Options
from tilewright.ops._grouped.problem import Grouped
from tilewright.ops._matmul.problem import Operand

HIDDEN = ("hidden_size", "n_embd", "d_model")
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
# Whose configs do not say that Q, K and V have a bias.
QKV_BIASED = ("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl")


class Weight(NamedTuple):
    """One rank's share."""

    label: str
    n: int
    k: int
    has_bias: bool = False
    experts: int = 0


def is_config(document: Any) -> bool:
    names = (*HIDDEN, "text_config", "model_type", "architectures")
    return isinstance(document, dict) and any(name in document for name in names)


def problems(document: dict[str, Any], options: Options) -> Iterator[Item]:
    inner = document.get("text_config")
    model = _Model(document | (inner if isinstance(inner, dict) else {}), options)
    stated = model.config.get("dtype") or model.config.get("torch_dtype")
    dtype, layout = parse_dtype(options.dtype or str(stated or "bf16")), options.layout or "nt"
    labels: dict[Weight, list[str]] = {}
    for weight in model.weights():
        labels.setdefault(weight._replace(label=""), []).append(weight.label)
    for tokens in _token_counts(options.tokens):
        for (_, n, k, has_bias, experts), names in labels.items():
            op = "linear" if has_bias else "mm"
            case = Case(op, (tokens, n, k), dtype, layout.lower(), label=", ".join(names))
            yield _grouped(case, experts, model.number("num_experts_per_tok")) if experts else case


def _token_counts(text: str | None) -> list[int]:
    words = re.split(r"[,\s]+", text.strip()) if text is not None else map(str, LLAMA_TOKENS)
    counts = [int(word) if re.fullmatch(r"[1-9][0-9]{0,8}", word) else 0 for word in words]
    if not all(counts):
        raise ArgumentError(f"--tokens looks like 1,16,2048, not {text!r}")
    return counts


def _grouped(case: Case, experts: int, chosen: int) -> Posed:
    (tokens, n, k), dense = case.sizes, case.problem()
    a, out = (Operand.dense(dense.a.dtype, (1, tokens * chosen, width)) for width in (k, n))
    b = Operand.dense(dense.a.dtype, (experts, k, n), column_major=case.layout[1] == "t")
    return Posed("grouped", Grouped(a, b, out, tf32=dense.tf32), case.label)


class _Model:
    def __init__(self, config: dict[str, Any], options: Options) -> None:
        self.config, self._is_fused = config, options.is_fused
        self._ranks = 1 if options.tensor_parallel is None else options.tensor_parallel
        if self._ranks < 1:
            raise ArgumentError(f"--tp must be positive, not {self._ranks}")
        self._hidden = self.number(*HIDDEN)
        activation = str(config.get("hidden_act") or config.get("activation_function"))
        self._is_gated = "rms_norm_eps" in config or activation in ("silu", "swish", "swiglu")

    def number(self, *names: str, default: int | None = None) -> int:
        """The first of them that is given."""
        for name in names:
            if (value := self.config.get(name)) is not None and value != 0:
                if type(value) is not int or not 0 < value < 2**31:
                    raise ArgumentError(f"{name} must be a positive integer, not {value!r}")
                return value
        if default is None:
            raise ArgumentError(f"it gives no {names[0]}")
        return default

    def weights(self) -> Iterator[Weight]:
        yield from self._attention()
        experts, hidden = self.number(*EXPERTS, default=0), self._hidden
        dense = self.number(
            "intermediate_size_mlp", "intermediate_size", "n_inner", "ffn_dim", default=0
        )
        has_dense = self.config.get("mlp_only_layers") or self.config.get("first_k_dense_replace")
        period = self.number("decoder_sparse_step", "interleave_moe_layer_step", default=1)
        if not experts or has_dense or period > 1:
            usual = self.number("intermediate_size") if self._is_gated and not dense else 4 * hidden
            yield from self._feed_forward("", dense or usual)
        if experts:
            width = self.number("moe_intermediate_size", "intermediate_size")
            yield Weight("router", experts, hidden)
            yield from self._feed_forward("experts ", width, experts)
            shared = width * self.number("n_shared_experts", default=0)
            if shared := self.number("shared_expert_intermediate_size", default=shared):
                yield from self._feed_forward("shared ", shared)
        if words := self.number("vocab_size", default=0):
            yield Weight("head", cdiv(words, self._ranks), hidden)

    def _attention(self) -> Iterator[Weight]:
        hidden, heads = self._hidden, self.number("num_attention_heads", "n_head")
        ours = self._share(heads, "attention heads")
        if rank := self.number("kv_lora_rank", default=0):
            yield from self._latent_attention(ours, rank)
            return
        width = self.number("head_dim", default=max(hidden // heads, 1))
        shared = 1 if self.config.get("multi_query") else heads
        shared = self.number("num_key_value_heads", default=shared)
        # With more ranks than key-value heads, each rank has a copy of one.
        kv = width * (1 if self._ranks % shared == 0 else self._share(shared, "key-value heads"))
        has_bias = self._has_bias("attention_bias")
        qkv_bias = has_bias or self.config.get("model_type") in QKV_BIASED
        parts = (
            {"qkv": ours * width + 2 * kv} if self._is_fused else {"q": ours * width, "k, v": kv}
        )
        yield from (Weight(name, n, hidden, qkv_bias) for name, n in parts.items())
        yield Weight("out", hidden, ours * width, has_bias)

    def _latent_attention(self, heads: int, rank: int) -> Iterator[Weight]:
        plain, rotary, value = map(
            self.number, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        )
        if query_rank := self.number("q_lora_rank", default=0):
            yield Weight("q down", query_rank, self._hidden)
        yield Weight("q", heads * (plain + rotary), query_rank or self._hidden)
        yield Weight("kv down", rank + rotary, self._hidden)
        yield Weight("kv", heads * (plain + value), rank)
        yield Weight("out", self._hidden, heads * value)

    def _feed_forward(self, owner: str, width: int, experts: int = 0) -> Iterator[Weight]:
        ours = self._share(width, f"{owner}intermediate size")
        has_bias, sides = self._has_bias("mlp_bias"), 1 + (self._is_gated and self._is_fused)
        yield Weight(f"{owner}up", sides * ours, self._hidden, has_bias, experts)
        yield Weight(f"{owner}down", self._hidden, ours, has_bias, experts)

    def _has_bias(self, name: str) -> bool:
        """The models from before gating have one throughout."""
        return bool(self.config.get(name, self.config.get("bias", not self._is_gated)))

    def _share(self, count: int, what: str) -> int:
        if count % self._ranks:
            raise ArgumentError(f"--tp {self._ranks} does not divide the {what}, {count}")
        return count // self._ranks
