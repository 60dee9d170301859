"""`from_pretrained` goes from a folder or a hub name to a model that runs on our ops."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from tilewright._core.errors import ArgumentError
from tilewright._core.patches import LOADER
from tilewright._gpu.probe import current_gpu
from tilewright._models import internals
from tilewright._models.classes import experts_per_token, named_class
from tilewright._models.config_file import with_modelopt_file
from tilewright._models.convert import convert
from tilewright._models.methods import MODELOPT_FILE, read_quantisation, stated_quantisation

HUB_OPTIONS = {"cache_dir", "force_download", "local_files_only", "proxies", "revision"}
HUB_OPTIONS |= {"subfolder", "token"}
FOR_THE_MODEL = ("dtype", "torch_dtype", "attn_implementation", "experts_implementation")


def from_pretrained(model: str | os.PathLike[str], **kwargs: Any) -> Any:
    """Load a transformers model whose linear layers, quantised or not, call our ops.

    It runs AWQ, GPTQ, compressed-tensors and fp8 checkpoints. Any other scheme, and any tensor that
    the model has no place for, is refused by name. A folder that PEFT has saved gives its base
    model with the adapter loaded. `kwargs` are transformers' own. With no `device_map`, the model
    goes to the GPU.
    """
    transformers = _transformers()
    from tilewright._models import adapters  # which imports it

    if "quantization_config" in kwargs:
        raise ArgumentError("from_pretrained runs checkpoints as they are, and quantises nothing")
    name, wants_info = os.fspath(model), kwargs.pop("output_loading_info", False)
    base = adapters.base_of(name, _hub_options(kwargs))
    if base is None:
        loaded, info = _load(transformers, name, kwargs)
    else:
        of_base = {k: v for k, v in kwargs.items() if k not in ("revision", "subfolder")}
        of_base |= {"revision": base.revision} if base.revision else {}
        loaded, info = _load(transformers, base.name, of_base)
        adapters.load_onto(loaded, name, _hub_options(kwargs))
    if kwargs.get("device_map") is None and (gpu := current_gpu()):
        loaded.to(gpu)
    return (convert(loaded), info) if wants_info else convert(loaded)


def _hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name in HUB_OPTIONS}


def _load(transformers: Any, name: str, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Load a whole model, and give it with transformers' report of its tensors."""
    from tilewright._models import accounting, checkpoint, quantiser  # which import transformers

    hub_options = _hub_options(kwargs)
    with _blaming_the_config():
        config, kwargs = _config(transformers, name, kwargs)
        document = config.to_dict() | {
            "text_config": config.get_text_config(decoder=True).to_dict()
        }
    find_file = partial(checkpoint.optional_file, name, MODELOPT_FILE, hub_options)
    document = with_modelopt_file(document, find_file)
    quantisation = read_quantisation(document)
    if quantisation:
        quantisation.check_that_it_runs()
    kind = named_class(transformers, config) or transformers.AutoModelForCausalLM
    with _blaming_the_config():
        skeleton = _without_weights(kind, config, kwargs.get("trust_remote_code"))
    how = (kwargs.get("variant"), kwargs.get("use_safetensors"))
    files = [] if kwargs.get("gguf_file") else checkpoint.files_of(name, hub_options, *how)
    saved = checkpoint.Checkpoint(files, kwargs.get("weights_only", True))
    may_mismatch = bool(kwargs.get("ignore_mismatched_sizes"))
    with LOADER.guard():
        internals.check(skeleton)
    if LOADER.fault:
        account = accounting.account_for_plain(saved, quantisation)
    else:
        mapping = kwargs.get("key_mapping")
        account = accounting.account_for(skeleton, saved, quantisation, mapping, may_mismatch)
    if quantisation:
        stated = stated_quantisation(document)
        config.quantization_config = {"quant_method": quantiser.METHOD, "checkpoint": stated}
    else:
        _drop_empty_quantisation(config)
    token = quantiser.LOAD.set(quantiser.Load(saved, account))
    try:
        loaded, info = kind.from_pretrained(name, config=config, output_loading_info=True, **kwargs)
    finally:
        quantiser.LOAD.reset(token)
    # transformers has given these random values, for a new head that is to be trained.
    if quantisation and info["missing_keys"]:
        raise ArgumentError(f"{min(info['missing_keys'])} is not in the checkpoint")
    if LOADER.fault and info["unexpected_keys"]:
        raise ArgumentError(f"{min(info['unexpected_keys'])} is no tensor of this model")
    return loaded, info


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ArgumentError("from_pretrained needs `pip install transformers`") from None
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise ArgumentError(f"from_pretrained needs transformers 5, not {transformers.__version__}")
    return transformers


@contextmanager
def _blaming_the_config() -> Iterator[None]:
    """transformers checks a config's values by using them, and so raises errors of any kind."""
    try:
        yield
    except (OSError, ImportError, ArgumentError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        if isinstance(error, KeyError):
            cause = f"it does not know {cause}"
        raise ArgumentError(f"transformers cannot use the model's config: {cause}") from error


def _config(transformers: Any, model: str, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Read the config, and return it with the keywords that are left for the model."""
    if kwargs.get("config") is not None:
        return copy.deepcopy(kwargs.pop("config")), kwargs
    own = {name: value for name, value in kwargs.items() if name not in FOR_THE_MODEL}
    config, unused = transformers.AutoConfig.from_pretrained(
        model, return_unused_kwargs=True, **own
    )
    wanted = {*unused, *HUB_OPTIONS, *FOR_THE_MODEL, "trust_remote_code"} - {"config"}
    return config, {name: value for name, value in kwargs.items() if name in wanted}


def _without_weights(kind: Any, config: Any, trust_remote_code: bool | None) -> Any:
    config = copy.deepcopy(config)
    with torch.device("meta"):
        if hasattr(kind, "from_config"):  # an Auto class
            model = kind.from_config(config, trust_remote_code=trust_remote_code)
        else:
            model = kind(config)
    for path, module in model.named_modules():
        if path.endswith(".experts") and isinstance(getattr(module, "num_experts", None), int):
            chosen = experts_per_token(model, path) or 0
            if chosen > module.num_experts:
                raise ArgumentError(
                    f"a token cannot choose {chosen} of {module.num_experts} experts"
                )
    return model


def _drop_empty_quantisation(config: Any) -> None:
    """transformers refuses `"quantization_config": {}`."""
    for holder in (config, config.get_text_config(decoder=True)):
        vars(holder).pop("quantization_config", None)
