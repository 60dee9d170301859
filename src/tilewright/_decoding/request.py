"""Reads one call of `generate`, and refuses by name whatever the replayed loop would get wrong."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EosTokenCriteria, MaxLengthCriteria, StaticCache, cache_utils
from transformers.generation import GenerationMode

from tilewright._decoding import internals
from tilewright._decoding.internals import Withheld
from tilewright._gpu.probe import capturing, probe

LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")
INPUTS = ("attention_mask", "position_ids", "use_cache", "logits_to_keep", *internals.CACHE_NAMES)
OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


class NotUnderstoodError(Exception):
    """The request is for transformers' own loop. The message says why."""


def require(holds: object, or_else: str) -> None:
    if not holds:
        raise NotUnderstoodError(or_else)


class Request:
    """A prompt, its cache, and when to stop. Making one changes nothing."""

    def __init__(
        self, model: Any, input_ids: Tensor, criteria: Any, config: Any, inputs: dict[str, Any]
    ) -> None:
        for name, value in inputs.items():
            require(name in INPUTS or value is None or value is False, f"the model takes {name}")
        self.cache_name = next((n for n in internals.CACHE_NAMES if inputs.get(n) is not None), "")
        require(self.cache_name and config.use_cache, "it keeps no cache of keys and values")
        self.cache = inputs[self.cache_name]
        self.layer_count = _count_layers(model, self.cache)

        self.mask: Tensor | None = inputs.get("attention_mask")
        positions = inputs.get("position_ids")
        require(positions is not None and positions.dim() == 2, "its positions are not plain")
        assert positions is not None
        length = input_ids.shape[1]
        lengths = {positions.shape[1], length, length if self.mask is None else self.mask.shape[1]}
        is_whole = len(lengths) == 1 and self.cache.get_seq_length() < length
        require(is_whole, "input_ids do not hold the cached tokens and at least one more")
        self.last_positions: Tensor = positions[:, -1:]

        self.max_length, self.end_tokens = _read_criteria(criteria)
        self.pad_token = internals.pad_token(config)
        text = model.config.get_text_config(decoder=True)
        require(0 <= self.pad_token < text.vocab_size, "its pad token is outside the vocabulary")
        # The graph runs a step ahead, where a table of positions may have ended.
        most = getattr(text, "max_position_embeddings", None) or self.max_length
        require(self.max_length <= most, "max_length is past the model's last position")


def check_options(config: Any, withheld: Withheld) -> None:
    kind = config.get_generation_mode(withheld.assistant_model)
    require(kind in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE), f"it uses {kind.value}")
    require(not withheld.synced_gpus, "its GPUs must keep in step")
    require(not config.disable_compile, "disable_compile is set")
    for name in OUTPUTS:
        require(not (config.return_dict_in_generate and getattr(config, name)), f"{name} is set")


def check_model(model: Any) -> None:
    kind = type(model).__name__
    require(probe(model.device), f"the model is on {model.device}")
    require(not capturing(model.device), "a CUDA graph is being captured")
    require(not model.config.is_encoder_decoder, f"{kind} has an encoder")
    require(not internals.has_own_steps(model), f"{kind} prepares its own inputs for each step")
    require(len(set(getattr(model, "hf_device_map", {}).values())) < 2, "it spans several devices")
    for name, module in model.named_modules():
        if module.training or internals.has_hooks(module):
            fault = "is in training mode" if module.training else "has a hook"
            raise NotUnderstoodError(f"{name or kind} {fault}")


def _count_layers(model: Any, cache: Any) -> int:
    """Count the layers of keys and values, if a model and its cache have no other kind."""
    require(type(cache) in (DynamicCache, StaticCache), f"its cache is a {type(cache).__name__}")
    require(not cache.offloading, "its cache is offloaded")
    usual = DynamicCache(config=model.config.get_text_config(decoder=True))
    for kind in {type(layer) for layer in (*cache.layers, *usual.layers)}:
        is_plain = kind.__name__ in LAYERS and kind.__module__ == cache_utils.__name__
        require(is_plain, f"its cache has a {kind.__name__}")
    counter = getattr(cache_utils.StaticLayer(1), "cumulative_length", None)
    require(isinstance(counter, Tensor), "this transformers is too old")
    return len(usual.layers)


def _read_criteria(criteria: Any) -> tuple[int, list[int]]:
    """Give the length at which every sequence stops, and the tokens at which one does."""
    lengths, end_tokens = [], []
    for criterion in criteria:
        if type(criterion) is MaxLengthCriteria:
            lengths.append(criterion.max_length)
        elif type(criterion) is EosTokenCriteria:
            end_tokens += torch.as_tensor(criterion.eos_token_id).flatten().tolist()
        else:
            raise NotUnderstoodError(f"it stops by {type(criterion).__name__}")
    require(lengths, "it has no max_length")
    return min(lengths), end_tokens
