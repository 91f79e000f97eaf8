"""The filter against the dense normal distribution that it stands for."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from micefleet.numerics.kalman import Filtered, Series
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.variances import Variances

VARIANCES = Variances((1.0, 1.0), sloped=1, rates=(0.3, 0.01))
PARAMETERS = np.array([0.4, 0.7, 0.5, 0.3, 0.1, 0.35, np.log(0.3)])
OUTER, INNER = np.repeat([0, 1], [9, 5]), np.repeat([0, 1, 2, 3], [5, 4, 1, 4])
RNG = np.random.default_rng(0)
TIMES, Z, Y = RNG.exponential(size=14).cumsum(), RNG.normal(size=14), RNG.normal(size=14)
SEEN = ~np.isin(np.arange(14), [0, 3, 8, 9])


def dense(parameters):
    """The covariance of the effects, and that of the observed residuals."""
    noise, outer, inner, slope, both, gain, rate = parameters
    serial = gain / -np.expm1(-2 * np.exp(rate)) * np.exp(-np.exp(rate) * np.abs(TIMES - TIMES[:, None]))
    own = inner + slope * np.outer(Z, Z) + both * (Z + Z[:, None]) + serial
    effects = outer * np.equal.outer(OUTER, OUTER) + own * np.equal.outer(INNER, INNER)
    return effects, effects[np.ix_(SEEN, SEEN)] + noise * np.eye(SEEN.sum())


@pytest.fixture(scope="module")
def filtered():
    begins = (2 - np.diff(INNER, prepend=-1) - np.diff(OUTER, prepend=-1)).astype(np.int8)
    loadings, y = np.column_stack([np.ones((14, 2)), Z, np.ones(14)]), np.where(SEEN, Y, np.nan)
    series = Series(begins, 2, loadings, np.diff(TIMES, prepend=0), y, y)
    return Filtered(series, VARIANCES.states(PARAMETERS), scoring=True)


def test_the_scores_are_the_slopes_of_the_likelihood(filtered):
    def loglik(parameters):
        return multivariate_normal(cov=dense(parameters)[1]).logpdf(Y[SEEN])

    slopes = [(loglik(PARAMETERS + step) - loglik(PARAMETERS - step)) / 2e-5 for step in np.eye(7) * 1e-5]
    assert filtered.information()[0, 1:] / VARIANCES.nudges(PARAMETERS) == pytest.approx(slopes, rel=1e-3)


def test_cross_products_are_those_of_generalised_least_squares(filtered):
    x = np.column_stack([np.ones(14), TIMES, Y])
    expected = x[SEEN].T @ np.linalg.solve(dense(PARAMETERS)[1], x[SEEN])
    assert filtered.cross_products(Matrix.of(x * [1, 1, 0])) == pytest.approx(expected, rel=1e-5)


def test_draws_have_the_mean_and_covariance_of_the_posterior(filtered):
    effects, observed = dense(PARAMETERS)
    gains = np.linalg.solve(observed, effects[SEEN]).T

    def draw(normals):
        """A draw is linear in its normal numbers, so unit vectors give its covariance exactly."""
        given = iter(normals)
        return filtered.draw(lambda places: np.array([next(given) for _ in places]))

    mean = draw(np.zeros(44))
    root = np.array([draw(unit) - mean for unit in np.eye(44)])
    assert mean == pytest.approx(gains @ Y[SEEN])
    assert root.T @ root == pytest.approx(effects - gains @ effects[SEEN])
