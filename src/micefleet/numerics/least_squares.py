"""Linear regression from cross-products, and a draw from its posterior.

Throughout, `cross` is the cross-product matrix of (intercept, predictors, target).
"""

from dataclasses import dataclass

import numpy as np

from micefleet.numerics.linalg import Cholesky, varying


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


def least_squares(cross: np.ndarray, penalty: float = 0.0) -> LinearFit:
    gram, moments, allowed = cross[:-1, :-1], cross[-1, :-1], None
    if penalty:
        allowed = varying(gram)
        allowed[0] = True
        gram = gram + np.diag(np.r_[0.0, np.full(len(gram) - 1, penalty)])
    factor = Cholesky.of(gram, allowed)
    coefficients = factor.solve(moments)
    residual_squares = max(float(cross[-1, -1] - coefficients @ moments), 0.0)
    df = float(cross[0, 0]) - (1 if penalty else len(factor.active))
    return LinearFit(coefficients, residual_squares, df, factor, penalty)


def shrinking_least_squares(cross: np.ndarray) -> LinearFit:
    """Least squares, or ridge regression where there are under two rows for each parameter."""
    plain = least_squares(cross)
    slopes = len(plain.factor.active) - 1
    if plain.df > slopes or cross[0, 0] < 2 or not slopes:
        return plain
    return least_squares(cross, _likeliest_penalty(cross))


def rounding_gain(cross: np.ndarray, fit: LinearFit) -> float:
    """About how many standard errors the fit moves for each unit of relative error in `cross`."""
    if fit.penalty or not fit.residual_squares:
        return np.inf
    # The least share of a column, the target included, that the columns before it leave unexplained.
    unexplained = min(fit.factor.lower.diagonal().min() ** 2, fit.residual_squares / cross[-1, -1])
    return float(cross[0, 0] ** 0.5 / unexplained)


def _likeliest_penalty(cross: np.ndarray) -> float:
    """The ridge penalty with the highest marginal likelihood."""
    rows = cross[0, 0]
    centred = cross[1:, 1:] - np.outer(cross[0, 1:], cross[0, 1:]) / rows
    spectrum, directions = np.linalg.eigh(centred[:-1, :-1])
    spectrum = np.maximum(spectrum, 0)
    # With more predictors than rows the likelihood can peak at interpolation, which leaves no residual.
    penalties = spectrum.max() * np.logspace(-2 if len(spectrum) >= rows - 2 else -6, 3, 46)[:, None]
    explained = ((centred[-1, :-1] @ directions) ** 2 / (spectrum + penalties)).sum(axis=1)
    residual = np.maximum(centred[-1, -1] - explained, 1e-300)
    deviance = (rows - 1) * np.log(residual) + np.log1p(spectrum / penalties).sum(axis=1)
    return float(penalties[deviance.argmin(), 0])
