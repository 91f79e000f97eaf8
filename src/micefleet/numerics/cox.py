"""Cox's partial likelihood with Efron's ties, from two passes over blocks of rows in any order.

Each stratum has a run of *places*: one before any event, and then one for each time of an event. The first
pass adds up the rows that leave and enter at each place, which gives the hazard. The second gives the rest.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from micefleet.numerics.families import Family
from micefleet.numerics.jit import kernel
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.newton import Sums

_HIGHEST_SCORE = 200.0
_PLACES_AT_ONCE = 32_768


@dataclass(frozen=True)
class Cox(Family):
    """hazard(t) = baseline(t) exp(x'beta). Rows are not independent, so `Hazard` has the derivatives."""

    has_intercept: ClassVar[bool] = False

    def null_model(self, margin: np.ndarray) -> np.ndarray:
        return np.empty(0)


class Spells(NamedTuple):
    #: The first column is the constant.
    matrix: Matrix
    #: Shape (3, rows): the last place at which a row is at risk, the last before that, and 1 for an event.
    places: np.ndarray
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None

    def scores(self, coefficients: np.ndarray) -> np.ndarray:
        eta = self.matrix.scores(coefficients[None])[0].astype(np.float64)
        return (eta if self.offset is None else eta + self.offset).clip(-_HIGHEST_SCORE, _HIGHEST_SCORE)

    def add_to(self, sums: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """The first pass. `sums` has the shape that `sums_shape` gives."""
        weights = np.ones(len(self.matrix)) if self.weights is None else self.weights
        _add_risks(self.matrix.dense(), np.exp(self.scores(coefficients)), weights, self.places, sums)
        return sums


def sums_shape(places: int, width: int) -> tuple[int, int]:
    """Of x exp(x'beta) over the rows at risk and over the events; then the events' number and weight."""
    return places, 2 * width + 2


@kernel
def _add_risks(
    x: np.ndarray, risks: np.ndarray, weights: np.ndarray, places: np.ndarray, sums: np.ndarray
) -> None:
    width = x.shape[1]
    for i in range(len(risks)):
        last, before, risk = places[0, i], places[1, i], risks[i] * weights[i]
        if last <= before:
            continue
        for k in range(width):
            sums[last, k] += risk * x[i, k]
        # Nothing happens at the very first place.
        for k in range(width if before else 0):
            sums[before, k] -= risk * x[i, k]
        if places[2, i]:
            for k in range(width):
                sums[last, width + k] += risk * x[i, k]
            sums[last, 2 * width] += 1
            sums[last, 2 * width + 1] += weights[i]


@kernel
def _efron(sums: np.ndarray, firsts: np.ndarray, factors: np.ndarray) -> float:
    """Turn the sums into those over each risk set, and return the log of the likelihood's denominator.

    Tied events leave one by one, so that the j-th of d meets the total a = S - f D, with f = j / d.
    `factors` gets the weighted sums of 1/a, f/a, 1/a^2, f/a^2 and f^2/a^2.
    """
    width, logs = sums.shape[1] // 2 - 1, 0.0
    for place in range(len(sums) - 1, -1, -1):
        if place + 1 < len(sums) and not firsts[place + 1]:
            for k in range(width):
                sums[place, k] += sums[place + 1, k]
        events = int(sums[place, 2 * width])
        for j in range(events):
            share, weight = j / events, sums[place, 2 * width + 1] / events
            # Rounding must not leave less at risk than the events themselves.
            at_risk = max(sums[place, 0], sums[place, width]) - share * sums[place, width]
            logs += weight * math.log(at_risk)
            part = weight / at_risk
            factors[0, place] += part
            factors[1, place] += part * share
            factors[2, place] += part / at_risk
            factors[3, place] += part / at_risk * share
            factors[4, place] += part / at_risk * share * share
    return logs


@kernel
def _accumulate(steps: np.ndarray, firsts: np.ndarray) -> None:
    """Running totals down the rows, within each stratum."""
    for place in range(1, len(steps)):
        if not firsts[place]:
            for k in range(steps.shape[1]):
                steps[place, k] += steps[place - 1, k]


class Hazard(NamedTuple):
    """All that the second pass needs."""

    coefficients: np.ndarray
    #: The baseline, up to each place.
    cumulative: np.ndarray
    #: The part of a place's own step that its events escape by being tied.
    escaped: np.ndarray

    def expected(self, spells: Spells, scores: np.ndarray) -> np.ndarray:
        """The events that the model expects of each row."""
        last, before, events = spells.places
        exposure = (
            self.cumulative.take(last) - self.cumulative.take(before) - events * self.escaped.take(last)
        )
        return np.exp(scores) * exposure.clip(0)

    def sums(self, spells: Spells) -> Sums:
        scores, weights = spells.scores(self.coefficients), 1.0 if spells.weights is None else spells.weights
        events = weights * (spells.places[2] * (spells.places[0] > spells.places[1]))
        expected = weights * self.expected(spells, scores)
        gradient = spells.matrix.weighted_sums((events - expected)[None])[0]
        return Sums(gradient, float(events @ scores), spells.matrix.gram(expected))


class RiskSets:
    def __init__(self, sums: np.ndarray, firsts: np.ndarray, coefficients: np.ndarray) -> None:
        """From the first pass over all rows, whose `sums` it overwrites. `firsts` marks new strata."""
        self._sums, self._firsts, self._width = sums, firsts, len(coefficients)
        self._factors = np.zeros((5, len(sums)))
        self._logs = _efron(sums, firsts, self._factors)
        _accumulate(cumulative := self._factors[0].reshape(-1, 1).copy(), firsts)
        self.hazard = Hazard(coefficients, cumulative[:, 0], self._factors[1])

    def _parts(self) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
        """Some places, their sums over the rows at risk and over the events, and their factors."""
        for first in range(0, len(self._sums), _PLACES_AT_ONCE):
            part = slice(first, first + _PLACES_AT_ONCE)
            own = self._sums[part]
            yield part, own[:, : self._width], own[:, self._width : -2], self._factors[:, part]

    def completed(self, second: Sums) -> Sums:
        """The likelihood's sums, given the second pass over all rows."""
        assert second.hessian is not None and second.loglik is not None
        hessian = second.hessian.copy()
        for _, at_risk, ended, factors in self._parts():
            hessian -= (at_risk.T * factors[2]) @ at_risk
            if factors[3].any():
                mixed = (at_risk.T * factors[3]) @ ended
                hessian += mixed + mixed.T - (ended.T * factors[4]) @ ended
        hessian[0] = hessian[:, 0] = 0
        return Sums(second.gradient, second.loglik - self._logs, hessian)

    def influence(self, room: np.ndarray) -> Influence:
        """`room` has the shape (3, places, width)."""
        for part, at_risk, ended, factors in self._parts():
            one, tied, square, tied_square, both = factors[:, :, None]
            room[0, part] = square * at_risk - tied_square * ended
            room[1, part] = tied_square * at_risk - both * ended
            room[2, part] = (one * at_risk - tied * ended) / self._sums[part, -1:].clip(1e-300)
        _accumulate(room[0], self._firsts)
        return Influence(self.hazard, *room)


class Influence(NamedTuple):
    hazard: Hazard
    #: As those of `hazard`, with each step times the mean row at risk.
    cumulative: np.ndarray
    escaped: np.ndarray
    #: The mean row that each place's events are compared with.
    means: np.ndarray

    def gradients(self, spells: Spells) -> np.ndarray:
        """Each row's weighted score residual: shape (rows, width)."""
        (last, before, events), scores = spells.places, spells.scores(self.hazard.coefficients)
        ended, risks = events[:, None], np.exp(scores)[:, None]
        residuals = spells.matrix.dense() * (events - self.hazard.expected(spells, scores))[:, None]
        residuals += risks * (self.cumulative.take(last, axis=0) - self.cumulative.take(before, axis=0))
        residuals -= ended * (self.means.take(last, axis=0) + risks * self.escaped.take(last, axis=0))
        return residuals if spells.weights is None else residuals * spells.weights[:, None]
