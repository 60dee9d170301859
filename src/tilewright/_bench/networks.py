"""Each of these builds a model with random weights, and gives a function and its arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Arguments = tuple[Tensor, ...]
# With a list of arguments, a step is one call for each.
Network = tuple[torch.nn.Module, Callable[..., Tensor], Arguments | list[Arguments]]

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
DECODE_CONTEXT = 1024


def resnet50(batch: str = "64") -> Network:
    return _from_torchvision("resnet50", int(batch))


def mobilenet(batch: str) -> Network:
    return _from_torchvision("mobilenet_v3_large", int(batch))


def convnext() -> Network:
    return _from_torchvision("convnext_tiny", 64)


def _from_torchvision(
    name: str, batch: int, **options: Any
) -> tuple[torch.nn.Module, Any, Arguments]:
    from torchvision import models

    model = models.get_model(name, **options).to(memory_format=torch.channels_last).eval()
    return model, model, (torch.randn(batch, 3, 224, 224).to(memory_format=torch.channels_last),)


def resnet50_training() -> Network:
    return _classifier_training("resnet50")


def convnext_training() -> Network:
    """Build it with no stochastic depth, so that the gradients can be compared."""
    return _classifier_training("convnext_tiny", stochastic_depth_prob=0.0)


def _classifier_training(name: str, **options: Any) -> Network:
    model, _, (images,) = _from_torchvision(name, 64, **options)
    labels = torch.randint(1000, (len(images),))

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(model(images).float(), labels)

    return model.train(), loss, (images, labels)


def sdxl_vae() -> Network:
    """Build SDXL's VAE, which decodes one image of 1,024 by 1,024 pixels."""
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    model = model.to(memory_format=torch.channels_last).eval()
    return model, lambda latents: model.decode(latents).sample, (torch.randn(1, 4, 128, 128),)


def unet_training() -> Network:
    """Build Stable Diffusion 1.5's U-Net, with four latents of 64 by 64."""
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(cross_attention_dim=768).train()

    def loss(latents: Tensor, steps: Tensor, text: Tensor, noise: Tensor) -> Tensor:
        predicted = model(latents, steps, text).sample
        return torch.nn.functional.mse_loss(predicted.float(), noise.float())

    latents, noise = torch.randn(2, 4, 4, 64, 64)
    return model, loss, (latents, torch.randint(1000, (4,)), torch.randn(4, 77, 768), noise)


def wan_vae() -> Network:
    """Build Wan's VAE, whose decoder makes one frame of 480 by 832 pixels."""
    from diffusers import AutoencoderKLWan

    model = AutoencoderKLWan().decoder.eval()
    return model, model, (torch.randn(1, 16, 1, 60, 104),)


def wav2vec2() -> Network:
    """Build wav2vec2-base, with eight clips of ten seconds."""
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    model = Wav2Vec2Model(Wav2Vec2Config(**unmasked())).eval()
    return model, lambda sound: model(sound).last_hidden_state, (torch.randn(8, 160_000),)


def vit(batch: str = "64") -> Network:
    from transformers import ViTConfig, ViTForImageClassification

    model = ViTForImageClassification(ViTConfig(num_labels=1000, **unmasked())).eval()
    return model, lambda images: model(images).logits, (torch.randn(int(batch), 3, 224, 224),)


def bert(batch: str = "32", *lengths: str) -> Network:
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(**unmasked()), add_pooling_layer=False).eval()
    shapes = [(int(batch), int(length)) for length in lengths or ["512"]]
    calls: list[Arguments] = [(torch.randint(model.config.vocab_size, shape),) for shape in shapes]
    return model, lambda words: model(words).last_hidden_state, calls


def llama_prefill() -> Network:
    return _llama_layers(batch=1, tokens=2048, context=0)


def llama_decode() -> Network:
    return _llama_layers(batch=16, tokens=1, context=DECODE_CONTEXT)


def gpt2_training() -> Network:
    from transformers import GPT2Config, GPT2LMHeadModel

    # Without dropout, so that the gradients can be compared.
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(**dropouts, use_cache=False, **unmasked())
    model, words = GPT2LMHeadModel(config).train(), torch.randint(config.vocab_size, (8, 1025))

    def loss(words: Tensor) -> Tensor:
        logits = model(words[:, :-1]).logits.flatten(0, 1).float()
        return torch.nn.functional.cross_entropy(logits, words[:, 1:].flatten())

    return model, loss, (words,)


def unmasked() -> dict[str, str]:
    """Attention runs as it does eagerly on a batch with no padding.

    Under a trace or a capture, transformers adds a mask that hides nothing, and for BERT and ViT
    that turns a fused attention into fp32 products. It adds none under a new name.
    """
    from transformers import AttentionInterface

    AttentionInterface.register("unmasked", AttentionInterface()["sdpa"])
    return {"attn_implementation": "unmasked"}


class _FullCache(torch.nn.Module):
    """The keys and values have a fixed length, and each step writes the last of them."""

    def __init__(self, layers: int, *shape: int) -> None:
        super().__init__()
        for index in range(2 * layers):
            self.register_buffer(f"entries_{index}", torch.randn(shape))

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> list[Tensor]:
        kept = [getattr(self, f"entries_{2 * layer + index}") for index in (0, 1)]
        kept[0][:, :, -1:], kept[1][:, :, -1:] = keys, values
        return kept


def _llama_layers(batch: int, tokens: int, context: int) -> Network:
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(**LLAMA_3_8B, num_hidden_layers=2, vocab_size=8)
    model = LlamaModel(config).eval()
    heads = (batch, config.num_key_value_heads, context, config.head_dim)
    model.cache = _FullCache(len(model.layers), *heads) if context else None

    def forward(x: Tensor, positions: Tensor) -> Tensor:
        angles = model.rotary_emb(x, positions)
        for layer in model.layers:
            x = layer(x, position_embeddings=angles, past_key_values=model.cache)
        return x

    positions = context + torch.arange(tokens)[None]
    return model, forward, (torch.randn(batch, tokens, config.hidden_size), positions)
