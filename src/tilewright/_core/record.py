"""What the store keeps for one key, and its JSON form (described in docs/store.md)."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from tilewright._core.launch import Resources
from tilewright._core.trial import Candidate, Status, Trial

FORMAT = 1
T = TypeVar("T")


class NewerFormatError(ValueError):
    pass


@dataclass(frozen=True)
class Scope:
    """What a search was allowed to try. A winner holds only for its scope."""

    backends: tuple[str, ...]
    effort: str


@dataclass(frozen=True)
class Record:
    key: dict[str, Any]
    trials: dict[Candidate, Trial] = field(default_factory=dict)
    winners: dict[Scope, Candidate] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "key": self.key,
            "winners": [
                {
                    "backends": list(scope.backends),
                    "effort": scope.effort,
                    "candidate": candidate_to_json(candidate),
                }
                for scope, candidate in self.winners.items()
            ],
            "trials": [_trial_to_json(trial) for trial in self.trials.values()],
        }

    @classmethod
    def from_json(cls, data: Any) -> "Record":
        """Raises ValueError, TypeError or KeyError on anything but a whole, consistent record."""
        if _typed(data["format"], int) > FORMAT:
            raise NewerFormatError(f"it has format {data['format']}; this release reads {FORMAT}")
        trials = {trial.candidate: trial for trial in map(_trial, _typed(data["trials"], list))}
        winners = {}
        for entry in _typed(data["winners"], list):
            backends = tuple(_typed(name, str) for name in _typed(entry["backends"], list))
            winner = trials[_candidate(entry["candidate"])]
            if winner.status is not Status.OK:
                raise ValueError("its winner is a failed trial")
            winners[Scope(backends, _typed(entry["effort"], str))] = winner.candidate
        return cls(_typed(data["key"], dict), trials, winners)


def candidate_to_json(candidate: Candidate) -> dict[str, Any]:
    params = dict(candidate.params)
    return {"backend": candidate.backend, "family": candidate.family, "params": params}


def _trial_to_json(trial: Trial) -> dict[str, Any]:
    return {
        "candidate": candidate_to_json(trial.candidate),
        "status": trial.status.value,
        "reason": trial.reason,
        "samples_us": [round(sample, 3) for sample in trial.samples_us],
        "compile_s": round(trial.compile_s, 3),
        "resources": asdict(trial.resources) if trial.resources else None,
    }


def _candidate(data: Any) -> Candidate:
    params = sorted((name, _typed(v, int)) for name, v in _typed(data["params"], dict).items())
    return Candidate(_typed(data["backend"], str), _typed(data["family"], str), tuple(params))


def _trial(data: Any) -> Trial:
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
    )


def _typed(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value
