"""A config names the class of its model, which transformers may have."""

from typing import Any


def named_class(transformers: Any, config: Any) -> Any:
    """The result is None if transformers has none of that name for this kind of config."""
    for name in config.architectures or ():
        if getattr(named := getattr(transformers, name, None), "config_class", 0) is type(config):
            return named
    return None
