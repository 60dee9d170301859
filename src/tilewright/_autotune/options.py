"""`tilewright.autotune` takes these options beyond Triton's own arguments."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from tilewright._core.errors import ArgumentError


@dataclass(frozen=True)
class Options:
    cache_results: bool | None = None
    max_trials: int | None = None
    time_budget_s: float | None = None
    bucket: Mapping[str, str | Callable[[Any], Any]] = field(default_factory=dict)
    verify: bool | Callable[..., Any] = True
    scratch: Collection[str] = ()
    isolate: bool = False

    def check(self, arguments: Collection[str], keys: Collection[str]) -> None:
        trials, budget_s = self.max_trials, self.time_budget_s
        if trials is not None and not (type(trials) is int and trials > 0):
            raise ArgumentError(f"max_trials must be a positive integer, not {trials!r}")
        if budget_s is not None and not (isinstance(budget_s, Real) and budget_s > 0):
            raise ArgumentError(f"time_budget_s must be a positive number, not {budget_s!r}")
        if not isinstance(self.verify, bool) and not callable(self.verify):
            raise ArgumentError(f"verify must be True, False or a function, not {self.verify!r}")
        if not isinstance(self.bucket, Mapping):
            raise ArgumentError(f'bucket looks like {{"M": "pow2"}}, not {self.bucket!r}')
        for name, rule in self.bucket.items():
            if name not in keys:
                raise ArgumentError(f"bucket names {name!r}, which is not in key")
            if rule != "pow2" and not callable(rule):
                raise ArgumentError(f'bucket[{name!r}] must be "pow2" or a function, not {rule!r}')
        for name in self.scratch:
            if name not in arguments:
                raise ArgumentError(f"scratch names {name!r}, which is no argument of the kernel")

    def bucketed(self, name: str, value: Any) -> Any:
        rule = self.bucket.get(name)
        if rule is None or value is None:
            return value
        return rule(value) if callable(rule) else 1 << (max(int(value), 1) - 1).bit_length()
