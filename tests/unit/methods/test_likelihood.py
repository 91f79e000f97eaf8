"""Where fits by Newton's method start, and the Hessians that their draws rest on."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import micefleet
from micefleet.methods import likelihood
from tests.tables import hide


@pytest.fixture
def fits(monkeypatch):
    """Of each fit: its optimum, and its standard errors over those from the Hessian of all rows."""
    seen, fit = [], likelihood.LikelihoodMethod._optimum

    def noted(self, training, draw, *counts):
        optimum = fit(self, training, draw, *counts)
        exact = training.total(
            partial(likelihood._block_sums, self.family(draw), draw, optimum.parameters, True)
        )
        ratios = optimum.factor.inverse().diagonal() / np.linalg.inv(exact.hessian).diagonal()
        seen.append((optimum, np.sqrt(ratios)))
        return optimum

    monkeypatch.setattr(likelihood.LikelihoodMethod, "_optimum", noted)
    return seen


def table_of(rows, gappy, slope=1.0):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((rows, 5)), columns=list("abcdx"))
    table["y"] = 1.0 * (slope * table.a + 0.2 * table.x + rng.logistic(size=rows) > 0)
    return hide(table, columns=["y"]).pipe(hide, 0.4, 2, columns=gappy)


@pytest.mark.parametrize(("gappy", "sampled"), [([], [True, False, False]), (["x"], [True, True, False])])
def test_a_samples_hessian_serves_only_while_predictors_hold_starting_values(fits, gappy, sampled):
    micefleet.impute(table_of(120_000, gappy), m=1, sweeps=2, discover=[])
    assert [optimum.sampled for optimum, _ in fits] == sampled
    assert fits[1][1] == pytest.approx(1, abs=0.05)
    assert fits[2][1] == pytest.approx(1, abs=0.005)


def test_a_fit_with_more_predictors_goes_on_from_the_starts(fits):
    micefleet.impute(table_of(3_000, ["x"], slope=5), m=1, sweeps=1, discover=[])
    (start, _), (first, _) = fits
    assert len(start.parameters) < len(first.parameters)
    assert first.passes < start.passes - 2
