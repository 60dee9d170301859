"""Where transformers cannot build a model, its weights are guessed from its config's fields."""

from collections.abc import Iterator
from typing import Any

from tilewright._core.columns import cdiv
from tilewright._core.errors import ArgumentError
from tilewright._workloads.weights import Weight, share, share_of_key_value_heads

HIDDEN = ("hidden_size", "n_embd", "d_model")
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
# Whose configs do not say that Q, K and V have a bias.
QKV_BIASED = ("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl")


class Model:
    def __init__(self, config: dict[str, Any], ranks: int, is_fused: bool) -> None:
        self.config, self._ranks, self._is_fused = config, ranks, is_fused
        self._hidden = self.number(*HIDDEN)
        activation = str(config.get("hidden_act") or config.get("activation_function"))
        self._is_gated = "rms_norm_eps" in config or activation in ("silu", "swish", "swiglu")

    def number(self, *names: str, default: int | None = None) -> int:
        """The first of the names that is given counts."""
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
        ours = share(heads, self._ranks, "attention heads")
        if rank := self.number("kv_lora_rank", default=0):
            yield from self._latent_attention(ours, rank)
            return
        width = self.number("head_dim", default=max(hidden // heads, 1))
        shared = 1 if self.config.get("multi_query") else heads
        shared = self.number("num_key_value_heads", default=shared)
        kv = width * share_of_key_value_heads(shared, self._ranks)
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
        ours = share(width, self._ranks, f"{owner}intermediate size")
        has_bias, sides = self._has_bias("mlp_bias"), 1 + (self._is_gated and self._is_fused)
        routing = (experts, experts and self.number("num_experts_per_tok"))
        yield Weight(f"{owner}up", sides * ours, self._hidden, has_bias, *routing)
        yield Weight(f"{owner}down", self._hidden, ours, has_bias, *routing)

    def _has_bias(self, name: str) -> bool:
        """The models from before gating have one throughout."""
        return bool(self.config.get(name, self.config.get("bias", not self._is_gated)))
