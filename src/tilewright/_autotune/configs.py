"""A user's config is a `triton.Config`, or for a function a dict. The search knows it by name."""

from collections.abc import Iterable, Mapping
from typing import Any

from tilewright._core.trial import Candidate
from tilewright._triton.source import describe

Config = Any


def knobs_of(config: Config) -> Mapping[str, Any]:
    return config if isinstance(config, Mapping) else config.all_kwargs()


def named(configs: Iterable[Config]) -> dict[Candidate, Config]:
    """Equal configs become one."""
    candidates: dict[Candidate, Config] = {}
    for config in configs:
        params = {str(name): describe(value) for name, value in knobs_of(config).items()}
        if params.get("num_ctas") == 1:
            del params["num_ctas"]
        if (pre_hook := getattr(config, "pre_hook", None)) is not None:
            params["pre_hook"] = getattr(pre_hook, "__name__", "hook")
        while candidates.setdefault(_candidate(params), config) != config:
            params["variant"] = params.get("variant", 0) + 1  # what sets it apart has no name
    return candidates


def _candidate(params: dict[str, Any]) -> Candidate:
    return Candidate("triton", "config", tuple(sorted(params.items())))
