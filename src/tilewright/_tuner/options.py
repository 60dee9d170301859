"""What the user may ask of a search, through `tilewright.autotune` or `tilewright.tune`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from tilewright._core.errors import ArgumentError

# Of a space with a time budget but no max_trials, so many are compiled where no clock can decide.
MAX_UNTIMED_CONFIGS = 48


@dataclass(frozen=True)
class Options:
    cache_results: bool | None = None
    max_trials: int | None = None
    time_budget_s: float | None = None
    bucket: Mapping[str, str | Callable[[Any], Any]] = field(default_factory=dict)
    verify: bool | Callable[..., Any] = True
    scratch: Collection[Any] = ()  # names of a kernel's arguments, or a function's tensors
    isolate: bool = False
    explore: bool | None = None  # None leaves it to the setting

    def check(self, arguments: Collection[str], keys: Collection[str]) -> None:
        """Raise ArgumentError unless the options suit a kernel with these arguments and keys."""
        trials, budget_s = self.max_trials, self.time_budget_s
        if trials is not None and not (type(trials) is int and trials > 0):
            raise ArgumentError(f"max_trials must be a positive integer, not {trials!r}")
        if budget_s is not None and not (isinstance(budget_s, Real) and budget_s > 0):
            raise ArgumentError(f"time_budget_s must be a positive number, not {budget_s!r}")
        if not isinstance(self.verify, bool) and not callable(self.verify):
            raise ArgumentError(f"verify must be True, False or a function, not {self.verify!r}")
        if not isinstance(self.explore, bool | None):
            raise ArgumentError(f"explore must be True, False or None, not {self.explore!r}")
        if not isinstance(self.bucket, Mapping):
            raise ArgumentError(f'bucket looks like {{"M": "pow2"}}, not {self.bucket!r}')
        for name, rule in self.bucket.items():
            if name not in keys:
                raise ArgumentError(f"bucket names {name!r}, which is not in key")
            if rule != "pow2" and not callable(rule):
                raise ArgumentError(f'bucket[{name!r}] must be "pow2" or a function, not {rule!r}')
        for name in self.scratch:
            if isinstance(name, str) and name not in arguments:
                raise ArgumentError(f"scratch names {name!r}, which is no argument of the kernel")

    def untimed_batch(self, configs: int) -> int:
        """Say how many of the configs to compile at once, where no time can guide the choice."""
        return self.max_trials or (MAX_UNTIMED_CONFIGS if self.time_budget_s else configs)

    def bucketed(self, name: str, value: Any) -> Any:
        rule = self.bucket.get(name)
        if rule is None or value is None:
            return value
        return rule(value) if callable(rule) else 1 << (max(int(value), 1) - 1).bit_length()
