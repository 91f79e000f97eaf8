"""Scores on which donors are matched, and the search among them.

Each score is a regression of some function of the target, in units of what that regression leaves
unexplained. So a score counts in the distance by how much it tells.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from micefleet.methods.base import Cases, Draw, Recipients, Record, Target, Training
from micefleet.methods.response import Response
from micefleet.numerics import neighbours
from micefleet.numerics.least_squares import LinearFit, least_squares, shrinking_least_squares
from micefleet.numerics.linalg import Cholesky, varying
from micefleet.numerics.matrix import Matrix

#: Of a target's spread: what float32 leaves of an exact fit.
LEAST_SIGMA = 1e-4
_MOST_MODES = 3
# Of more donors than this, a random half serves as the resample.
_PLENTY = 12_000
# Sums in float32 have seven digits.
_REPEATS = 1e-6
_RIDGE = 10


def discriminants(gram: np.ndarray, sums: np.ndarray, most: int) -> np.ndarray:
    """Fisher's, best first, from the rows' cross-products and their sums by level: shape (scores, slots).

    Each is weighted by how much better than chance it separates the levels.
    """
    sums = sums[sums[:, 0] > 0]
    rows, levels = gram[0, 0], len(sums)
    if len(gram) == 1 or not 1 < levels < rows:
        return np.empty((0, len(gram)))
    total = gram[1:, 1:] - np.outer(gram[0, 1:], gram[0, 1:]) / rows
    varied = varying(gram, _REPEATS)[1:]
    # With few rows for each predictor, plain scores would mostly tell each donor's own level.
    ridge = _RIDGE * (varied.sum() / rows) ** 2
    factor = Cholesky.of(total + np.diag(ridge * total.diagonal()), varied, _REPEATS)
    if not len(factor.active):
        return np.empty((0, len(gram)))
    means = factor.whitened(((sums[:, 1:] - sums[:, :1] * gram[0, 1:] / rows) / np.sqrt(sums[:, :1])).T)
    # With many levels, the same directions come faster from the cross-products.
    many = levels > len(means)
    directions, shares, _ = np.linalg.svd(
        means @ means.T if many else means, full_matrices=False, hermitian=many
    )
    shares = shares[: min(most, levels - 1)] ** (1 if many else 2)
    chance = min((levels - 1 + len(factor.active) / (1 + ridge)) / rows, 0.99)
    signal = np.clip((shares - chance) / (1 - chance), 1e-6, 0.9999)
    weights = factor.coefficients(directions[:, : len(signal)] * np.sqrt(rows * signal / (1 - signal))).T
    return np.column_stack([-weights @ gram[0, 1:] / rows, weights])


def gram_in(training: Training) -> np.ndarray:
    """The predictors' cross-products. Scores need few digits, since donors and recipients share any error."""
    return training.cross_products(False)[0][:-1, :-1]


def target_sums(matrix: Matrix, y: np.ndarray) -> np.ndarray:
    return np.append(matrix.weighted_sums(y[None]), y @ y)


def bordered(gram: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """The cross-products of the predictors and, after them, those that `target_sums` gave."""
    cross = np.empty((len(sums), len(sums)))
    cross[:-1, :-1], cross[-1], cross[:, -1] = gram, sums, sums
    return cross


def outside(spikes: Sequence[float], cases: Cases) -> Cases:
    return cases.subset((cases.y != np.array(spikes)[:, None]).all(axis=0)) if spikes else cases


def fit_response(training: Training, response: Response) -> tuple[LinearFit, np.ndarray, int] | None:
    """The fit of the mean, the drawn coefficients of every further score, and the rows; None if too few."""
    gram = None if response.spikes else gram_in(training)
    sums, own = training.total(partial(_mean_sums, response))
    gram = own if gram is None else gram
    if gram[0, 0] < 3:
        return None
    fit = shrinking_least_squares(bordered(gram, sums), training.target.spares(training.slots), _REPEATS)
    scores = [np.empty((0, len(gram)))]
    if response.uneven or response.cuts:
        sizes, bins = training.total(partial(_score_sums, response, fit.coefficients))
        if response.uneven:
            coefficients, sigma = least_squares(bordered(gram, sizes), dependent=_REPEATS).draw(training.rng)
            scores.append(coefficients[None] / max(sigma, LEAST_SIGMA))
        if response.cuts:
            scores.append(discriminants(gram, bins, _MOST_MODES))
    return fit, np.concatenate(scores), round(gram[0, 0])


def _mean_sums(response: Response, cases: Cases) -> tuple[np.ndarray, Any]:
    """With spikes, also the cross-products of the other rows."""
    cases = outside(response.spikes, cases)
    gram = cases.matrix.gram(precise=False) if response.spikes else None
    return target_sums(cases.matrix, response.modelled(cases.y)), gram


def _score_sums(response: Response, coefficients: np.ndarray, cases: Cases) -> tuple[Any, Any]:
    cases, sizes, bins = outside(response.spikes, cases), None, None
    if response.uneven:
        errors = response.modelled(cases.y) - cases.matrix.scores(coefficients[None])[0]
        sizes = target_sums(cases.matrix, np.abs(errors))
    if response.cuts:
        bins = cases.matrix.level_sums(response.bins(cases.y), len(response.cuts) + 1)
    return sizes, bins


def strata_of(matrix: Matrix, slot: int) -> np.ndarray:
    """Each row's stratum from 1, or 0 if it has none."""
    if not slot:
        return np.zeros(len(matrix), np.int32)
    return Matrix(matrix.x, matrix.rows, np.array([slot])).dense()[:, 0].astype(np.int32)


def neighbour_donations(cases: Cases, draw: Draw, key: int) -> tuple[np.ndarray, ...]:
    """The scores, stratum and value of each copy of a resampled donor."""
    slot = draw.details["strata"]
    donors, copies = cases.resampled(key, halving=draw.rows > _PLENTY and not slot)
    if copies.max(initial=1) > 1:
        donors = donors.subset(np.arange(len(copies)).repeat(copies))
    return donors.matrix.scores(draw.details["scores"]).T, strata_of(donors.matrix, slot), donors.y


def neighbour_pool(donations: tuple[np.ndarray, ...], target: Target) -> Record:
    scores, strata, values = donations
    pool: Record = {"tree": neighbours.grow(neighbours.points(scores)), "values": values}
    if target.strata:
        sizes = np.append(np.bincount(strata, minlength=1), 0)
        sizes[0] = 0
        pool |= {"strata": neighbours.grow(neighbours.points(scores, strata)), "sizes": sizes}
    return pool


def neighbour(
    recipients: Recipients, scores: np.ndarray, pool: Record, count: int, uniforms: np.ndarray
) -> np.ndarray:
    """One of the `count` nearest donors to each recipient, from its own stratum if that has any."""
    counts = np.full(len(scores), count)
    if "strata" not in pool:
        return neighbours.pick(pool["tree"], neighbours.points(scores), counts, uniforms)
    strata = strata_of(recipients.matrix, recipients.target.strata)
    sizes, donors = pool["sizes"].take(strata, mode="clip"), np.empty(len(scores), np.int32)
    own = sizes > 0
    cells = neighbours.points(scores[own], strata[own])
    donors[own] = neighbours.pick(pool["strata"], cells, np.minimum(sizes[own], count), uniforms[own])
    donors[~own] = neighbours.pick(
        pool["tree"], neighbours.points(scores[~own]), counts[~own], uniforms[~own]
    )
    return donors
