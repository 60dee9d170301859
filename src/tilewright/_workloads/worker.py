"""A `Worker` tunes on one GPU for a driver elsewhere, with which it shares no files."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tilewright._core import settings
from tilewright._core.errors import ArgumentError
from tilewright._core.store import catalogue
from tilewright._core.store.entry import Entry
from tilewright._core.store.folder import read_entry
from tilewright._gpu.probe import interpreting
from tilewright._tuner.keys import platform_key
from tilewright._workloads.items import Item
from tilewright._workloads.job import Job, Row


class Worker:
    def __init__(self, config: settings.Settings, neighbours: int = 1) -> None:
        """`neighbours` is how many workers share this host's cores."""
        os.environ["LOCAL_WORLD_SIZE"] = str(neighbours)
        self._folder = TemporaryDirectory(prefix="tilewright-")
        self._root = Path(self._folder.name)
        self._settings = vars(replace(config, store=self._root, bundle=()))
        self._sent: dict[Path, tuple[int, int]] = {}
        with settings.overriding(**self._settings):
            self.job = Job(None, interprets=interpreting(), is_bulk=True)

    def platform(self) -> dict[str, Any]:
        """A platform is a card, with its builds of Triton and torch."""
        if self.job.where is None:
            raise ArgumentError("a worker found no GPU that Triton supports")
        return platform_key(self.job.device)

    def learn(self, known: Sequence[Entry]) -> None:
        catalogue.merge(self._root, known)
        self._news()

    def tune(self, item: Item, next_items: Sequence[Item]) -> tuple[Row, list[Entry]]:
        with settings.overriding(**self._settings):
            self.job.start(next_items)
            row = self.job.run(item)
        return row, [read_entry(path) for path in self._news()]

    def _news(self) -> list[Path]:
        statuses = {path: path.stat() for path in catalogue.paths(self._root).values()}
        versions = {path: (s.st_ino, s.st_mtime_ns) for path, s in statuses.items()}
        changed = [path for path in versions if versions[path] != self._sent.get(path)]
        self._sent = versions
        return changed
