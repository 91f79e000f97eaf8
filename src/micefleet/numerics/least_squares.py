"""Linear regression from cross-products, and a draw from its posterior.

Throughout, `cross` is the cross-product matrix of (intercept, predictors, target).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from micefleet.numerics.linalg import DEPENDENT, Cholesky, varying


@dataclass(frozen=True)
class LinearFit:
    coefficients: np.ndarray
    residual_squares: float
    df: float
    factor: Cholesky
    #: Ridge penalty on the slopes; 0 for plain least squares.
    penalty: float = 0.0

    @property
    def sigma(self) -> float:
        return (self.residual_squares / self.df) ** 0.5 if self.df > 0 else 0.0

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Coefficients and residual standard deviation, under the usual flat prior."""
        sigma = (self.residual_squares / rng.chisquare(self.df)) ** 0.5 if self.df > 0 else 0.0
        return self.coefficients + sigma * self.factor.deviate(rng), sigma


def least_squares(
    cross: np.ndarray, penalty: float = 0.0, spared: Sequence[int] = (), dependent: float = DEPENDENT
) -> LinearFit:
    """The penalty falls on every column but those `spared`, the intercept among them."""
    gram, moments, allowed = cross[:-1, :-1], cross[-1, :-1], None
    spared = list(spared)
    if penalty:
        allowed, penalties = varying(gram), np.full(len(gram), penalty)
        allowed[0], penalties[spared] = True, 0
        gram = gram + np.diag(penalties)
    factor = Cholesky.of(gram, allowed, dependent)
    coefficients = factor.solve(moments)
    residual_squares = max(float(cross[-1, -1] - coefficients @ moments), 0.0)
    df = float(cross[0, 0]) - (factor.identified[spared].sum() if penalty else len(factor.active))
    return LinearFit(coefficients, residual_squares, df, factor, penalty)


def shrinking_least_squares(
    cross: np.ndarray, spared: Iterable[int] = (), dependent: float = DEPENDENT
) -> LinearFit:
    """Least squares, or ridge regression where there are under two rows for each parameter.

    The predictors that are `spared` keep their full effects, as long as the rows suffice for them.
    """
    plain = least_squares(cross, dependent=dependent)
    slopes = len(plain.factor.active) - 1
    if plain.df > slopes or cross[0, 0] < 2 or not slopes:
        return plain
    kept = [0, *spared]
    if 2 * len(kept) > cross[0, 0]:
        kept = [0]
    return least_squares(cross, _likeliest_penalty(cross, kept), kept, dependent)


def partial_out(cross: np.ndarray, known: Sequence[int] | np.ndarray) -> np.ndarray:
    """The cross-products of what the `known` columns leave unexplained of every column."""
    links = cross[known]
    return cross - links.T @ Cholesky.of(links[:, known]).inverse() @ links


def rounding_gain(cross: np.ndarray, fit: LinearFit) -> float:
    """About how many standard errors the fit moves for each unit of relative error in `cross`."""
    if fit.penalty or not fit.residual_squares:
        return np.inf
    # The least share of a column, the target included, that the columns before it leave unexplained.
    unexplained = min(fit.factor.lower.diagonal().min() ** 2, fit.residual_squares / cross[-1, -1])
    return float(cross[0, 0] ** 0.5 / unexplained)


def _likeliest_penalty(cross: np.ndarray, spared: Sequence[int]) -> float:
    """The ridge penalty with the highest marginal likelihood."""
    rows, others = cross[0, 0] - len(spared) + 1, np.setdiff1d(np.arange(len(cross)), spared)
    centred = partial_out(cross, spared)[np.ix_(others, others)]
    spectrum, directions = np.linalg.eigh(centred[:-1, :-1])
    spectrum = np.maximum(spectrum, 0)
    # With more predictors than rows the likelihood can peak at interpolation, which leaves no residual.
    penalties = spectrum.max() * np.logspace(-2 if len(spectrum) >= rows - 2 else -6, 3, 46)[:, None]
    explained = ((centred[-1, :-1] @ directions) ** 2 / (spectrum + penalties)).sum(axis=1)
    residual = np.maximum(centred[-1, -1] - explained, 1e-300)
    deviance = (rows - 1) * np.log(residual) + np.log1p(spectrum / penalties).sum(axis=1)
    return float(penalties[deviance.argmin(), 0])
