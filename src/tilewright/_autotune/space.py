"""The configs that a user offers: `tilewright.space` lists them, and `ConfigSpace` searches them.

A config is a `triton.Config`, or for a function also a dict.
"""

import copy
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import nan
from typing import Any

import triton

from tilewright._core.errors import ArgumentError
from tilewright._core.search.neighbour_guide import Lattice, Limits, NeighbourGuide, PastSearch
from tilewright._core.search.ranking import Estimate
from tilewright._core.search.search import CONTENDER, Guide, working
from tilewright._core.search.stragglers import likeliest_first
from tilewright._core.store.entry import Entry, Scope
from tilewright._core.trial import Candidate
from tilewright._triton.source import describe, digest
from tilewright._tuner.options import Options
from tilewright._tuner.tunable import SearchStart, Space
from tilewright._tuner.winners import DETERMINISTIC

LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
CONFIG_FIELDS = (*LAUNCH_OPTIONS, "pre_hook", "ir_override")

Config = Any


class Point(dict[str, Any]):
    """One value of each knob, by attribute or by name."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the space has no knob {name!r}, only {', '.join(self)}")
        return self[name]


def space(*, where: Callable[[Any], bool] | None = None, **knobs: Any) -> list[triton.Config]:
    """List a Config for every combination of the knobs' values that `where` accepts.

    A knob has a list of values, or a single one. num_warps, num_stages, num_ctas, maxnreg and
    pre_hook go to the Config, and the rest to the kernel. `where` reads `c.BLOCK` or `c["BLOCK"]`.
    """
    choices = {}
    for name, values in knobs.items():
        several = isinstance(values, Iterable) and not isinstance(values, str)
        choices[name] = list(dict.fromkeys(values)) if several else [values]
        if not choices[name]:
            raise ArgumentError(f"the knob {name} has no values")
    configs = []
    for combination in product(*choices.values()):
        point = dict(zip(choices, combination, strict=True))
        if where is None or where(Point({"num_warps": 4, "num_stages": 3} | point)):
            fields = {name: point.pop(name) for name in CONFIG_FIELDS if name in point}
            configs.append(triton.Config(point, **fields))
    if not configs:
        raise ArgumentError("`where` rejects every config of the space")
    return configs


@dataclass
class ConfigSpace(Space):
    """An author's list of configs. A candidate's parameters are its config's knobs."""

    listed: Sequence[Config]
    offered: Sequence[Config]  # those that the pruners leave for this call
    options: Options
    parameters: Collection[str] | None = None  # the kernel's, if the configs are a kernel's
    by_model: Callable[[list[Config]], list[Config]] = list  # orders them, the likeliest first
    tries_first: bool = False  # the first config is the author's best guess

    @cached_property
    def configs(self) -> dict[Candidate, Config]:
        return named(self.offered)

    def config(self, candidate: Candidate) -> Config:
        """Give a candidate's config: the author's own object, or else a changed copy of one."""
        if candidate in self.configs:
            return self.configs[candidate]
        params = set(candidate.params)
        nearest = min(self.configs, key=lambda listed: len(params - set(listed.params)))
        return changed(self.configs[nearest], dict(params - set(nearest.params)))

    def seeds(self) -> list[Estimate]:
        candidates = {id(config): candidate for candidate, config in self.configs.items()}
        ordered = self.by_model(list(self.configs.values()))
        return [Estimate(candidates[id(config)], nan) for config in ordered]

    def neighbours(self, candidate: Candidate) -> list[Candidate]:
        return self._lattice.neighbours(candidate)

    def admits(self, candidate: Candidate) -> bool:
        return candidate in self.configs

    def guide(self, start: SearchStart) -> Guide:
        return self._guide(start)

    def _guide(self, start: SearchStart) -> NeighbourGuide:
        past_searches = list(start.past_searches)
        if self.tries_first:
            past_searches.insert(0, PastSearch(0.0, next(iter(self.configs)), {}))
        # Earlier winners always go first. But slow configs are left out only if no vote is needed.
        if start.effort == "exhaustive" or any(past.is_disputed for past in past_searches):
            past_searches = [replace(past, trials={}) for past in past_searches]
        limits = Limits(self.options.max_trials, self.options.time_budget_s)
        compiled = [candidate for candidate in self.configs if candidate in start.compiled]

        def neighbours(candidate: Candidate) -> list[Candidate]:
            return [c for c in self.neighbours(candidate) if c in compiled or not compiled]

        seeds = compiled or list(self.configs)
        return NeighbourGuide(seeds, past_searches, limits, neighbours, start.results_differ)

    def first_batch(self, start: SearchStart) -> list[Candidate]:
        if not start.in_background:
            return likeliest_first(super().first_batch(start))
        count = self.options.untimed_batch(len(self.configs))
        return (
            list(self.configs)
            if count >= len(self.configs)
            else self._guide(start).spread([], count)
        )

    def scope(self, effort: str) -> Scope:
        """Name the space by two digests: of the list with the limits, and of what is offered."""
        of_list, of_offer = self._digests
        if effort == DETERMINISTIC:  # the order decides
            of_list = of_offer = digest([of_list, *map(str, self.configs)])
        return Scope(("triton",), effort, f"{of_list} {of_offer}")

    def is_covered_by(self, scope: Scope, entry: Entry) -> bool:
        own = self.scope(scope.effort)
        if scope == own:
            return True
        if scope.effort == DETERMINISTIC:
            return False
        if self.options.bucket and scope.configs.split()[:1] == own.configs.split()[:1]:
            return True  # the sizes of a bucket share a winner, whatever else the pruners leave
        # The list has shrunk, if the winner has met all that is left, and none was clearly faster.
        if scope in entry.disputed or not self.configs.keys() <= entry.trials.keys():
            return False
        best_us = min(entry.trials[c].time_us for c in working(self.configs, entry.trials))
        return entry.trials[entry.winners[scope]].time_us <= CONTENDER * best_us

    def order_digest(self) -> str:
        """Name the configs that are offered, and which of them comes first."""
        return digest(map(str, self.configs))

    def obstacle_to_export(self) -> str:
        """Say why the configs cannot be written as plain values, if they cannot."""
        for config in self.listed:
            for name, value in knobs_of(config).items():
                if name != "pre_hook" and not is_plain(value):
                    return f"a config's {name} is no number, string, bool or None"
        if len({getattr(config, "pre_hook", None) for config in self.listed}) > 1:
            return "its configs have different pre_hooks"
        return ""

    def layout_of(self, candidate: Candidate) -> Hashable:
        """Give what the user's code sees of a config. The rest only steers the compiler."""
        if self.parameters is None:
            return tuple(param for param in candidate.params if param[0] not in LAUNCH_OPTIONS)
        seen = (*self.parameters, "pre_hook", "variant")
        return tuple(param for param in candidate.params if param[0] in seen)

    @cached_property
    def _lattice(self) -> Lattice:
        return Lattice(list(self.configs))

    @cached_property
    def _digests(self) -> tuple[str, str]:
        limits = (self.options.max_trials, self.options.time_budget_s)
        texts = sorted(describe([*knobs_of(config).items()]) for config in self.listed)
        return digest([*texts, str(limits)]), digest(sorted(map(str, self.configs)))


def is_plain(value: Any) -> bool:
    """Whether the store holds a value itself, and not a description of it."""
    if hasattr(value, "dtype"):  # Triton's key would have its type too
        return False
    described = describe(value)
    return not isinstance(described, str) or described == value


def knobs_of(config: Config) -> Mapping[str, Any]:
    return config if isinstance(config, Mapping) else config.all_kwargs()


def split_launch_options(kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a call's keywords into the launch options that it sets, and all the others."""
    asked = {name: kwargs[name] for name in LAUNCH_OPTIONS if kwargs.get(name) is not None}
    return asked, {name: value for name, value in kwargs.items() if name not in LAUNCH_OPTIONS}


def named(configs: Iterable[Config]) -> dict[Candidate, Config]:
    """Give each config its candidate. Equal configs become one."""
    candidates: dict[Candidate, Config] = {}
    for config in configs:
        params = {str(name): describe(value) for name, value in knobs_of(config).items()}
        if params.get("num_ctas") == 1:
            del params["num_ctas"]
        if getattr(config, "pre_hook", None) is not None:
            params["pre_hook"] = getattr(config.pre_hook, "__name__", "hook")
        while candidates.setdefault(candidate_of(params), config) != config:
            params["variant"] = params.get("variant", 0) + 1  # what sets it apart has no name
    return candidates


def candidate_of(params: Mapping[str, Any]) -> Candidate:
    return Candidate("triton", "config", tuple(sorted(params.items())))


def changed(config: Config, knobs: dict[str, Any]) -> Config:
    """Copy a config, with new values for some knobs."""
    if isinstance(config, Mapping):
        return {**config, **knobs}
    changed = copy.copy(config)
    changed.kwargs = config.kwargs | {n: v for n, v in knobs.items() if n not in LAUNCH_OPTIONS}
    for name in knobs.keys() & LAUNCH_OPTIONS:
        setattr(changed, name, knobs[name])
    return changed
