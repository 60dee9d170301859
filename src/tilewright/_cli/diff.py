"""`tilewright cache diff` compares two bundles or stores."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright._cli.cache import existing_source
from tilewright._cli.options import AsJson
from tilewright._cli.output import Row, print_json, print_long_table
from tilewright._core.store import catalogue
from tilewright._core.store.entry import candidate_to_json
from tilewright._core.store.folder import card_name, entry_id
from tilewright.ops._framework.registry import subject_of, summary_of

KINDS = ("added", "removed", "changed")
BUILDS = ("triton", "torch", "source")  # an upgrade changes these, and not what the result is about


def diff(
    before: Annotated[Path, typer.Argument(metavar="A", help="A bundle or a store.")],
    after: Annotated[Path, typer.Argument(metavar="B", help="The one to compare it with.")],
    as_json: AsJson = False,
) -> None:
    """Show the results that B adds to A, removes and changes, with their times."""
    old, new = (dict(_results(existing_source(source))) for source in (before, after))
    rows = sorted(_changes(old, new), key=lambda row: (row["device"], row["problem"]))
    groups = {kind: [row for row in rows if row["change"] == kind] for kind in KINDS}
    same = len(old) - len(groups["removed"]) - len(groups["changed"])
    if as_json:
        print_json(groups | {"unchanged": same})
        return
    counts = ", ".join(f"{len(group)} {kind}" for kind, group in groups.items())
    print_long_table(
        [_cells(r) for g in groups.values() for r in g], f"{counts}, {same} unchanged."
    )


def _results(source: Path) -> Iterator[tuple[tuple[str, str], Row]]:
    """Each winner goes by what it is a result for, and then by its builds."""
    for entry in filterfalse(catalogue.replaced_in(source), catalogue.entries(source)):
        about = {name: value for name, value in entry.key.items() if name not in BUILDS}
        for scope, winner in entry.winners.items():
            name = json.dumps([about, scope.backends, scope.effort], sort_keys=True)
            yield (
                (name, json.dumps([*map(entry.key.get, BUILDS), scope.configs])),
                {
                    "problem": subject_of(entry.key),
                    "device": card_name(entry.key),
                    "id": entry_id(entry.key),
                    "choice": candidate_to_json(winner),
                    "summary": summary_of(entry.key, winner),
                    "time_us": entry.trials[winner].time_us,
                },
            )


def _changes(old: dict[Any, Row], new: dict[Any, Row]) -> Iterator[Row]:
    """A result that another build has replaced is a change, if it is plain which replaced which."""
    gone, come = ([key for key in a if key not in b] for a, b in ((old, new), (new, old)))
    losses, gains = (Counter(name for name, _ in keys) for keys in (gone, come))
    heirs = {key[0]: key for key in come if gains[key[0]] == losses[key[0]] == 1}
    for key in gone:
        heir = heirs.get(key[0])
        yield (
            _change("changed", old[key], new[heir]) if heir else _change("removed", old[key], None)
        )
    yield from (_change("added", None, new[key]) for key in come if key[0] not in heirs)
    yield from (_change("changed", old[k], new[k]) for k in old if k in new and old[k] != new[k])


def _change(kind: str, before: Any, after: Any) -> Row:
    about = {name: (after or before)[name] for name in ("problem", "device")}
    sides = {"before": before, "after": after}
    own = {s: r and {n: v for n, v in r.items() if n not in about} for s, r in sides.items()}
    return {"change": kind} | about | own


def _cells(row: Row) -> dict[str, str]:
    before, after = row["before"], row["after"]
    cells = {name: row[name] for name in ("change", "problem", "device")}
    for name, side in (("A", before), ("B", after)):
        cells[name] = f"{side['summary']}, {side['time_us']:.1f} us" if side else ""
    speed = f"{before['time_us'] / after['time_us']:.2f}x" if before and after else ""
    return cells | {"B's speed": speed}
