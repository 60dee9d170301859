"""`tilewright.tune` returns a `Result`."""

from dataclasses import dataclass, field, replace
from math import inf

from tilewright._autotune.space import Config, ConfigSpace, knobs_of
from tilewright._core.tables import as_text
from tilewright._core.trial import Status, Trial
from tilewright._tuner.tunable import Choice

REASON_LENGTH = 100


@dataclass(frozen=True)
class ConfigTrial:
    config: Config
    status: str
    time_us: float | None  # None if it never ran
    reason: str = ""  # why it was turned down


@dataclass(frozen=True)
class Result:
    best: Config
    time_us: float | None = None  # None for a prediction
    source: str = "predicted"  # or "measured", or "stored"
    trials: list[ConfigTrial] = field(default_factory=list, repr=False)  # in the configs' order

    def __str__(self) -> str:
        trials = self.trials or [ConfigTrial(self.best, self.source, None)]
        ranked = sorted(
            trials, key=lambda t: (t.config is not self.best, t.status != "ok", t.time_us or inf)
        )
        return as_text([self._cells(trial) for trial in ranked])

    def _cells(self, trial: ConfigTrial) -> dict[str, str]:
        cells = {str(name): str(value) for name, value in knobs_of(trial.config).items()}
        if trial.time_us and self.time_us:
            cells["time"] = f"{trial.time_us:.1f} us"
            cells["vs best"] = f"{trial.time_us / self.time_us:.2f}x"
        cause = "".join(trial.reason.splitlines()[-1:])[:REASON_LENGTH]
        return cells | {"status": f"{trial.status}: {cause}" if cause else trial.status}


def result_of(choice: Choice, space: ConfigSpace) -> Result:
    best = space.config(choice.candidate)
    if choice.source == "predicted":
        return Result(best)
    tried = [c for c in dict.fromkeys([*space.configs, *choice.trials]) if c in choice.trials]
    trials = []
    for trial in map(choice.trials.__getitem__, filter(space.admits, tried)):
        config = best if trial.candidate == choice.candidate else space.config(trial.candidate)
        trials.append(ConfigTrial(config, trial.status.value, _time_us(trial), trial.reason))
    return Result(best, choice.time_us, choice.source, trials)


def continued(listed: Result, explored: Result) -> Result:
    """Join the search of the author's configs with the exploration that started from its winner."""
    if explored.source == "predicted":
        return listed
    start, *invented = explored.trials
    trials = [start if trial.config is start.config else trial for trial in listed.trials]
    return replace(explored, trials=trials + invented)


def _time_us(trial: Trial) -> float | None:
    return trial.time_us if trial.samples_us and trial.status is not Status.SKIPPED else None
