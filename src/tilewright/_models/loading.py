"""`from_pretrained` goes from a folder or a hub name to a model that runs on our ops."""

import copy
import os
from typing import Any

from tilewright._core.errors import ArgumentError
from tilewright._gpu.probe import current_gpu
from tilewright._models.classes import named_class
from tilewright._models.convert import convert
from tilewright._models.schemes import schemes_of

# The config's reader and the model's both want these.
FOR_BOTH = {"cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"}
FOR_BOTH |= {"token", "trust_remote_code"}
FOR_THE_MODEL = ("dtype", "torch_dtype", "attn_implementation", "experts_implementation")


def from_pretrained(model: str | os.PathLike[str], **kwargs: Any) -> Any:
    """This loads a transformers model whose linear layers, quantised or not, call our ops.

    It runs AWQ, GPTQ, compressed-tensors and fp8 checkpoints, and refuses any other scheme before
    it reads a weight. `kwargs` are transformers' own. With no `device_map`, it goes to the GPU.
    """
    transformers = _transformers()
    if "quantization_config" in kwargs:
        raise ArgumentError("from_pretrained runs checkpoints as they are, and quantises nothing")
    config, kwargs = _config(transformers, os.fspath(model), kwargs)
    holders = (config, config.get_text_config(decoder=True))
    scheme = next(filter(None, (getattr(c, "quantization_config", None) for c in holders)), None)
    if scheme:
        from tilewright._models.quantiser import METHOD  # which registers it

        schemes_of(scheme := scheme.to_dict() if hasattr(scheme, "to_dict") else scheme)
        config.quantization_config = {"quant_method": METHOD, "checkpoint": scheme}
    wants_info = kwargs.pop("output_loading_info", False)
    kind = named_class(transformers, config) or transformers.AutoModelForCausalLM
    loaded, info = kind.from_pretrained(
        os.fspath(model), config=config, output_loading_info=True, **kwargs
    )
    # transformers would give such layers random weights, with a warning.
    is_quantised = scheme or any(key.endswith(".qweight") for key in info["unexpected_keys"])
    if is_quantised and info["missing_keys"]:
        cause = "is in no form that tilewright reads" if scheme else "has no quantization_config"
        raise ArgumentError(f"{min(info['missing_keys'])} is not in the checkpoint, or {cause}")
    if kwargs.get("device_map") is None and (gpu := current_gpu()):
        loaded.to(gpu)
    return (convert(loaded), info) if wants_info else convert(loaded)


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ArgumentError("from_pretrained needs `pip install transformers`") from None
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise ArgumentError(f"from_pretrained needs transformers 5, not {transformers.__version__}")
    return transformers


def _config(transformers: Any, model: str, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The keywords that are left for the model come with it."""
    if kwargs.get("config") is not None:
        return copy.deepcopy(kwargs.pop("config")), kwargs
    own = {name: value for name, value in kwargs.items() if name not in FOR_THE_MODEL}
    config, unused = transformers.AutoConfig.from_pretrained(
        model, return_unused_kwargs=True, **own
    )
    wanted = {*unused, *FOR_BOTH, *FOR_THE_MODEL} - {"config"}
    return config, {name: value for name, value in kwargs.items() if name in wanted}
