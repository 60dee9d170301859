"""These build four layers of a language model from transformers' own classes, as users run them.

A batch is padded, unless its traits have "ones" or "unmasked". With "flex", it uses FlexAttention.
"""

from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import pad

from tilewright import from_pretrained
from tilewright._bench.attention import packed_positions
from tilewright._bench.inference import INT4_GROUP
from tilewright._bench.kernels import records
from tilewright._bench.networks import DECODE_CONTEXT, Network

LAYERS = 4
FIELDS = {
    "hidden": "hidden_size",
    "intermediate": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocabulary": "vocab_size",
}
GEMMA_3_1B = {"hidden_size": 1152, "intermediate_size": 6912, "vocab_size": 262144}
GEMMA_3_1B |= {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512}
LONG_ROW, DOCUMENT_LENGTHS = 8192, (200, 2000)

Traits = tuple[str, ...]


def models() -> dict[str, dict[str, str]]:
    return {row["model"]: row for row in records("models")}


def prefill(name: str, *traits: str) -> Network:
    """As in `generate`, the padding comes first, and the head sees only the last token."""
    model = _model(name, traits).eval()
    words = _words(name, models()[name]["prefill_batch"], models()[name]["tokens"])

    def logits(words: Tensor, mask: Tensor | None = None) -> Any:
        return model(words, attention_mask=mask, logits_to_keep=1).logits

    return model, logits, (words, *(mask.flip(1) for mask in _masks(words, traits)))


def training(name: str, *traits: str) -> Network:
    model = _model(name, traits).train()
    words = _words(name, models()[name]["training_batch"], models()[name]["tokens"])

    def loss(words: Tensor, labels: Tensor, mask: Tensor | None = None) -> Any:
        return model(words, attention_mask=mask, labels=labels, use_cache=False).loss

    masks = _masks(words, traits)
    return model, loss, (words, words.masked_fill(masks[0] == 0, -100) if masks else words, *masks)


def packed_training(name: str, *traits: str) -> Network:
    """transformers finds the documents by their positions."""
    model, words = _model(name, traits).train(), _words(name, 1, LONG_ROW)

    def loss(words: Tensor, positions: Tensor) -> Any:
        return model(words, position_ids=positions, labels=words, use_cache=False).loss

    return model, loss, (words, packed_positions(1, LONG_ROW, *DOCUMENT_LENGTHS))


def gemma_prompt(*traits: str) -> Network:
    """Build Gemma-3-1B, whose first four layers all have its window."""
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    model = Gemma3ForCausalLM(Gemma3TextConfig(**GEMMA_3_1B, **_options(traits))).eval()
    words = torch.randint(model.config.vocab_size, (1, LONG_ROW))

    def logits(words: Tensor, mask: Tensor | None = None) -> Any:
        return model(words, attention_mask=mask, logits_to_keep=1, use_cache=False).logits

    # For FlexAttention, transformers drops a mask of all ones.
    return model, logits, (words,) if "flex" in traits else (words, torch.ones_like(words))


def modern_bert(*traits: str) -> Network:
    from transformers import ModernBertConfig, ModernBertModel

    model = ModernBertModel(ModernBertConfig(**_options(traits))).eval()
    words = torch.randint(model.config.vocab_size, (16, 1024))

    def states(words: Tensor, mask: Tensor) -> Any:
        return model(words, attention_mask=mask).last_hidden_state

    return model, states, (words, *_masks(words, traits))


def decode(name: str, batch: str, *traits: str) -> Network:
    """Every step writes the last place of a `StaticCache`. It may be "awq", or "headless"."""
    return _decode(name, int(batch), DECODE_CONTEXT, DECODE_CONTEXT, traits)


def decode_with_room(name: str, filled: str, capacity: str) -> Network:
    return _decode(name, 1, int(filled), int(capacity), ())


def _decode(name: str, batch: int, filled: int, capacity: int, traits: Traits) -> Network:
    from transformers import StaticCache

    model = (_awq_model(name) if "awq" in traits else _model(name, traits)).eval()
    if "headless" in traits:
        model.lm_head = torch.nn.Identity()
    cache = StaticCache(config=model.config, max_cache_len=capacity)
    words = _words(name, batch, filled)
    mask = pad(_masks(words, ())[0].flip(1), (0, capacity - filled), value=1)
    with torch.no_grad():
        model(words[:, :-1], attention_mask=mask, past_key_values=cache, logits_to_keep=1)

    def step(words: Tensor, mask: Tensor) -> Any:
        logits = model(words, attention_mask=mask, past_key_values=cache).logits
        for layer in cache.layers:
            layer.cumulative_length.sub_(1)
        return logits

    return model, step, (words[:, -1:].clone(), mask)


def config_of(name: str, **others: Any) -> Any:
    import transformers

    row = models()[name]
    fields = {field: int(row[column]) for column, field in FIELDS.items()}
    return getattr(transformers, f"{row['class']}Config")(**fields, **others)


def _model(name: str, traits: Traits = ()) -> Any:
    import transformers

    config = config_of(name, **_options(traits))
    return getattr(transformers, f"{models()[name]['class']}ForCausalLM")(config).bfloat16()


def _options(traits: Traits) -> dict[str, Any]:
    from transformers import AttentionMaskInterface

    attention = "flex_attention" if "flex" in traits else "sdpa"
    AttentionMaskInterface.register("flex_attention", _block_mask)
    return {"num_hidden_layers": LAYERS, "attn_implementation": attention}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _block_mask(
    batch_size: int, q_length: int, kv_length: int, mask_function: Any, **given: Any
) -> Any:
    """Make FlexAttention's mask as transformers does, but with no wait, which a capture forbids."""
    padding = given["attention_mask"]

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        seen = mask_function(batch, head, query, key)
        return seen if padding is None else seen & padding[batch, key]

    create = torch.compile(create_block_mask)
    return create(is_visible, batch_size, None, q_length, kv_length, given["device"])


def _masks(words: Tensor, traits: Traits) -> list[Tensor]:
    """List the tokenizer's mask, if there is one. The longest sequence is twice the shortest."""
    batch, tokens = words.shape
    lengths = torch.linspace(tokens, tokens if "ones" in traits else tokens // 2, batch)
    return [] if "unmasked" in traits else [(torch.arange(tokens) < lengths[:, None]).long()]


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
