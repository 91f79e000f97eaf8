"""Maximum likelihood from sums over blocks of rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from micefleet.numerics.families import Family
from micefleet.numerics.linalg import DEPENDENT, Cholesky, varying
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.sums import add

_MOST_PASSES = 80
# Parameters are in log odds or log means for a unit of spread. Past this, a Hessian is out of date.
_HESSIAN_REACH = 0.25
_LONGEST_STEP = 5.0
# A parameter that leaves no doubt about most rows.
_SHARP = 10.0
_MANY_PAIRS = 10


class Sums(NamedTuple):
    """What a block adds to a fit. The last two are None in a pass for the gradient alone."""

    gradient: np.ndarray
    loglik: float | None
    hessian: np.ndarray | None


def likelihood_sums(
    family: Family, matrix: Matrix, y: np.ndarray, parameters: np.ndarray, curvature: bool
) -> Sums:
    """The first column of `matrix` is the intercept. `hessian` is of the negative log likelihood."""
    return reduce(
        add,
        (
            tile_sums(family, matrix[tile], y[tile], parameters, curvature)
            for tile in matrix.tiles(2 * family.scores**2 * curvature)
        ),
    )


def tile_sums(
    family: Family,
    matrix: Matrix,
    y: np.ndarray,
    parameters: np.ndarray,
    curvature: bool,
    weights: np.ndarray | None = None,
    offset: np.ndarray | None = None,
) -> Sums:
    def weighted(by_row: np.ndarray) -> np.ndarray:
        return by_row if weights is None else by_row * weights

    coefficients, extras = family.split(parameters)
    eta = matrix.scores(coefficients)
    first = family.derivatives(eta if offset is None else eta + offset, y, extras)
    by_extras = (
        first.extras_by_row() @ weights if weights is not None and first.extras_by_row else first.extras
    )
    gradient = np.concatenate([matrix.weighted_sums(weighted(first.scores)).ravel(), by_extras])
    if not curvature:
        return Sums(gradient, None, None)
    second = first.curvature() if weights is None else first.curvature(weights)
    width, cut, hessian = coefficients.shape[1], coefficients.size, np.zeros((len(gradient), len(gradient)))
    matrix = matrix.compact()
    pairs = [(s, t) for s in range(family.scores) for t in range(s)]
    blocks = {}
    if len(pairs) >= _MANY_PAIRS:
        by_pair = np.concatenate([weighted(second.weights(s, slice(s))) for s in range(1, family.scores)])
        blocks = dict(zip(pairs, matrix.grams(by_pair), strict=True))
    for s, t in (*pairs, *((s, s) for s in range(family.scores))):
        one, other = slice(s * width, (s + 1) * width), slice(t * width, (t + 1) * width)
        hessian[one, other] = hessian[other, one] = (
            blocks[s, t] if blocks and s != t else matrix.gram(weighted(second.weights(s, t)), precise=False)
        )
    hessian[cut:, cut:] = second.extras
    if second.mixed is not None:
        hessian[cut:, :cut] = matrix.weighted_sums(weighted(second.mixed))
        hessian[:cut, cut:] = hessian[cut:, :cut].T
    return Sums(gradient, second.loglik, hessian)


@dataclass(frozen=True)
class Optimum:
    parameters: np.ndarray
    #: Of the Hessian, prior included, at `anchor`. Parameters that it does not identify are zero.
    factor: Cholesky
    anchor: np.ndarray
    #: At `anchor`, without the prior.
    loglik: float
    #: The share of the error that a step with this Hessian last left behind.
    contraction: float = 1.0
    passes: int = 0
    converged: bool = True
    #: Whether the Hessian was scaled up from a sample of the rows.
    sampled: bool = False

    def scaled_up(self, share: float) -> Optimum:
        """From a sample of this share of the rows."""
        factor = replace(self.factor, scale=self.factor.scale * share**0.5)
        return replace(self, factor=factor, loglik=self.loglik / share, contraction=1.0, sampled=True)


def maximise(
    family: Family,
    evaluate: Callable[[np.ndarray, bool], Sums],
    start: np.ndarray | Optimum,
    *,
    tolerance: float,
    slope_precision: float | np.ndarray = 0.0,
    reuse_hessian: bool = False,
    accept_sampled: bool = False,
    hold_dependent: bool = True,
    dependent: float = DEPENDENT,
) -> Optimum:
    """Newton's method, with steps halved where they lose likelihood.

    Parameters
    ----------
    evaluate
        Gives the sums over all rows at some parameters, with or without curvature.
    start
        Parameters, or the optimum for slightly different data, whose Hessian may serve again.
    tolerance
        The error that may remain, in standard errors.
    slope_precision
        Of a normal prior on each slope: one number, or one for each parameter.
    reuse_hessian
        Take steps from the gradient alone while they converge fast.
    accept_sampled
        Let the fit end on a sample's Hessian. If false, that serves one step, so that the costly one is
        taken close to the optimum.
    hold_dependent
        Hold at zero every column that repeats others. If false, hold only constant ones, and leave the
        rest to the prior.
    dependent
        The unexplained share of a column below which it counts as repeating the others.
    """
    known = start if isinstance(start, Optimum) and reuse_hessian else None
    parameters = start.parameters if isinstance(start, Optimum) else start
    precision = _precisions(family, len(parameters), slope_precision)
    contraction = known.contraction if known else 1.0
    best, best_objective, last_size, allowed = known, -np.inf, 0.0, None

    for passes in range(1, _MOST_PASSES + 1):
        fresh = known is None
        sums = evaluate(parameters, fresh)
        if known is None:
            assert sums.hessian is not None and sums.loglik is not None
            if allowed is None and not sums.hessian.any() and parameters.any():
                # A start that is sure of every row has no curvature to step by.
                parameters = parameters / 2
                continue
            if allowed is None:
                allowed = _estimable(family, sums.hessian, hold_dependent, dependent)
                if np.abs(parameters).max() > _SHARP:
                    # Among the few rows still in doubt, columns that the fit needs seem to repeat each other.
                    allowed |= (parameters != 0) & (precision > 0)
                if parameters[~allowed].any():
                    parameters = parameters * allowed
                    continue
            objective = sums.loglik - 0.5 * precision @ parameters**2
            # The slack covers rounding in a float32 design.
            if best and not objective >= best_objective - 1e-7 * abs(best_objective):
                parameters = (parameters + best.anchor) / 2
                continue
            factor = Cholesky.of(sums.hessian + np.diag(precision), allowed)
            best = known = Optimum(parameters, factor, parameters, sums.loglik)
            best_objective, contraction = objective, 1.0

        gradient = sums.gradient - precision * parameters
        step = known.factor.solve(gradient)
        size, reach = abs(gradient @ step) ** 0.5, float(np.abs(step).max())
        if not fresh and last_size:
            contraction = size / last_size
        # No likelihood checks a step with an old Hessian, so a long one is not taken.
        if not fresh and not (reach < 4 * _HESSIAN_REACH and (contraction < 0.5 or not last_size)):
            known = None
            continue
        if not np.isfinite(reach):
            break
        longest = max(_LONGEST_STEP, np.abs(parameters).max())
        step *= longest / max(reach, longest)
        while not family.admits(family.split(parameters + step)[1]):
            step /= 2
        parameters, last_size = parameters + step, size

        near = np.abs(parameters - known.anchor).max() < _HESSIAN_REACH
        left_behind = reach if fresh else max(reach, 1.2 * contraction)
        if known.sampled and not accept_sampled:
            known = None
        elif (near or fresh) and size * min(left_behind if near else 1, 1) < tolerance:
            return replace(known, parameters=parameters, contraction=contraction, passes=passes)
        elif not (near and reuse_hessian):
            known = None

    assert best is not None
    return Optimum(best.anchor, best.factor, best.anchor, best.loglik, 1.0, passes, converged=False)


def _precisions(family: Family, size: int, slope_precision: float | np.ndarray) -> np.ndarray:
    precision = np.full(size, slope_precision)
    coefficients, extras = family.split(precision)
    coefficients[:, 0], extras[:] = 0, family.extra_precision
    return precision


def _estimable(family: Family, hessian: np.ndarray, hold_dependent: bool, dependent: float) -> np.ndarray:
    width = (len(hessian) - family.extras) // family.scores
    gram = sum(hessian[at : at + width, at : at + width] for at in range(0, family.scores * width, width))
    assert isinstance(gram, np.ndarray)
    columns = (
        Cholesky.of(gram, dependent=dependent).identified if hold_dependent else varying(gram, dependent)
    )
    columns[0] = family.has_intercept
    return np.concatenate([np.tile(columns, family.scores), np.ones(family.extras, bool)])
