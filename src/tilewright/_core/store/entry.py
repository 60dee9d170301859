"""An `Entry` is what the store keeps for one key. docs/store.md describes its JSON form."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from tilewright._core.launch import Resources
from tilewright._core.trial import Candidate, Status, Trial

FORMAT = 2
T = TypeVar("T")

Key = dict[str, Any]  # all that a result holds for, as JSON


class NewerFormatError(ValueError):
    pass


@dataclass(frozen=True)
class Scope:
    """A scope is what a search was allowed to try. A winner holds only for its scope."""

    backends: tuple[str, ...]
    effort: str
    configs: str = ""  # for a user's kernel: which configs, under which limits


class Edition(NamedTuple):
    """One state of a user's kernel or function. An edit changes the second digest alone."""

    origin: str  # of where it is defined
    code: str


@dataclass(frozen=True)
class Signature:
    """What an exported file must know of a user's kernel, as it was when it last ran."""

    tensors: tuple[str, ...] = ()  # their names, in the order in which the call passed them
    needs: tuple[str, ...] = ()  # for a config to be right: "prune_configs_by" or "pre_hook"
    dropped: tuple[str, ...] = ()  # configs that have trials, and that the list no longer offers
    obstacle: str = ""  # why its results cannot be written as plain values


@dataclass(frozen=True)
class TimedCall:
    """The call that a user's kernel was searched on. Other calls may share its key."""

    arguments: dict[str, Any]  # the key's values, before any bucket
    largest_bytes: int = 0  # of its tensors
    moved_bytes: int = 0  # if the winner reads and writes each of them once; 0 if it is not known
    flops: dict[str, float] = field(default_factory=dict)  # of the winner's dots, by precision


@dataclass(frozen=True)
class Entry:
    key: dict[str, Any]
    trials: dict[Candidate, Trial] = field(default_factory=dict)
    winners: dict[Scope, Candidate] = field(default_factory=dict)
    disputed: frozenset[Scope] = frozenset()  # whose winner has no majority for its result
    editions: frozenset[Edition] = frozenset()  # of the user's code that have used it
    signature: Signature | None = None
    timed_call: TimedCall | None = None

    def merged(
        self,
        trials: Mapping[Candidate, Trial],
        scope: Scope,
        winner: Candidate,
        is_disputed: bool = False,
    ) -> "Entry":
        """This adds a search. The first to publish wins, so ranks that share a store agree."""
        joined = self.overlaid(Entry(self.key, dict(trials)))
        # Whoever has seen the configs disagree disputes any winner among them.
        disputed = joined.disputed | {scope} if is_disputed else joined.disputed
        return replace(joined, winners={scope: winner} | joined.winners, disputed=disputed)

    def overlaid(self, other: "Entry") -> "Entry":
        """The other entry has the same key, and decides wherever the two differ."""
        # A config that the other left out may be one that has been timed here.
        skipped = {c for c, trial in other.trials.items() if trial.status is Status.SKIPPED}
        trials = (
            self.trials | other.trials | {c: self.trials[c] for c in skipped & self.trials.keys()}
        )
        winners = {s: c for s, c in self.winners.items() if trials[c].status is Status.OK}
        kept = {
            s for s, c in winners.items() if s in self.disputed and other.winners.get(s, c) == c
        }
        return Entry(
            self.key,
            trials,
            winners | other.winners,
            other.disputed | kept,
            self.editions | other.editions,
            other.signature or self.signature,
            other.timed_call or self.timed_call,
        )

    def is_disputed(self, candidate: Candidate) -> bool:
        return any(self.winners.get(scope) == candidate for scope in self.disputed)

    @property
    def best(self) -> Trial | None:
        winners = (self.trials[candidate] for candidate in self.winners.values())
        return min(winners, key=lambda trial: trial.time_us, default=None)

    @property
    def torch_us(self) -> float | None:
        return torch_us(self.trials)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "key": self.key,
            "winners": [
                {
                    "backends": list(scope.backends),
                    "effort": scope.effort,
                    **({"offer": scope.configs} if scope.configs else {}),
                    "candidate": candidate_to_json(candidate),
                    **({"disputed": True} if scope in self.disputed else {}),
                }
                for scope, candidate in self.winners.items()
            ],
            "trials": [trial_to_json(trial) for trial in self.trials.values()],
            **({"editions": sorted(map(list, self.editions))} if self.editions else {}),
            **({"signature": asdict(self.signature)} if self.signature else {}),
            **({"timed_call": asdict(self.timed_call)} if self.timed_call else {}),
        }

    @classmethod
    def from_json(cls, data: Any) -> "Entry":
        """Anything but a whole, consistent entry raises ValueError, TypeError or KeyError."""
        if _typed(data["format"], int) > FORMAT:
            raise NewerFormatError(f"it has format {data['format']}; this release reads {FORMAT}")
        trials = {t.candidate: t for t in map(trial_from_json, _typed(data["trials"], list))}
        winners, disputed = {}, set()
        for item in _typed(data["winners"], list):
            backends = tuple(_typed(name, str) for name in _typed(item["backends"], list))
            winner = trials.get(_candidate(item["candidate"]))
            if winner is None or winner.status is not Status.OK:
                raise ValueError("its winner is not a trial that worked")
            effort, configs = _typed(item["effort"], str), _typed(item.get("offer", ""), str)
            winners[scope := Scope(backends, effort, configs)] = winner.candidate
            if _typed(item.get("disputed", False), bool):
                disputed.add(scope)
        editions = frozenset(
            Edition(_typed(origin, str), _typed(code, str))
            for origin, code in data.get("editions", ())
        )
        signature = _signature(data["signature"]) if "signature" in data else None
        timed_call = _timed_call(data["timed_call"]) if "timed_call" in data else None
        key = _typed(data["key"], dict)
        return cls(key, trials, winners, frozenset(disputed), editions, signature, timed_call)


def torch_us(trials: Mapping[Candidate, Trial]) -> float | None:
    """Give PyTorch's best time, if it raced."""
    theirs = (trial for trial in trials.values() if trial.candidate.backend == "torch")
    return min((trial.time_us for trial in theirs if trial.status is Status.OK), default=None)


def candidate_to_json(candidate: Candidate) -> dict[str, Any]:
    params = dict(candidate.params)
    return {"backend": candidate.backend, "family": candidate.family, "params": params}


def trial_to_json(trial: Trial) -> dict[str, Any]:
    return {
        "candidate": candidate_to_json(trial.candidate),
        "status": trial.status.value,
        "reason": trial.reason,
        "samples_us": [round(x, 3) if x >= 1 else x for x in trial.samples_us],
        "compile_s": round(trial.compile_s, 3),
        "resources": dict(vars(trial.resources)) if trial.resources else None,
        **({} if trial.agrees is None else {"agrees": trial.agrees}),
        **({"changes_tile": True} if trial.changes_tile else {}),
    }


def _signature(data: Any) -> Signature:
    tensors, needs, dropped = (
        tuple(_typed(text, str) for text in data[name]) for name in ("tensors", "needs", "dropped")
    )
    return Signature(tensors, needs, dropped, _typed(data["obstacle"], str))


def _timed_call(data: Any) -> TimedCall:
    largest, moved = _typed(data["largest_bytes"], int), _typed(data["moved_bytes"], int)
    flops = {precision: float(count) for precision, count in _typed(data["flops"], dict).items()}
    return TimedCall(_typed(data["arguments"], dict), largest, moved, flops)


def _candidate(data: Any) -> Candidate:
    params = sorted(_typed(data["params"], dict).items())
    if any(isinstance(value, list | dict) for _, value in params):
        raise TypeError("a parameter is not a scalar")
    return Candidate(_typed(data["backend"], str), _typed(data["family"], str), tuple(params))


def trial_from_json(data: Any) -> Trial:
    status = Status(data["status"])
    samples = tuple(map(float, _typed(data["samples_us"], list)))
    if not all(0 < sample < math.inf for sample in samples) or (
        status is Status.OK and not samples
    ):
        raise ValueError("a trial has no valid times")
    return Trial(
        _candidate(data["candidate"]),
        status,
        _typed(data["reason"], str),
        samples,
        float(data["compile_s"]),
        Resources(**data["resources"]) if data["resources"] else None,
        _typed(data["agrees"], bool) if "agrees" in data else None,
        _typed(data.get("changes_tile", False), bool),
    )


def _typed(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value
