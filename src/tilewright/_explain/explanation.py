"""`tilewright.explain` returns an `Explanation`, which prints as a table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright._core.tables import as_text

SHOWN = 10
SHOWN_REJECTIONS = 3  # for each reason


@dataclass(frozen=True)
class Option:
    """An option is a candidate. The model cannot see inside PyTorch's, which have no breakdown."""

    name: str
    backend: str
    family: str
    params: Mapping[str, Any]
    rank: int  # in the model's order, from 1
    predicted_us: float
    measured_us: float | None = None
    compute_us: float | None = None
    load_us: float | None = None
    store_us: float | None = None
    bound: str | None = None
    fullness: float | None = None  # the share of the SMs' time in which they have work


@dataclass(frozen=True)
class Rejection:
    name: str
    params: Mapping[str, Any]
    reason: str


@dataclass(frozen=True, repr=False)
class Explanation:
    problem: str
    device: str
    constants: str  # where the model's come from
    choice: Option
    source: str  # "measured", "stored" or "predicted"
    runners_up: tuple[Option, ...]  # those that were timed, by time; then the rest, by rank
    rejected: tuple[Rejection, ...]

    def table(self, top: int = SHOWN) -> str:
        options = (self.choice, *self.runners_up)
        lines = [
            f"{self.problem} on {self.device}: {self.choice.name} ({self.source})",
            as_text([_cells(option) for option in options[:top]]),
            f"{min(top, len(options))} of {len(options)} candidates. Times are in us; compute, "
            f"load and store overlap. Constants: {self.constants}.",
        ]
        names: dict[str, dict[str, None]] = {}
        for rejection in self.rejected:
            names.setdefault(rejection.reason, {})[rejection.name] = None
        for reason, rejected in names.items():
            more = len(rejected) - SHOWN_REJECTIONS
            listed = ", ".join([*rejected][:SHOWN_REJECTIONS]) + f" and {more} more" * (more > 0)
            lines.append(f"Rejected ({reason}): {listed}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.table()


def _cells(option: Option) -> dict[str, str]:
    times = {
        name: f"{time_us:.1f}"
        for name in ("predicted", "measured", "compute", "load", "store")
        if (time_us := getattr(option, f"{name}_us")) is not None
    }
    cells = {"rank": str(option.rank), "candidate": option.name, **times}
    if option.bound is None:
        return cells
    group_m = str(option.params.get("band", 8))
    fullness = f"{option.fullness:.0%}"
    return cells | {"bound by": option.bound, "GPU full": fullness, "group_m": group_m}
