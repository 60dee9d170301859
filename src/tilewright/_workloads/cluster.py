"""A workload is spread over Ray actors, one a GPU. Each model of card tunes all of it."""

import json
import logging
import os
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tilewright._core import settings
from tilewright._core.errors import ArgumentError
from tilewright._core.store import catalogue
from tilewright._core.store.folder import holds_on
from tilewright._gpu.probe import interpreting
from tilewright._workloads.items import Item
from tilewright._workloads.job import Row
from tilewright._workloads.worker import Worker

try:
    import ray
except ImportError:
    raise ArgumentError("--ray needs Ray: pip install 'tilewright[ray]'") from None

logger = logging.getLogger("tilewright")

LOCAL = "local"
ATTEMPTS = 3  # a problem that has cost this many actors is the likely cause
BATCH = 8  # problems that compile together; neighbours in a workload tend to share kernels
QUIET_S = 10
START_S = 180  # for an actor, once there is nothing else to wait for


@contextmanager
def connected(address: str) -> Iterator[None]:
    # The interpreter stands in for two GPUs.
    local = {"num_gpus": 2 if interpreting() else None, "include_dashboard": False}
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(
            address,
            logging_level=logging.ERROR,
            log_to_driver=False,
            **(local if address == LOCAL else {}),
        )
    except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
        raise ArgumentError(f"cannot reach Ray at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@dataclass
class _Card:
    """This work is left for one model of card, under one build of Triton and torch."""

    platform: dict[str, Any]
    waiting: deque[int]
    losses: Counter[int] = field(default_factory=Counter)


@dataclass
class _Seat:
    """A seat is one GPU's place."""

    actor: Any
    card: _Card | None = None
    batch: deque[int] = field(default_factory=deque)  # the first is being tuned
    failed_starts: int = 0


class Spread:
    """It yields a row for each problem and model of card. A result is stored before its row."""

    def __init__(self, items: Sequence[Item], worker: type[Worker] = Worker) -> None:
        self._items, self._config = items, settings.current()
        self._worker = ray.remote(num_gpus=1, num_cpus=0)(worker)
        self._gpus = [int(n["Resources"].get("GPU", 0)) for n in ray.nodes() if n["Alive"]]
        if not any(self._gpus):
            raise ArgumentError("Ray has no GPUs to tune on")
        self._cards: dict[str, _Card] = {}
        self._calls: dict[Any, _Seat] = {}
        self._idle: list[_Seat] = []
        total, free = sum(self._gpus), ray.available_resources().get("GPU", 0)
        self._is_crowded, self._awaited = free < total, "an actor to start"
        if self._is_crowded:
            self._awaited = f"a free GPU, as other work holds {total - free:g} of Ray's {total}"
        self._last_error = f"waited {START_S} s for {self._awaited}"

    def __iter__(self) -> Iterator[Row]:
        for _ in range(sum(self._gpus)):
            self._seat_actor()
        while done := self._wait():
            yield from self._take(done[0], self._calls.pop(done[0]))
            self._idle = [seat for seat in self._idle if not self._assign(seat)]
        if not self._cards:
            raise ArgumentError(f"no Ray actor could start: {self._last_error}")
        for card in self._cards.values():
            yield from (self._lost(card, index, "no such card is left") for index in card.waiting)

    def _wait(self) -> list[Any]:
        if not self._calls:
            return []
        if any(seat.card for seat in self._calls.values()):
            return self._finished(None)
        if done := self._finished(QUIET_S):
            return done
        is_done = self._cards and not any(card.waiting for card in self._cards.values())
        if is_done and self._is_crowded:  # the GPUs that have not answered are someone else's
            return []
        logger.warning("waiting up to %d s for %s", START_S, self._awaited)
        return self._finished(START_S - QUIET_S)

    def _finished(self, timeout_s: float | None) -> list[Any]:
        return list(ray.wait([*self._calls], timeout=timeout_s)[0])

    def _seat_actor(self, failed_starts: int = 0) -> None:
        actor = self._worker.remote(self._config, max(self._gpus))
        self._calls[actor.platform.remote()] = _Seat(actor, failed_starts=failed_starts)

    def _take(self, call: Any, seat: _Seat) -> Iterator[Row]:
        try:
            answer = ray.get(call)
        except ray.exceptions.RayError as error:
            yield from self._replace(seat, str(error).strip().splitlines()[-1])
            return
        if seat.card is None:
            self._introduce(seat, answer)
        else:
            row, entries = answer
            catalogue.merge(self._config.store, entries)
            yield row | {
                "index": seat.batch.popleft(),
                "device": seat.card.platform["device"]["name"],
            }
        self._idle.append(seat)

    def _introduce(self, seat: _Seat, platform: dict[str, Any]) -> None:
        fresh = _Card(platform, deque(range(len(self._items))))
        seat.card = self._cards.setdefault(json.dumps(platform, sort_keys=True), fresh)
        sources = (self._config.store, *reversed(self._config.bundle))  # a later one overrules
        entries = (entry for source in sources for entry in catalogue.entries(source))
        seat.actor.learn.remote([r for r in entries if holds_on(r.key, platform)])

    def _assign(self, seat: _Seat) -> bool:
        """The result is false if there is nothing for the seat, for now."""
        assert seat.card
        waiting, upcoming = seat.card.waiting, []
        if not seat.batch and waiting:
            count = min(max(len(waiting) // sum(self._gpus), 1), BATCH)
            seat.batch.extend(waiting.popleft() for _ in range(count))
            upcoming = [self._items[index] for index in seat.batch]
        if seat.batch:
            self._calls[seat.actor.tune.remote(self._items[seat.batch[0]], upcoming)] = seat
        return bool(seat.batch)

    def _replace(self, seat: _Seat, cause: str) -> Iterator[Row]:
        """An error may have left CUDA unusable, so the actor goes even if it lives."""
        logger.warning("lost a Ray actor: %s", cause)
        ray.kill(seat.actor)
        self._last_error = cause
        if card := seat.card:
            card.losses[index := seat.batch[0]] += 1
            if card.losses[index] == ATTEMPTS:
                yield self._lost(card, seat.batch.popleft(), f"it cost {ATTEMPTS} actors: {cause}")
            card.waiting.extend(seat.batch)
        if (failed_starts := 0 if card else seat.failed_starts + 1) < ATTEMPTS:
            self._seat_actor(failed_starts)

    def _lost(self, card: _Card, index: int, cause: str) -> Row:
        item, device = self._items[index], card.platform["device"]["name"]
        named = {"op": item.op, "label": item.label, "shape": item.shape}
        return named | {"source": "failed", "note": cause, "index": index, "device": device}
