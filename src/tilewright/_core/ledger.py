"""Collects what `tilewright.summary` reports. Any layer may add a line."""

from collections import Counter
from typing import NamedTuple

MAX_LINES = 2000  # a server may meet new problems for ever

REWRITTEN, LEFT = "rewritten", "left"

Note = tuple[str, str]  # one of those two sections, and a line of it


class Gain(NamedTuple):
    """What runs a problem, beside what would have. A time is 0 if it has not been measured."""

    choice: str
    time_us: float = 0.0
    before: str = ""
    before_us: float = 0.0


NOTES: Counter[Note] = Counter()
GAINS: dict[str, Gain] = {}  # by problem


def note(section: str, line: str, count: int = 1) -> None:
    if len(NOTES) < MAX_LINES or (section, line) in NOTES:
        NOTES[section, line] += count


def note_gain(problem: str, gain: Gain) -> None:
    if len(GAINS) < MAX_LINES:
        GAINS[problem] = gain
