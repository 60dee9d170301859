"""A search keeps a journal as it goes, for the next one if this process dies.

Rewriting the entry around every launch would take longer than the launches.
"""

import json
import os
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from tilewright._core.files import is_locked, lock, read_at_most
from tilewright._core.store.entry import trial_from_json, trial_to_json
from tilewright._core.store.folder import UNREADABLE
from tilewright._core.trial import Candidate, Status, Trial

MAX_BYTES = 64 * 2**20
# A scheduler's kill looks the same, so one such death only casts suspicion.
DIED_ONCE = "a process hung or died while launching it"
DIED_TWICE = "two processes in turn hung or died while launching it"


def is_suspect(trial: Trial) -> bool:
    return trial.status is Status.FATAL and trial.reason == DIED_ONCE


class Journal:
    """A journal lies beside an entry. Each line is a trial, or null to take back the one before."""

    def __init__(self, entry: Path | None) -> None:
        self._entry = entry
        self.suspects: Collection[Candidate] = ()  # that one process has died while launching
        self._files: list[Path] = []
        self._descriptor: int | None = None

    def recover(self) -> dict[Candidate, Trial]:
        """These are the trials of searches that died. A live search locks its journal.

        Without locks a live one is read too, which costs its config in hand a test in isolation.
        """
        found: list[Trial] = []
        for path in sorted(self._folder().glob("*.jsonl")) if self._entry else ():
            lines: list[Trial] = []
            with suppress(*UNREADABLE, IndexError), open(path, "rb") as file:
                if is_locked(file):
                    continue
                self._files.append(path)
                # The last line may be cut short.
                for data in map(json.loads, read_at_most(file, MAX_BYTES).splitlines()):
                    if data is None:
                        lines.pop()
                    else:
                        lines.append(trial_from_json(data))
            found += lines
        found.sort(key=lambda trial: (trial.status is Status.FATAL, not is_suspect(trial)))
        return {trial.candidate: trial for trial in found}

    def written_bytes(self) -> int:
        """This grows for as long as any search of the entry is getting on."""
        with suppress(OSError):
            return sum(path.stat().st_size for path in self._folder().glob("*.jsonl"))
        return 0

    def note(self, trial: Trial | None) -> None:
        if self._entry is None:
            return
        with suppress(OSError):  # the store has warned, or will
            if self._descriptor is None:
                self._folder().mkdir(parents=True, exist_ok=True)
                self._files.append(self._folder() / f"{uuid.uuid4().hex}.jsonl")
                self._descriptor = os.open(self._files[-1], os.O_WRONLY | os.O_CREAT, 0o666)
                lock(self._descriptor)
            line = json.dumps(trial and trial_to_json(trial)) + "\n"
            os.write(self._descriptor, line.encode())

    @contextmanager
    def launching(self, candidate: Candidate) -> Iterator[None]:
        """The candidate is blamed beforehand, and is cleared if the process survives it."""
        self.note(
            Trial(candidate, Status.FATAL, DIED_TWICE if candidate in self.suspects else DIED_ONCE)
        )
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
        assert self._entry is not None
        return self._entry.with_suffix(".unfinished")


class JournalledTrials(dict[Candidate, Trial]):
    """Each trial that has a time goes into the journal, as a search enters it."""

    def __init__(self, known: Mapping[Candidate, Trial], journal: Journal) -> None:
        super().__init__(known)
        self._journal = journal

    def __setitem__(self, candidate: Candidate, trial: Trial) -> None:
        super().__setitem__(candidate, trial)
        if trial.samples_us:
            self._journal.note(trial)
