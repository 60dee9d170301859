"""Holds every use of the private parts of transformers' `generate`."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor
from transformers.generation import GenerationMixin, utils

from tilewright._core.errors import ArgumentError
from tilewright._core.patches import GENERATION

CACHE_NAMES = ("cache", "past_key_values")  # newer releases have the first
# A model that has its own does something between two steps, which ours would leave out.
BETWEEN_STEPS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_sample")


class Withheld(NamedTuple):
    """The arguments of `generate` that it passes to its own loops, and not to a custom one."""

    streamer: Any = None
    assistant_model: Any = None
    synced_gpus: bool = False
    inputs_tensor: Tensor | None = None


def withheld_arguments(model: Any) -> Withheld:
    """Read them from the frame of the `generate` that has called us."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not inspect.unwrap(GenerationMixin.generate).__code__:
        frame = frame.f_back
    if frame is None:
        raise ArgumentError("decode is for model.generate(..., custom_generate=tilewright.decode)")
    given = frame.f_locals
    withheld = Withheld(given["streamer"], given["assistant_model"], bool(given["synced_gpus"]))
    with GENERATION.guard():
        usual = model._extract_generation_mode_kwargs(None, {}, given["synced_gpus"], None, None)
        return withheld._replace(
            synced_gpus=usual["synced_gpus"], inputs_tensor=given["inputs_tensor"]
        )
    return withheld


def check() -> None:
    """Raise if transformers lacks anything that our own loop uses."""
    wanted = ["self", "input_ids", "generation_config", "model_kwargs"]
    if list(inspect.signature(GenerationMixin._prefill).parameters)[:4] != wanted:
        raise TypeError("_prefill takes other arguments")
    for name in BETWEEN_STEPS:
        getattr(GenerationMixin, name)


def run_own_loop(model: Any, input_ids: Tensor, withheld: Withheld, **kwargs: Any) -> Any:
    """Run the loop that `generate` would have, without `custom_generate`."""
    config = kwargs["generation_config"]
    kind = config.get_generation_mode(withheld.assistant_model)
    loop = getattr(type(model), utils.GENERATION_MODES_MAPPING[kind], None)
    if loop is None:
        raise ArgumentError(f"{kind.value} has a custom_generate of its own, so it takes no other")
    given = {name: value for name, value in withheld._asdict().items() if value is not None}
    model._validate_generation_mode(kind, config, given)
    wanted = inspect.signature(loop).parameters
    return loop(model, input_ids, **{n: v for n, v in given.items() if n in wanted}, **kwargs)


def prefill(model: Any, input_ids: Tensor, config: Any, model_kwargs: dict[str, Any]) -> Tensor:
    """Put the prompt into the cache among `model_kwargs`, and give its last token's logits."""
    logits: Tensor = model._prefill(input_ids, config, model_kwargs).logits
    return logits[:, -1]


def pad_token(config: Any) -> int:
    """Give the token that follows a sequence's end, which is the end token unless one is set."""
    token = config._pad_token_tensor
    return 0 if token is None else int(token)


def has_own_steps(model: Any) -> bool:
    """PEFT's prompt tuning replaces such a method on the model itself."""
    methods = {name: getattr(getattr(model, name), "__func__", None) for name in BETWEEN_STEPS}
    return any(method is not getattr(GenerationMixin, name) for name, method in methods.items())


def has_hooks(module: Any) -> bool:
    """Whether someone's Python runs with a module. transformers' own only records, if asked."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    homes = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return not all(home.startswith("transformers.") for home in homes)
