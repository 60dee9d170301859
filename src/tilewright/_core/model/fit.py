"""`fit` sets the model's constants from measured times."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from tilewright._core.device import Device
from tilewright._core.model.constants import PER_CARD, TUNABLE, Constants
from tilewright._core.model.price import Price
from tilewright._core.model.work import Work

ROUNDS = 2
ROWS_PER_PROBLEM = 120
ALWAYS_KEPT = 20  # of those measured fastest, and of those predicted to be
# A config's weight is its share of the best speed to this power, above a floor.
FOCUS = 6
LEAST_WEIGHT = 0.01
# An error that a whole problem shares does not change its ranking, so it counts for this much.
SHARED_ERROR_WEIGHT = 0.3
OUTLIER_ERROR = 0.1  # larger ones count in proportion, not as squares
PICK_BLUR = 0.02  # predictions this close are taken to be picked about as often
# Holds a constant that the measurements say little about near its starting value.
RIDGE = 0.05

Floats = NDArray[np.float64]


class Timed(NamedTuple):
    work: Work
    times_us: Floats
    weight: float = 1.0


class _Rows(NamedTuple):
    work: Work
    times_us: Floats
    regrets: Floats
    weights: Floats  # which add up to 1 within a problem
    problem: NDArray[np.int64]
    problem_weights: Floats


def fit(
    cards: Mapping[Device, Sequence[Timed]], ridge: float = RIDGE, held: Collection[str] = ()
) -> dict[Device, Constants]:
    """The fit is least squares on errors in the logarithm of time, and on the first picks' regret.

    It starts from the devices' own constants, and keeps those named in `held`. Several cards
    share all but PER_CARD.
    """
    first = next(iter(cards))
    slots = [(card, name) for card in cards for name in (TUNABLE if card is first else PER_CARD)]
    slots = [(card, name) for card, name in slots if name not in held]
    start = logs = np.log([getattr(card.constants, name) for card, name in slots])

    def constants(logs: Floats, card: Device) -> Constants:
        named = zip(slots, np.exp(logs), strict=True)
        values: dict[str, Any] = {n: float(v) for (owner, n), v in named if owner in (first, card)}
        return replace(card.constants, **values)

    def residuals(logs: Floats, rows: dict[Device, _Rows]) -> Floats:
        misfits = (_misfit(rows[card], card, constants(logs, card)) for card in cards)
        return np.concatenate([*misfits, ridge * (logs - start)])

    for _ in range(ROUNDS):
        rows = {card: _rows(cards[card], card, constants(logs, card)) for card in cards}
        logs = least_squares(residuals, logs, args=(rows,), x_scale=1.0, max_nfev=10).x
    return {card: constants(logs, card) for card in cards}


def accuracy(problems: Sequence[Timed], device: Device, constants: Constants) -> dict[str, float]:
    pairs = [(Price(work, device, constants).time_us, times_us) for work, times_us, _ in problems]
    return {
        "first_pick_speed": geometric_mean(t.min() / t[guess.argmin()] for guess, t in pairs),
        "median_error": float(
            np.median(np.concatenate([abs(guess / t - 1) for guess, t in pairs]))
        ),
    }


def _misfit(rows: _Rows, device: Device, constants: Constants) -> Floats:
    errors = np.log(Price(rows.work, device, constants).time_us / rows.times_us)
    shared = np.bincount(rows.problem, rows.weights * errors)[rows.problem]
    odds = np.exp(np.clip((shared - errors - rows.regrets) / PICK_BLUR, -300, 300))
    regrets = np.bincount(rows.problem, odds * rows.regrets) / np.bincount(rows.problem, odds)
    errors -= (1 - SHARED_ERROR_WEIGHT) * shared
    errors /= (1 + (errors / OUTLIER_ERROR) ** 2) ** 0.25
    weights = rows.weights * rows.problem_weights[rows.problem]
    return np.concatenate([np.sqrt(weights) * errors, np.sqrt(rows.problem_weights) * regrets])


def _rows(problems: Sequence[Timed], device: Device, constants: Constants) -> _Rows:
    """Configs that are fast, or are taken for fast, all count. The rest are sampled."""
    random, parts = np.random.default_rng(0), []
    for number, (work, times_us, _) in enumerate(problems):
        predicted_us = Price(work, device, constants).time_us
        speeds = np.maximum(times_us.min() / times_us, predicted_us.min() / predicted_us)
        weights = speeds**FOCUS + LEAST_WEIGHT
        chances = np.minimum(ROWS_PER_PROBLEM * weights / weights.sum(), 1)
        for order in (times_us.argsort(), predicted_us.argsort()):
            chances[order[:ALWAYS_KEPT]] = 1
        kept = random.random(len(times_us)) < chances
        weights /= chances * (weights / chances)[kept].sum()
        regrets = np.log(times_us / times_us.min())
        table = np.broadcast_arrays(*work, times_us, regrets, weights, number)
        parts.append(np.array(table)[:, kept])
    *columns, times_us, regrets, weights, problem = np.concatenate(parts, axis=1)
    problem_weights = np.array([timed.weight for timed in problems])
    return _Rows(Work(*columns), times_us, regrets, weights, problem.astype(int), problem_weights)
