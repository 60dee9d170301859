"""A search's notes as it goes, for the next one if this process dies.

Rewriting the record around every launch would take longer than the launches.
"""

import fcntl
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from tilewright._core.record import trial_from_json, trial_to_json
from tilewright._core.store import UNREADABLE
from tilewright._core.trial import Candidate, Status, Trial


class Journal:
    """Lines of JSON beside a record: trials, or null to take back the line before."""

    def __init__(self, record: Path | None) -> None:
        self._record = record
        self._files: list[Path] = []
        self._descriptor: int | None = None

    def recover(self) -> dict[Candidate, Trial]:
        """The trials of searches that died. A live search holds a lock on its journal."""
        trials: dict[Candidate, Trial] = {}
        for path in sorted(self._folder().glob("*.jsonl")) if self._record else ():
            lines: list[Trial] = []
            with suppress(*UNREADABLE, IndexError), open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._files.append(path)
                for data in map(json.loads, file):  # the last may be cut short
                    if data is None:
                        lines.pop()
                    else:
                        lines.append(trial_from_json(data))
            trials |= {trial.candidate: trial for trial in lines}
        return trials

    def note(self, trial: Trial | None) -> None:
        if self._record is None:
            return
        with suppress(OSError):  # the store has warned, or will
            if self._descriptor is None:
                self._folder().mkdir(parents=True, exist_ok=True)
                self._files.append(self._folder() / f"{uuid.uuid4().hex}.jsonl")
                self._descriptor = os.open(self._files[-1], os.O_WRONLY | os.O_CREAT, 0o666)
                fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            line = json.dumps(trial and trial_to_json(trial)) + "\n"
            os.write(self._descriptor, line.encode())

    @contextmanager
    def launching(self, candidate: Candidate) -> Iterator[None]:
        """Blames the candidate beforehand, and takes that back if it lives to."""
        self.note(Trial(candidate, Status.FATAL, "a process hung or died while launching it"))
        try:
            yield
        finally:
            self.note(None)

    def discard(self) -> None:
        for path in self._files:
            with suppress(OSError):
                path.unlink()
        if self._files:
            with suppress(OSError):
                self._folder().rmdir()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _folder(self) -> Path:
        assert self._record is not None
        return self._record.with_suffix(".unfinished")


class NotedTrials(dict[Candidate, Trial]):
    """Notes each trial that has a time, as a search enters it."""

    def __init__(self, known: Mapping[Candidate, Trial], journal: Journal) -> None:
        super().__init__(known)
        self._journal = journal

    def __setitem__(self, candidate: Candidate, trial: Trial) -> None:
        super().__setitem__(candidate, trial)
        if trial.samples_us:
            self._journal.note(trial)
