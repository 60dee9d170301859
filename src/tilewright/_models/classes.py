"""Reads facts off the classes and modules that transformers has for a model."""

import re
from typing import Any

# What configs and routers call the number of experts that a token chooses.
TOP_K_FIELDS = ["num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk"]
TOP_K_FIELDS += ["moe_top_k", "moe_k", "num_selected_experts", "experts_per_token"]


def named_class(transformers: Any, config: Any) -> Any:
    """Find the class that a config names, or None if transformers has none such for this kind."""
    for name in config.architectures or ():
        if getattr(named := getattr(transformers, name, None), "config_class", 0) is type(config):
            return named
    return None


def target_classes(module: Any) -> set[str]:
    """Name the classes by which a quantisation may target a module. Experts count as Linear too."""
    return {kind.__name__ for kind in type(module).__mro__} | {"Linear"}


def experts_per_token(model: Any, path: str) -> int | None:
    """Find how many of the experts at `path` a token chooses. The result is None if unknown."""
    block = model.get_submodule(path.rpartition(".")[0])
    stated = [getattr(module, "top_k", None) for module in block.modules()]
    config = model.config.get_text_config()
    stated += [getattr(config, name, None) for name in TOP_K_FIELDS]
    routers = (re.search(r"Top(\d)Router", type(module).__name__) for module in block.modules())
    stated += [int(router[1]) for router in routers if router]
    return next((count for count in stated if type(count) is int), None)
