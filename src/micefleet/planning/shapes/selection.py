"""Forward selection of terms by their score tests.

A term must pass two bars. Its statistic, with a variance that allows for uneven noise, must be beyond chance
for the number of terms tried. And it must explain a share of the residual variance that matters.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from micefleet.numerics.linalg import Cholesky
from micefleet.planning.shapes.labels import Shape

#: The unexplained share of a float32 column below which it repeats the others.
REPEATS = 1e-4
_RUN = 2048
_HINGES = np.array([0.03, 0.12, 0.3, 0.5, 0.7, 0.88, 0.97])
# Of two terms that explain as much, the narrower wins by so much for each column.
_PARSIMONY = 6.0
# Every column costs time, so a wide term must gain this share of the bar more for each.
_COST = 0.5
_PLENTY = 8


@dataclass(frozen=True)
class Bar:
    #: The chance of adopting any idle curve, and again any idle product.
    alarm: float
    #: Of the residual variance.
    gain: float
    #: The columns that the model has gained so far. Each raises the bar for the next.
    adopted: int = 0

    def chance(self, freedom: np.ndarray | int, tried: int) -> np.ndarray:
        """The quantile of chi-squared, by Wilson and Hilferty's approximation."""
        z, variance = -NormalDist().inv_cdf(self.alarm / max(tried, 1)), 2 / (9 * np.maximum(freedom, 1))
        return freedom * (1 - variance + z * np.sqrt(variance)) ** 3

    def least(self, width: np.ndarray | int) -> np.ndarray | float:
        return self.gain * (1 + _COST * (width - 1)) * (1 + (self.adopted / _PLENTY) ** 2)

    def height(self, width: np.ndarray | int, responses: int, tried: int, rows: int) -> np.ndarray:
        freedom = width * responses
        return np.maximum(self.chance(freedom, tried), freedom + self.least(width) * rows)


class Trial(NamedTuple):
    #: Shape (columns, rows).
    cells: np.ndarray
    #: How many terms of its sort were looked at.
    tried: int
    #: The part of its gain that counts when terms are ranked.
    credit: float = 1.0
    binary: bool = False

    @property
    def cost(self) -> int:
        return cost(len(self.cells), self.binary)


def cost(width: int, binary: bool) -> int:
    """In columns of numbers. Indicators take a bit each, so a sweep reads them faster."""
    return -(-width // 2) if binary else width


def whitened(residuals: np.ndarray) -> np.ndarray:
    """Uncorrelated combinations with a mean square of 1: shape (responses, rows), in float32."""
    residuals = residuals.astype(np.float32, copy=False)
    spectrum, axes = np.linalg.eigh((residuals @ residuals.T).astype(np.float64) / residuals.shape[1])
    real = spectrum > max(1e-4 * spectrum[-1], 1e-12)
    return (axes[:, real] / np.sqrt(spectrum[real])).T.astype(np.float32) @ residuals


def gram_of(cells: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Of float32 cells of shape (columns, rows), summed in float64 between runs."""
    total = np.zeros((len(cells), len(cells)))
    for first in range(0, cells.shape[1], _RUN):
        run = cells[:, first : first + _RUN]
        run = run if weights is None else run * np.sqrt(weights[first : first + _RUN], dtype=np.float32)
        total += run @ run.T
    return total


def residuals_on(cells: np.ndarray, responses: np.ndarray) -> np.ndarray:
    responses = responses.astype(np.float32)
    coefficients = (responses @ cells.T) @ Cholesky.of(gram_of(cells), dependent=REPEATS).inverse()
    return responses - coefficients.astype(np.float32) @ cells


def hinges(score: np.ndarray) -> np.ndarray:
    """Ones, the score, and hinges that let any smooth function of it be fitted."""
    ordered = np.sort(score[:: len(score) // 2000 + 1])
    low, high = ordered[[len(ordered) // 500, -1 - len(ordered) // 500]]
    knots = ordered[(_HINGES[:: 1 if len(score) > 400 else 2] * len(ordered)).astype(np.intp)]
    knots, score = (
        (each - ordered[len(ordered) // 2]) / (ordered.clip(low, high).std() or 1) for each in (knots, score)
    )
    score, knots = score.clip(-8, 8).astype(np.float32), knots.astype(np.float32)[:, None]
    hinges = np.maximum((score - knots) * np.copysign(np.float32(1), knots), 0)
    return np.concatenate([np.ones((1, len(score)), np.float32), score[None], hinges])


def _orthonormal(gram: np.ndarray) -> np.ndarray:
    """Combinations of the columns, one in each row, without those that repeat others."""
    if len(gram) == 1:
        return gram**-0.5 if gram[0, 0] > REPEATS else gram[:0]
    spectrum, axes = np.linalg.eigh(gram)
    return (axes[:, spectrum > REPEATS] / np.sqrt(spectrum[spectrum > REPEATS])).T


def select(
    base: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray | None,
    trials: Mapping[Shape, Trial],
    bar: Bar,
    room: int,
) -> list[Shape]:
    """The terms that earn a place beside `base`, best first, within `room` columns.

    `residuals` are whitened. For a likelihood, `weights` is each row's information.
    """
    cells = np.concatenate([base, *(trial.cells for trial in trials.values())])
    (responses, rows), known = residuals.shape, len(base)
    plain = gram_of(cells, None if weights is None else weights / weights.mean())
    robust, moments = gram_of(cells, np.square(residuals).mean(axis=0)), cells @ residuals.T
    # Each row of `left` combines the cells into what the model so far leaves of one candidate column.
    inverse = Cholesky.of(plain[:known, :known], dependent=REPEATS).inverse()
    left = np.hstack([-plain[known:, :known] @ inverse, np.eye(len(cells) - known)])
    sizes = np.maximum(
        plain.diagonal()[known:] - plain[0, known:] ** 2 / plain[0, 0], 1e-3 * plain.diagonal()[known:]
    )
    left /= np.sqrt(np.maximum(sizes, 1e-9))[:, None]
    plain, robust, moments = left @ plain @ left.T, left @ robust @ left.T, left @ moments
    ends = np.cumsum([len(trial.cells) for trial in trials.values()])
    spans = {
        shape: slice(end - len(trials[shape].cells), end) for shape, end in zip(trials, ends, strict=True)
    }

    chosen: list[Shape] = []
    while True:
        best, most = None, -np.inf
        for shape, span in list(spans.items()):
            unit = _orthonormal(plain[span, span])
            slopes, freedom = unit @ moments[span], len(unit) * responses
            explained, least = float(np.vdot(slopes, slopes)), bar.least(trials[shape].cost) * rows
            # One that falls far short now will hardly gain from those that are adopted later.
            if trials[shape].cost > room or not freedom or explained - freedom < least / 4:
                del spans[shape]
                continue
            merit = explained * trials[shape].credit - _PARSIMONY * freedom - least
            if explained - freedom < least or merit < most:
                continue
            noise = unit @ robust[span, span] @ unit.T + 1e-3 * np.eye(len(unit))
            # One variance serves several responses, which is only roughly right.
            statistic = (slopes * np.linalg.solve(noise, slopes)).sum() / (1.25 if responses > 1 else 1)
            if statistic > bar.chance(freedom, trials[shape].tried):
                best, most = (shape, unit), merit
        if best is None:
            return chosen
        (shape, unit), span = best, spans.pop(best[0])
        chosen.append(shape)
        width = trials[shape].cost
        room, bar = room - width, replace(bar, adopted=bar.adopted + width)
        sweep = np.eye(len(plain))
        sweep[:, span] -= plain[:, span] @ unit.T @ unit
        plain, robust, moments = sweep @ plain @ sweep.T, sweep @ robust @ sweep.T, sweep @ moments
