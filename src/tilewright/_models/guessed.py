"""Builds a model's layers from its config's usual fields, where transformers cannot."""

from math import prod
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from tilewright._core.errors import ArgumentError

HIDDEN = ("hidden_size", "n_embd", "d_model")
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
WIDTH = ("intermediate_size_mlp", "intermediate_size", "n_inner", "ffn_dim")
# Whose configs do not say that Q, K and V have a bias.
QKV_BIASED = ("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl")


class GuessedModel(nn.Module):
    """One layer of each kind, on the meta device, with the names and methods of transformers'."""

    _keep_in_fp32_modules = ()

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__()
        self._fields = fields
        self._hidden = self._number(*HIDDEN)
        activation = str(fields.get("hidden_act") or fields.get("activation_function"))
        self._is_gated = "rms_norm_eps" in fields or activation in ("silu", "swish", "swiglu")
        heads = self._number("num_attention_heads", "n_head")
        shared = self._number(
            "num_key_value_heads", default=1 if fields.get("multi_query") else heads
        )
        self.config: Any = SimpleNamespace(
            hidden_size=self._hidden,
            num_attention_heads=heads,
            num_key_value_heads=shared,
            is_encoder_decoder=False,
            get_text_config=lambda: self.config,
        )
        layers = [nn.ModuleDict({"mlp": mlp}) for mlp in self._feed_forwards()]
        layers[0] = nn.ModuleDict({"self_attn": self._attention(heads, shared), **layers[0]})
        self.model = nn.ModuleDict({"layers": nn.ModuleList(layers)})
        words = self._number("vocab_size", default=0)
        self.lm_head = _linear(words, self._hidden) if words else None

    def get_output_embeddings(self) -> nn.Linear | None:
        return self.lm_head

    def _number(self, *names: str, default: int | None = None) -> int:
        """Read the first of these fields that is given."""
        for name in names:
            value = self._fields.get(name)
            if value is not None and value != 0:
                if type(value) is not int or not 0 < value < 2**31:
                    raise ArgumentError(f"{name} must be a positive integer, not {value!r}")
                return value
        if default is None:
            raise ArgumentError(f"it gives no {names[0]}")
        return default

    def _has_bias(self, name: str) -> bool:
        """Whether some layers have a bias. The models from before gating have one throughout."""
        return bool(self._fields.get(name, self._fields.get("bias", not self._is_gated)))

    def _attention(self, heads: int, shared: int) -> nn.Module:
        hidden, rank = self._hidden, self._number("kv_lora_rank", default=0)
        if rank:
            return self._latent_attention(heads, rank)
        width = self._number("head_dim", default=max(hidden // heads, 1))
        has_bias = self._has_bias("attention_bias")
        qkv_bias = has_bias or self._fields.get("model_type") in QKV_BIASED
        counts = {"q_proj": heads, "k_proj": shared, "v_proj": shared}
        layers = {name: _linear(count * width, hidden, qkv_bias) for name, count in counts.items()}
        return nn.ModuleDict(layers | {"o_proj": _linear(hidden, heads * width, has_bias)})

    def _latent_attention(self, heads: int, rank: int) -> nn.Module:
        sizes = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        plain, rotary, value = map(self._number, sizes)
        hidden, query_rank = self._hidden, self._number("q_lora_rank", default=0)
        layers = nn.ModuleDict()
        if query_rank:
            layers["q_a_proj"] = _linear(query_rank, hidden)
        layers["q_b_proj"] = _linear(heads * (plain + rotary), query_rank or hidden)
        layers["kv_a_proj_with_mqa"] = _linear(rank + rotary, hidden)
        layers["kv_b_proj"] = _linear(heads * (plain + value), rank)
        layers["o_proj"] = _linear(hidden, heads * value)
        return layers

    def _feed_forwards(self) -> list[nn.Module]:
        """Make a dense block, a mixture of experts, or both."""
        blocks, experts = [], self._number(*EXPERTS, default=0)
        has_dense = self._fields.get("mlp_only_layers") or self._fields.get("first_k_dense_replace")
        period = self._number("decoder_sparse_step", "interleave_moe_layer_step", default=1)
        if not experts or has_dense or period > 1:
            width = self._number(*WIDTH, default=0)
            if not width:
                width = self._number("intermediate_size") if self._is_gated else 4 * self._hidden
            blocks.append(self._dense(width))
        if experts:
            blocks.append(self._mixture(experts))
        return blocks

    def _dense(self, width: int) -> nn.Module:
        has_bias = self._has_bias("mlp_bias")
        names = ("gate_proj", "up_proj") if self._is_gated else ("up_proj",)
        layers = {name: _linear(width, self._hidden, has_bias) for name in names}
        return nn.ModuleDict(layers | {"down_proj": _linear(self._hidden, width, has_bias)})

    def _mixture(self, count: int) -> nn.Module:
        hidden, width = self._hidden, self._number("moe_intermediate_size", "intermediate_size")
        experts: Any = nn.Module()
        experts.top_k, experts.is_transposed = self._number("num_experts_per_tok"), False
        experts.gate_up_proj = _parameter(count, 2 * width if self._is_gated else width, hidden)
        experts.down_proj = _parameter(count, hidden, width)
        block = nn.ModuleDict({"gate": _linear(count, hidden), "experts": experts})
        shared = width * self._number("n_shared_experts", default=0)
        shared = self._number("shared_expert_intermediate_size", default=shared)
        if shared:
            block["shared_experts"] = self._dense(shared)
        return block


def _linear(n: int, k: int, has_bias: bool = False) -> nn.Linear:
    _check_size(n, k)
    return nn.Linear(k, n, has_bias, device="meta")


def _parameter(*shape: int) -> nn.Parameter:
    _check_size(*shape)
    return nn.Parameter(torch.empty(shape, device="meta"))


def _check_size(*shape: int) -> None:
    if prod(shape) >= 2**60:
        raise ArgumentError(
            f"its sizes make a weight of {'x'.join(map(str, shape))}, which cannot be"
        )
