"""`read` takes a workload's file of any kind (docs/deployment.md has the formats)."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewright._cases.options import Options
from tilewright._cases.posed import Posed
from tilewright._core import settings, sheets, workload_log
from tilewright._core.errors import ArgumentError, naming
from tilewright._core.store.folder import UNREADABLE, cause_of
from tilewright._core.workload_log import NOTHING_RECORDED
from tilewright._models import config_file
from tilewright._serving import model_problems
from tilewright._workloads import shape_list
from tilewright._workloads.items import Item, KernelCall
from tilewright.ops._framework.registry import problem_of

MAX_BYTES = 32 * 2**20
MAX_PROBLEMS = 100_000
_SPACE = re.compile(r"\s*")


def read(path: Path, options: Options) -> list[Item]:
    """Repeats are dropped."""
    with naming(path):
        found = {}
        for item in _items(path, options):
            found[repr(item)] = item
            if len(found) > MAX_PROBLEMS:
                raise ArgumentError(f"it has more than the limit of {MAX_PROBLEMS:,} problems")
    if not found:
        raise ArgumentError(f"{path} holds no problems")
    return list(found.values())


def read_recording(path: Path) -> list[tuple[Item, int, list[str]]]:
    """Each line's item comes with its number of calls, and the layers that made them."""
    found = []
    with naming(path):
        text = _text(path)
        for number, row in _json_rows(text) if text.lstrip().startswith("{") else [(1, None)]:
            with naming(f"row {number}"):
                if not (isinstance(row, dict) and workload_log.MARK in row):
                    raise ArgumentError("it was not written by `tilewright run --record`")
                calls, layers = row.get("calls", 0), row.get("layers", [])
                if type(calls) is not int or not 0 <= calls < 2**63 or type(layers) is not list:
                    raise ArgumentError("`calls` must be a count, and `layers` a list")
                found.append((_recorded(row), calls, [*map(str, layers)]))
    return found


def _text(path: Path) -> str:
    if not (text := sheets.read_text(path, MAX_BYTES)).strip():
        raise ArgumentError(f"it holds no problems. If it is a recording, {NOTHING_RECORDED}")
    return text


def _items(path: Path, options: Options) -> Iterator[Item]:
    text = _text(path)
    rows = _json_rows(text) if text.lstrip().startswith(("{", "[{", "[\n", "[\r")) else None
    if rows and len(rows) == 1 and config_file.is_of_diffusers(rows[0][1]):
        raise ArgumentError(
            "it is a config of diffusers', which does not tell the sizes of the images. Record "
            "the program with `tilewright run --record`, and tune that"
        )
    if rows and len(rows) == 1 and config_file.is_config(rows[0][1]):
        yield from model_problems.problems(config_file.completed(rows[0][1], path), options)
        return
    options.refuse_those_for_models()
    totals = sheets.Totals()
    for number, row in sheets.rows(text, shape_list.COLUMNS) if rows is None else rows:
        with naming(f"row {number}"):
            if not isinstance(row, dict):
                raise ArgumentError(f"it must be an object, not {str(row)[:40]}")
            if rows is None:
                yield shape_list.case(row, options)
            elif workload_log.MARK in row:
                yield _recorded(row)
            elif not totals.skips(number, cells := shape_list.as_cells(row), cells.values()):
                yield shape_list.case(cells, options)


def _json_rows(text: str) -> list[tuple[int, Any]]:
    """The objects follow one another, each with its line; or are an array's, with their places."""
    decoder, offset, number = json.JSONDecoder(), 0, 1
    rows: list[tuple[int, Any]] = []
    while (start := _SPACE.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
        number += text.count("\n", offset, start)
        try:
            row, offset = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            place, cause = getattr(error, "lineno", number), getattr(error, "msg", error)
            raise ArgumentError(f"row {place} is not JSON: {cause}") from None
        rows += enumerate(row, 1) if isinstance(row, list) else [(number, row)]
        number += text.count("\n", start, offset)
    return rows


def _recorded(row: dict[str, Any]) -> Item:
    if row[workload_log.MARK] != workload_log.FORMAT:
        version = row[workload_log.MARK]
        raise ArgumentError(f"it has format {version!r}; this release reads {workload_log.FORMAT}")
    asked: dict[str, Any] = {name: row[name] for name in ("backends", "effort") if name in row}
    with settings.settings(**asked):  # refuses what is no such setting
        try:
            if row["op"] == "kernel":
                return KernelCall(row | {"kernel": str(row["kernel"])}, asked)
            problem = problem_of(row["op"], row["problem"])
            return Posed(row["op"], problem, "", asked, bool(row.get("times_sole_candidate")))
        except UNREADABLE as error:
            raise ArgumentError(cause_of(error)) from None
