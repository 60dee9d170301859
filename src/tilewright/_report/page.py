"""`render` fills in the report's template, which escapes whatever it is given."""

from collections import Counter
from collections.abc import Iterable
from importlib.resources import files
from itertools import groupby
from statistics import geometric_mean, median
from typing import Any

from jinja2 import Environment, StrictUndefined

from tilewright._core.store.entry import Entry
from tilewright._core.trial import Status
from tilewright._report import plots
from tilewright._report.findings import Finding, findings
from tilewright._report.gains import Gains

MAX_NAMED = 3  # of the problems in which a rejection occurred


def render(entries: Iterable[Entry], gains: list[Gains]) -> tuple[str, int]:
    """The result is the page, and how many results it shows."""
    found = findings(entries)
    cards = [_card(name, [*group]) for name, group in groupby(found, key=lambda f: f.card)]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    return template.render(cards=cards, gains=gains), len(found)


def _card(name: str, found: list[Finding]) -> dict[str, Any]:
    speeds = [finding.speed for finding in found if finding.speed]
    pairs = (pair for finding in found for pair in finding.predicted_and_measured_us)
    errors = [abs(predicted / measured - 1) for predicted, measured in pairs]
    rejections = _rejections(found)
    return {
        "name": name,
        "findings": found,
        "rates": next((f.device.constants.origin for f in found if f.device), ""),
        "speed": geometric_mean(speeds) if speeds else None,
        "timed": sum(len(finding.speeds) for finding in found),
        "median_error": median(errors) if errors else None,
        "compile_s": sum(finding.compile_s for finding in found),
        "timing_s": sum(finding.timing_s for finding in found),
        "costliest": sorted(found, key=lambda f: f.compile_s + f.timing_s, reverse=True)[:10],
        "rejections": [row for row in rejections if row["status"] != Status.SKIPPED.value],
        "passed_over": [row for row in rejections if row["status"] == Status.SKIPPED.value],
        "roofline": plots.roofline(found),
        "predictions": plots.predicted_against_measured(found),
    }


def _rejections(found: list[Finding]) -> list[dict[str, Any]]:
    counts, subjects = Counter[tuple[str, str]](), dict[tuple[str, str], list[str]]()
    for finding in found:
        counts.update(finding.rejections)
        for cause in finding.rejections:
            subjects.setdefault(cause, []).append(finding.subject)
    return [
        {
            "status": cause[0],
            "reason": cause[1],
            "count": count,
            "subjects": subjects[cause][:MAX_NAMED],
            "others": max(len(subjects[cause]) - MAX_NAMED, 0),
        }
        for cause, count in counts.most_common()
    ]
