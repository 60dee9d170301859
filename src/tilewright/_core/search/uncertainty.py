"""A candidate's time is uncertain, given the model's prediction and the times measured so far."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tilewright._core.search.ranking import Estimate

DRAWS = 512
# Standard deviations of the model's error in the logarithm of time, by what shares that error.
PROBLEM_ERROR = 0.3
FAMILY_ERROR = 0.04
TILE_ERROR = 0.03
BINARY_ERROR = 0.02
OWN_ERROR = 0.015
SCREENING_NOISE = 0.015
FREEDOM = 6  # degrees of it: the fewer, the likelier a gross error

Draws = NDArray[np.float64]  # a row for each estimate, a column for each possible world


class UncertainTimes:
    """The model's errors are taken for a Student-t process.

    A slow tile makes its relatives look slow too, and any surprise makes all of them less certain.
    """

    def __init__(self, estimates: Sequence[Estimate], uncertainty: float) -> None:
        """`uncertainty` scales the errors, for a card that the model was not fitted to."""
        traits: list[tuple[float, Sequence[Hashable]]] = [
            (PROBLEM_ERROR, [None] * len(estimates)),
            (uncertainty * FAMILY_ERROR, [e.candidate.family for e in estimates]),
            (uncertainty * TILE_ERROR, [e.tile for e in estimates]),
            (uncertainty * BINARY_ERROR, [e.binary for e in estimates]),
            (uncertainty * OWN_ERROR, range(len(estimates))),
        ]
        random = np.random.default_rng(0)
        self._traits = [(error, _numbered(values)) for error, values in traits]
        self._predicted = np.log([[e.time_us * e.handicap] for e in estimates])
        spreads = np.sqrt(FREEDOM / random.chisquare(FREEDOM, DRAWS))
        self._noise = spreads * SCREENING_NOISE * random.standard_normal((len(estimates), DRAWS))
        self._errors = spreads * sum(
            error * random.standard_normal((groups.max() + 1, DRAWS))[groups]
            for error, groups in self._traits
        )

    def draw(self, measured_us: Mapping[int, float]) -> Draws:
        """Each draw holds logarithms of times that could be true. `measured_us` goes by index."""
        draws: Draws = self._predicted + self._errors
        if not (seen := list(measured_us)):
            return draws
        shared = np.sum([error**2 * (g[:, None] == g[seen]) for error, g in self._traits], axis=0)
        precision = np.linalg.inv(shared[seen] + SCREENING_NOISE**2 * np.eye(len(seen)))
        weights = _product(shared, precision)
        surprises = np.log([[time_us] for time_us in measured_us.values()]) - self._predicted[seen]
        strangeness = (surprises * _product(precision, surprises)).sum()
        unexplained = self._errors - _product(weights, self._errors[seen] + self._noise[seen])
        unexplained *= np.sqrt((FREEDOM + strangeness) / (FREEDOM + len(seen)))
        draws = self._predicted + _product(weights, surprises) + unexplained
        return draws


def expected_gain(draws: Draws, best: Draws) -> Draws:
    """Each row would lower `best` by this much, on average."""
    gains: Draws = np.maximum(best - draws, 0).mean(axis=-1)
    return gains


def best_picks(draws: Draws, best: Draws, count: int, least_gain: float) -> list[int]:
    """These rows have the most to gain, each given those before it, so they are not all alike."""
    picks: list[int] = []
    while len(picks) < min(count, len(draws)):
        gains = expected_gain(draws, best)
        if gains.max() < least_gain:
            break
        picks.append(int(gains.argmax()))
        best = np.minimum(best, draws[picks[-1]])
    return picks


def _numbered(values: Sequence[Hashable]) -> NDArray[np.int64]:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], dtype=np.int64)


def _product(a: Draws, b: Draws) -> Draws:
    """BLAS is avoided, as its threads would queue behind the compile workers."""
    product: Draws = np.einsum("ij,jk->ik", a, b)
    return product
