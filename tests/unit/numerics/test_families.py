from functools import partial

import numpy as np
import pytest

from micefleet.numerics import families
from micefleet.numerics.matrix import Matrix
from micefleet.numerics.newton import likelihood_sums, maximise

LEVEL_FAMILIES = [
    families.Binomial(2),
    families.Multinomial(4),
    families.ProportionalOdds(4),
    families.AdjacentCategory(4),
    families.ContinuationRatio(4),
]
FAMILIES = [*LEVEL_FAMILIES, families.Poisson(), families.NegativeBinomial()]


def problem(family, rows=400):
    rng = np.random.default_rng(1)
    matrix = Matrix.of(np.column_stack([np.ones(rows), rng.standard_normal((rows, 2))]))
    y = rng.integers(0, getattr(family, "levels", 9), rows)
    margin = np.bincount(y) if family in LEVEL_FAMILIES else np.array([y.mean(), y.var()])
    return matrix, y, family.start(3, margin.astype(float))


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_derivatives_match_finite_differences(family):
    matrix, y, start = problem(family)
    at = start + 0.1 * np.random.default_rng(2).standard_normal(len(start))
    sums = partial(likelihood_sums, family, matrix, y, curvature=True)
    pairs = [(sums(at + step), sums(at - step)) for step in 1e-5 * np.eye(len(at))]
    gradient = np.array([(up.loglik - down.loglik) / 2e-5 for up, down in pairs])
    hessian = np.array([(down.gradient - up.gradient) / 2e-5 for up, down in pairs])
    # The negative binomial leaves out mixed derivatives, which are zero on average.
    exact = slice(-1 if isinstance(family, families.NegativeBinomial) else None)
    np.testing.assert_allclose(sums(at).hessian.diagonal(), hessian.diagonal(), atol=1e-4)
    np.testing.assert_allclose(sums(at).gradient, gradient, atol=1e-5)
    np.testing.assert_allclose(sums(at).hessian[exact, exact], hessian[exact, exact], atol=1e-4)


@pytest.mark.parametrize("family", LEVEL_FAMILIES, ids=repr)
def test_probabilities_agree_with_the_likelihood_and_the_null_model(family):
    matrix, y, start = problem(family)

    def chances(parameters):
        coefficients, extras = family.split(parameters)
        return family.probabilities(matrix.scores(coefficients), extras)

    np.testing.assert_allclose(chances(start)[:, 0], np.bincount(y) / len(y))
    loglik = likelihood_sums(family, matrix, y, start + 0.2, True).loglik
    assert np.log(chances(start + 0.2)[y, np.arange(len(y))]).sum() == pytest.approx(loglik)


def test_drawn_thresholds_stay_in_order():
    family, thresholds = families.ProportionalOdds(5), np.array([-6, -0.1, 0, 2.0])
    drawn = family.displace(thresholds, np.array([9, 0.3, -0.3, -4]), np.array([1, 470, 30, 380, 119.0]))
    assert (np.diff(drawn) > 0).all() and drawn[2] == pytest.approx(-0.3)


def test_a_prior_keeps_a_separated_fit_finite():
    x = np.linspace(-2, 2, 100)
    sums = partial(likelihood_sums, families.Binomial(), Matrix.of(np.column_stack([x**0, x])), x > 0)
    optimum = maximise(families.Binomial(), sums, np.zeros(2), tolerance=1e-6, slope_precision=0.16)
    assert optimum.converged and 4 < optimum.parameters[1] < 12
