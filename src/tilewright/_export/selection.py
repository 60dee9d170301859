"""Picks what to ship of each kernel: as few configs as are right, and within 1% of the best."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tilewright._core.store.entry import Entry, Signature
from tilewright._core.store.folder import call_of, card_name
from tilewright._core.trial import CONDEMNED, Candidate, Status, Trial, config_name

CLOSE_ENOUGH = 1.01
UNTIMED_LOSS = 0.25  # taken for a key at which a config has no time, in breaking ties

Slowdowns = dict[Candidate, float]  # each config's time, over that of a key's best


class CannotShipError(Exception):
    """Says why a kernel is left out."""


@dataclass
class Row:
    """One tuned key of a kernel, on one card."""

    card: str
    arch: int | str
    triton: str
    arguments: dict[str, Any]
    dtypes: dict[str, str]  # in the order in which the call passed the tensors
    slowdowns: Slowdowns
    invented: set[Candidate]
    config: Candidate = field(init=False)


@dataclass
class Kernel:
    name: str
    needs: list[str]  # see `Signature`
    rows: list[Row]


@dataclass
class Selection:
    kernels: list[Kernel] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # a kernel's name, and the reason
    untrusted: list[str] = field(default_factory=list)  # kernels that are faster with a new tile


def select(entries: Iterable[Entry], trusts_tiles: bool, is_bitwise: bool) -> Selection:
    """Choose among the results of users' kernels. `is_bitwise` prefers those of that setting."""
    by_name = defaultdict(list)
    for entry in entries:
        if entry.key.get("op") == "kernel" and "dtypes" in entry.key:  # Inductor's have none
            by_name[str(entry.key["kernel"])].append(entry)
    selection = Selection()
    for name, found in sorted(by_name.items()):
        wanted = [entry for entry in found if ("bitwise" in entry.key) == is_bitwise] or found
        try:
            selection.kernels.append(_kernel(name, wanted, trusts_tiles))
        except CannotShipError as error:
            selection.left_out[name] = str(error)
            continue
        if not trusts_tiles and any(entry.best and entry.best.changes_tile for entry in wanted):
            selection.untrusted.append(name)
    return selection


def keywords_of(config: Candidate) -> dict[str, Any]:
    """Give the keywords that launch a config. Its hook goes by name, so it is left out."""
    return {name: value for name, value in config.params if name != "pre_hook"}


def _kernel(name: str, stored: list[Entry], trusts_tiles: bool) -> Kernel:
    entries = _current(stored)
    suspects = _suspects(entries)
    calls = defaultdict(list)
    for entry in entries:
        if "sizes" not in entry.key.get("explored", {}):
            call = [card_name(entry.key), _arguments(entry), entry.key["dtypes"]]
            calls[json.dumps(call, sort_keys=True)].append(entry)
    rows = [_row(group, suspects, trusts_tiles) for _, group in sorted(calls.items())]
    if not rows:
        raise CannotShipError("only the checks of its tiles are stored, and not their search")
    if len({tuple(sorted(row.arguments)) for row in rows}) > 1:
        raise CannotShipError("its results have different keys: `cache prune` the older ones")
    chosen = _fewest(rows)
    for row in rows:
        row.config = min((c for c in chosen if c in row.slowdowns), key=row.slowdowns.__getitem__)
    needs = {need for entry in entries for need in _signature(entry).needs}
    return Kernel(name, sorted(needs), rows)


def _current(stored: list[Entry]) -> list[Entry]:
    """Keep each card's results from its newest Triton, and refuse those that cannot be trusted."""
    signed = [entry for entry in stored if entry.signature]
    if not signed:
        raise CannotShipError("its results are from release 0.1: run the program once with them")
    entries = []
    for card in sorted({card_name(entry.key) for entry in signed}):
        own = [entry for entry in signed if card_name(entry.key) == card]
        newest = max(map(_triton_version, own))
        own = [entry for entry in own if _triton_version(entry) == newest]
        if len({entry.key["source"] for entry in own}) > 1:
            raise CannotShipError("several kernels have this name: give each a store of its own")
        entries += own
    for entry in entries:
        if obstacle := _signature(entry).obstacle:
            raise CannotShipError(obstacle)
        if entry.disputed:
            raise CannotShipError(f"{call_of(entry.key)} is disputed: `tilewright check` says how")
    return entries


def _suspects(entries: list[Entry]) -> set[Candidate]:
    """Find the configs that were wrong at some key, and so must not meet an untuned one."""
    suspects = set()
    right = {(card_name(e.key), t.candidate) for e in entries for t in _usable(e)}
    for entry in entries:
        for trial in _offered(entry):
            if trial.status in CONDEMNED or trial.agrees is False:
                suspects.add(trial.candidate)
                is_right_elsewhere = (card_name(entry.key), trial.candidate) in right
                if is_right_elsewhere and "explored" not in entry.key:
                    raise CannotShipError(
                        f"{config_name(trial.candidate)} is right for some keys and wrong for "
                        f"{call_of(entry.key)}, so no untuned key is safe: give it a pruner"
                    )
    return suspects


def _row(entries: list[Entry], suspects: set[Candidate], trusts_tiles: bool) -> Row:
    """Join the search of the author's list for one key with what exploring has found from there."""
    listed = [entry for entry in entries if "explored" not in entry.key]
    walks = [entry for entry in entries if "explored" in entry.key]
    first = (listed or walks)[0]
    starts = {walk.key["explored"]["start"] for walk in walks}
    if listed:
        times = _times_us(first)
    elif len(starts) == 1:
        times = {c: 1.0 for c in first.trials if str(c) in starts}
    else:
        raise CannotShipError("it was explored from several configs: `cache prune` the older ones")
    authors = set(times)
    for start in sorted(c for c in authors if str(c) in starts):
        own = [walk for walk in walks if walk.key["explored"]["start"] == str(start)]
        found = _relative_times(own, start, trusts_tiles)
        times = {c: share * times[start] for c, share in found.items()} | times
    times = {c: time for c, time in times.items() if c not in suspects}
    if not times:
        raise CannotShipError(
            f"no config on its list is known to be right for {call_of(first.key)}"
        )
    key, best = first.key, min(times.values())
    return Row(
        card_name(key),
        key["device"]["arch"],
        str(key["triton"]).partition("+")[0],
        _arguments(first),
        {name: key["dtypes"][name] for name in _signature(first).tensors},
        {c: time / best for c, time in times.items()},
        times.keys() - authors,
    )


def _relative_times(walks: list[Entry], start: Candidate, trusts_tiles: bool) -> Slowdowns:
    """Time each config against the start, at its worst among the calls that share the key."""
    shares: list[Slowdowns] = []
    for walk in walks:
        times_us = _times_us(walk)
        allowed = [c for c in times_us if trusts_tiles or not walk.trials[c].changes_tile]
        shares.append({c: times_us[c] / times_us[start] for c in allowed if start in times_us})
    everywhere = [c for c in shares[0] if all(c in each for each in shares)]
    return {c: max(each[c] for each in shares) for c in everywhere}


def _times_us(entry: Entry) -> dict[Candidate, float]:
    """List the times of the configs that are right. The winner leads, as it won a longer race."""
    floor_us = entry.best.time_us if entry.best else 0.0
    return {trial.candidate: max(trial.time_us, floor_us) for trial in _usable(entry)}


def _usable(entry: Entry) -> list[Trial]:
    winners = set(entry.winners.values())
    working = (trial for trial in _offered(entry) if trial.status is Status.OK)
    return [trial for trial in working if trial.agrees or trial.candidate in winners]


def _offered(entry: Entry) -> list[Trial]:
    dropped = _signature(entry).dropped
    return [trial for candidate, trial in entry.trials.items() if str(candidate) not in dropped]


def _fewest(rows: list[Row]) -> list[Candidate]:
    """Find the smallest set of configs in which every row has one that is close to its best."""
    from scipy.optimize import Bounds, LinearConstraint, milp  # slow to import

    close = [{c for c, slow in row.slowdowns.items() if slow <= CLOSE_ENOUGH} for row in rows]
    configs = sorted(set().union(*close), key=str)
    # Of two sets as small, the one that loses less on all the keys does better between them.
    costs = [1 + _mean_loss(config, rows) / (len(configs) + 1) for config in configs]
    covers = LinearConstraint([[config in each for config in configs] for each in close], lb=1)
    solved = milp(
        costs, constraints=covers, integrality=1, bounds=Bounds(0, 1), options={"mip_rel_gap": 0}
    )
    return [config for config, taken in zip(configs, solved.x, strict=True) if taken > 0.5]


def _mean_loss(config: Candidate, rows: list[Row]) -> float:
    return fmean(min(row.slowdowns.get(config, 1 + UNTIMED_LOSS) - 1, 1) for row in rows)


def _arguments(entry: Entry) -> dict[str, Any]:
    return dict(entry.timed_call.arguments if entry.timed_call else entry.key["arguments"])


def _signature(entry: Entry) -> Signature:
    assert entry.signature
    return entry.signature


def _triton_version(entry: Entry) -> list[int]:
    release = str(entry.key["triton"]).partition("+")[0]
    return [int(number) for number in re.findall(r"\d{1,9}", release)]
