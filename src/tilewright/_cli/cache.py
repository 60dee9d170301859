"""`tilewright cache` lists, ships, merges and prunes results."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright._cli.options import AsJson, Source, StoreFolder
from tilewright._cli.output import Row, counted, print_json, print_long_table, print_table
from tilewright._core import settings
from tilewright._core.errors import ArgumentError
from tilewright._core.store import catalogue, editions
from tilewright._core.store.bundle import Bundle
from tilewright._core.store.entry import Entry, NewerFormatError, candidate_to_json
from tilewright._core.store.folder import (
    UNREADABLE,
    began_as_an_entry,
    builds_of,
    card_name,
    entry_id,
    holds_on,
    read_entry,
)
from tilewright._core.trial import Candidate, config_name
from tilewright.ops._framework.registry import OPS, subject_of, summary_of

cache = typer.Typer(help="Look at, ship and merge tuning results.")

Match = Annotated[
    str | None, typer.Option(help="Only results whose problem or card contains this text.")
]
DISPUTES = " A disputed winner may be wrong: its kernel's configs disagree, with no majority."
SHORT_ID = 10
DAY_S = 86400
# A file that is being written, a turn to search, and a wait for one.
DRAFT_NAME = re.compile(
    r"[0-9a-f]{32}\.([0-9a-f]{32}\.tmp|[0-9a-f]{8}\.(turn|[0-9a-f]{32}\.waiting))"
)
ABANDONED_S = 3600  # no writer takes this long over a file


@cache.command("list")
def list_(match: Match = None, store: Source = None, as_json: AsJson = False) -> None:
    """List the results in a store or a bundle."""
    source = existing_source(store)
    rows = [_row(entry) for entry in catalogue.entries(source) if matches(entry, match)]
    rows.sort(key=lambda row: (row["device"], row["problem"]))
    if as_json:
        print_json({"store": str(source), "results": rows})
        return
    has_disputes = any(row["disputed"] for row in rows)
    cells = [
        {"id": row["id"].rpartition("/")[2][:SHORT_ID]}
        | {name: str(row[name]) for name in ("problem", "device", "triton", "summary", "trials")}
        | {"time": f"{row['time_us']:.1f} us" if row["time_us"] else ""}
        | ({"note": "disputed" * row["disputed"]} if has_disputes else {})
        for row in rows
    ]
    print_long_table(cells, f"{_count(len(rows))} in {source}.{DISPUTES * has_disputes}")


@cache.command()
def show(
    name: Annotated[str, typer.Argument(metavar="ID", help="From `cache list`, or its start.")],
    store: Source = None,
    as_json: AsJson = False,
) -> None:
    """Show one result with all its trials."""
    from tilewright._explain.search import search_of  # imports NumPy

    entry = _find(existing_source(store), name)
    if as_json:
        print_json({"id": entry_id(entry.key), **entry.to_json()})
        return
    won: dict[Candidate, list[str]] = {}
    for scope, winner in entry.winners.items():
        remark = ", disputed" * (scope in entry.disputed)
        won.setdefault(winner, []).append(f"{','.join(scope.backends)} at {scope.effort}{remark}")
    trials = sorted(entry.trials.values(), key=lambda t: t.time_us if t.samples_us else math.inf)
    search = search_of(entry)
    results = [search.winner, *search.others] if search else []
    resources = {result.name: result.resource_cells() for result in results}
    cells = [
        {
            "candidate": str(trial.candidate),
            "time": f"{trial.time_us:.1f} us" if trial.samples_us else "",
            "samples": str(len(trial.samples_us)),
            **resources.get(config_name(trial.candidate), {}),
            "status": ": ".join(filter(None, (trial.status.value, trial.reason))),
            "wins for": "; ".join(won.get(trial.candidate, ())),
        }
        for trial in trials
    ]
    note = "\n".join([*(search.remarks() if search else ()), builds_of(entry.key)])
    print_table(f"{subject_of(entry.key)}, on {card_name(entry.key)}", cells, note)


@cache.command("import")
def import_(
    bundles: Annotated[list[Path], typer.Argument(help="Files that `cache export` wrote.")],
    store: StoreFolder = None,
    as_json: AsJson = False,
) -> None:
    """Merge bundles into the store. Their winners replace the store's; no trial is lost."""
    root, opened = _folder(store), [*map(Bundle, bundles)]
    count = sum(1 for bundle in opened for _ in bundle)  # a damaged one must change nothing
    changed = sum(catalogue.merge(root, bundle) for bundle in opened)
    message = f"Read {_count(count)}, of which {changed} changed {root}."
    report(as_json, {"store": str(root), "results": count, "changed": changed}, message)


@cache.command()
def prune(
    stale: Annotated[
        bool,
        typer.Option(
            "--stale", help="Results of another Triton or torch, or of code since edited."
        ),
    ] = False,
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Results written before that.")
    ] = None,
    match: Match = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    store: StoreFolder = None,
    as_json: AsJson = False,
) -> None:
    """Delete damaged files, and the results that meet all of the conditions given."""
    root = _folder(store)
    if root.is_file():
        raise ArgumentError(f"{root} is a file, and only a store's folder can be pruned")
    doomed = dict(_to_prune(root, stale, older_than, match))
    for path in () if dry_run else doomed:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise ArgumentError(f"cannot delete {path}: {error.strerror}") from None
    verb, files = "Would delete" if dry_run else "Deleted", [*map(str, doomed)]
    lines = [*doomed.values(), f"{verb} {len(doomed)} file{'s' * (len(doomed) != 1)} in {root}."]
    report(as_json, {"dry_run": dry_run, "files": files}, "\n".join(lines))


def existing_source(given: Path | None) -> Path:
    if given is not None and not given.exists():
        raise ArgumentError(f"there is no store or bundle at {given}")
    return _folder(given)


def _folder(given: Path | None) -> Path:
    with settings.settings(store=given):
        return settings.current().store


def _to_prune(
    root: Path, stale: bool, days: float | None, match: str | None
) -> Iterator[tuple[Path, str]]:
    now = time.time()
    for draft in (path for folder in catalogue.folders(root) for path in folder.glob("*")):
        with suppress(OSError):
            if DRAFT_NAME.fullmatch(draft.name) and draft.stat().st_mtime < now - ABANDONED_S:
                yield draft, f"{draft.name}: left by a writer that died"
    for path in catalogue.paths(root).values():
        try:
            entry, age_s = read_entry(path), now - path.stat().st_mtime
        except (NewerFormatError, OSError):
            continue  # someone else can read it
        except UNREADABLE:
            if began_as_an_entry(path):
                yield path, f"{path.name}: damaged"
            continue
        is_asked = stale or days is not None or match
        is_chosen = age_s >= (days or 0) * DAY_S or not days
        is_chosen &= not stale or _is_stale(entry) or editions.is_outdated(root, entry)
        if is_asked and is_chosen and matches(entry, match):
            yield path, f"{subject_of(entry.key)}, on {card_name(entry.key)}"


def _is_stale(entry: Entry) -> bool:
    from tilewright._tuner.keys import builds_key  # imports torch

    op = str(entry.key.get("op"))
    current = builds_key() | ({"source": OPS[op].version} if op in OPS else {})
    return not holds_on(entry.key, current)


def _find(source: Path, start: str) -> Entry:
    bundle = Bundle(source) if source.is_file() else None
    known = bundle.offsets if bundle else catalogue.paths(source)
    names = [n for n in known if n.startswith(start) or n.rpartition("/")[2].startswith(start)]
    if len(names) != 1:
        raise ArgumentError(f"{_count(len(names))} in {source} have an id that starts {start!r}")
    try:
        return (bundle and bundle.find(names[0])) or read_entry(source / f"{names[0]}.json")
    except UNREADABLE as error:
        raise ArgumentError(f"{names[0]} cannot be read: {error}") from None


def matches(entry: Entry, text: str | None) -> bool:
    return not text or text.lower() in f"{subject_of(entry.key)} {card_name(entry.key)}".lower()


def _row(entry: Entry) -> Row:

    best = entry.best
    return {
        "id": entry_id(entry.key),
        "problem": subject_of(entry.key),
        "device": card_name(entry.key),
        "triton": str(entry.key.get("triton")).partition("+")[0],
        "choice": best and candidate_to_json(best.candidate),
        "summary": summary_of(entry.key, best.candidate) if best else "",
        "time_us": best and best.time_us,
        "trials": len(entry.trials),
        "disputed": bool(entry.disputed),
    }


def _count(results: int) -> str:
    return counted(results, "result")


def report(as_json: bool, document: dict[str, Any], message: str) -> None:
    if as_json:
        print_json(document)
    else:
        print(message)
