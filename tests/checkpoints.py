"""The fixture checkpoints, and ways to save edited ones and to write new ones."""

import json

import pytest
import torch
from helpers import FIXTURES, WHERE

import tilewright

transformers = pytest.importorskip("transformers", minversion="5")
safetensors = pytest.importorskip("safetensors.torch")

FOLDER = FIXTURES / "checkpoints"
NAMES = sorted(path.name for path in FOLDER.iterdir())
SIXTEEN_BIT = 0.01  # of the logits' norm


def has_eight_bit_activations(name):
    return name.startswith(("w8a8", "block-fp8"))


def tolerance(name):
    """The libraries round activations as we do. Where a sum differs in its last bits, as on tensor
    cores or after compressed-tensors has widened experts to bf16, such a rounding may flip.
    """
    if not has_eight_bit_activations(name):
        return SIXTEEN_BIT
    return 0.06 if WHERE.type == "cuda" else 0.015 if name.endswith("experts") else 1e-4


def loaded(name, folder=None, **options):
    """In fp32, no activation lands on the other side of a rounding to 8 bits."""
    dtype = torch.float32 if has_eight_bit_activations(name) else "auto"
    return tilewright.from_pretrained(folder or FOLDER / name, dtype=dtype, **options)


def logits_of(model, ids, **inputs):
    with torch.no_grad():
        where = next(model.parameters()).device
        inputs = {name: tensor.to(where) for name, tensor in inputs.items()}
        return model(ids.to(where), use_cache=False, **inputs).logits.float().cpu()


def distance(logits, expected):
    return (logits - expected).norm() / expected.norm()


def error_of(model, name):
    reference = torch.load(FOLDER / name / "reference.pt")
    return distance(logits_of(model, reference["ids"]), reference["logits"])


def contents(folder):
    """A checkpoint's config and tensors. The tensors do not keep the file open."""
    tensors = safetensors.load((folder / "model.safetensors").read_bytes())
    return json.loads((folder / "config.json").read_text()), tensors


def saved(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    own = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
    (folder / "model.safetensors").unlink(missing_ok=True)  # a loaded model may still map it
    safetensors.save_file(own, folder / "model.safetensors", {"format": "pt"})
    return folder


def in_fp8(weight, block=128):
    """The weight's values and scales by block, and the weight that those stand for."""
    n, k = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -k % block, 0, -n % block))
    tiles = padded.unflatten(1, (-1, block)).unflatten(0, (-1, block))
    scale = tiles.abs().amax((1, 3), keepdim=True) / 448
    scale = scale * 2 ** torch.randint(3, scale.shape)  # so that no two blocks can be mistaken
    values = (tiles / scale).to(torch.float8_e4m3fn)
    real = (values.float() * scale).reshape(padded.shape)[:n, :k]
    return values.reshape(padded.shape)[:n, :k], scale[:, 0, :, 0], real


def packed(fields, bits=4):
    """Unsigned fields along the last axis, lowest first, as int32 words."""
    shifts = torch.arange(0, 32, bits)
    return (fields.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).to(torch.int32)


def in_int4(weight, group=32):
    """Fields of 0 to 15 around a zero point of 8, their scales, and the weight that they give."""
    groups = weight.float().unflatten(1, (-1, group))
    scale = (groups.abs().amax(2, keepdim=True) / 7).half().float()
    fields = (groups / scale).round()
    return (fields + 8).flatten(1), scale[..., 0].half(), (fields * scale).flatten(1)


def as_awq(weight):
    fields, scale, real = in_int4(weight)

    def interleaved(by_column):
        return packed(by_column.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    zeros = interleaved(torch.full(scale.T.shape, 8))
    return {"qweight": interleaved(fields.T), "qzeros": zeros, "scales": scale.T}, real


def as_gptq(weight, stored_zero=7):
    fields, scale, real = in_int4(weight)
    zeros = packed(torch.full(scale.T.shape, stored_zero))
    return {"qweight": packed(fields).T, "qzeros": zeros, "scales": scale.T}, real


def as_block_fp8(weight):
    values, scale, real = in_fp8(weight)
    return {"weight": values, "weight_scale_inv": scale}, real


def tiny(kind, auto="AutoModelForCausalLM", **fields):
    config = transformers.AutoConfig.for_model(kind, **fields)
    return getattr(transformers, auto).from_config(config, dtype=torch.float32).eval()


def quantised(model, folder, write, scheme, skips=("lm_head", ".gate")):
    """The config and tensors of the model with its linear layers quantised by `write`.

    The model is given the weights that those stand for, and so becomes the reference.
    """
    layers = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and not path.endswith(skips)
    }
    model.save_pretrained(folder, save_original_format=False)
    config, tensors = contents(folder)
    for path, layer in layers.items():
        own, real = write(layer.weight.data)
        layer.weight = torch.nn.Parameter(real)
        tensors.pop(f"{path}.weight", None)
        tensors |= {f"{path}.{name}": tensor for name, tensor in own.items()}
    return config | {"quantization_config": scheme}, tensors
