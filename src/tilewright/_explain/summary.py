"""`tilewright.summary` says what this process has replaced, gained and left alone."""

from collections import Counter
from dataclasses import dataclass

from tilewright._core import ledger
from tilewright._core.counts import Stats, stats
from tilewright._core.ledger import Gain
from tilewright._torch.hooks import graph_breaks

SHOWN = 20  # problems, the longest first
NOTHING = (
    "tilewright has seen nothing in this process: no graph has reached its backend, no model has "
    "been converted, and no op or tuned kernel has been called."
)


@dataclass(frozen=True, repr=False)
class Summary:
    """Prints as a report. The two counters give how often each line holds."""

    replaced: Counter[str]
    left_alone: Counter[str]
    chosen: dict[str, Gain]  # by problem or kernel
    stats: Stats

    def __str__(self) -> str:
        sections = {
            "Replaced": _counted(self.replaced),
            "Chosen, with one call's time in its search": _ranked(self.chosen),
            "Left alone": _counted(self.left_alone),
        }
        parts = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
        if not self.replaced and not self.chosen:
            parts.insert(0, NOTHING)
        counts = self.stats
        totals = (
            f"Searches: {counts.searches}. Compiles: {counts.compiles}. Misses: {counts.misses}."
        )
        return "\n\n".join([*parts, totals])

    __repr__ = __str__


def summary() -> Summary:
    """Report on this process so far: what was replaced, folded and gained, and what was left alone.

    Print the result. Each thing that was left alone comes with the reason.
    """
    replaced, left_alone = Counter[str](), Counter[str]()
    for (section, line), count in list(ledger.NOTES.items()):
        (replaced if section == ledger.REWRITTEN else left_alone)[line] = count
    for reason, count in graph_breaks().items():
        left_alone[f"code that runs eagerly, as Dynamo gave up on it: {reason}"] = count
    return Summary(replaced, left_alone, dict(ledger.GAINS), stats())


def _counted(lines: Counter[str]) -> list[str]:
    return [f"{count:5}  {line}" for line, count in lines.most_common()]


def _ranked(chosen: dict[str, Gain]) -> list[str]:
    ranked = sorted(chosen.items(), key=lambda pair: -pair[1].time_us)
    lines = [f"{subject}: {_describe(gain)}" for subject, gain in ranked[:SHOWN]]
    return lines + [f"and {len(ranked) - SHOWN} shorter ones"] * (len(ranked) > SHOWN)


def _describe(gain: Gain) -> str:
    if not gain.time_us:
        return f"{gain.choice}, not timed"
    speed = f", {gain.before_us / gain.time_us:.2f}x {gain.before}" if gain.before_us else ""
    return f"{gain.choice}, {gain.time_us:.1f} us{speed}"
