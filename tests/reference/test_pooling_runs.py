"""Pooling from a real store, against statsmodels on the tables that it gives back."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from formulaic import model_matrix

import micefleet
from micefleet.demo import clinic_table, payroll_table


@pytest.fixture(scope="module")
def run():
    random, table = np.random.default_rng(0), clinic_table(6000)
    table["urban"], table["ward"] = random.integers(0, 2, 6000), pd.Categorical(random.integers(0, 2, 6000))
    table["packs"] = pd.Series(random.gamma(2, size=6000)).where(table.smoker == "yes")
    return micefleet.impute(table, m=2, sweeps=2, columns={"packs": {"only_where": "smoker == 'yes'"}})


def least_squares(formula):
    def fit(table):
        outcome, design = map(pd.DataFrame, model_matrix(formula, table))
        return sm.OLS(outcome.iloc[:, 0], design).fit()

    return fit


@pytest.mark.filterwarnings("error::micefleet.PoolingWarning")
def test_main_effects_match_and_draw_no_warning(run):
    formula = "sbp ~ center(age) + bmi + C(pain, Treatment('mild')) + smoker + urban + ward"
    pd.testing.assert_frame_equal(run.pool(formula), run.analyze(least_squares(formula)), rtol=1e-6)


def test_a_square_that_was_found_is_not_reported_as_ignored():
    table, formula = payroll_table()[["age", "pay"]], "pay ~ age + I(age**2)"
    assert micefleet.impute(table).pool(formula).attrs["ignored_terms"] == []
    with pytest.warns(micefleet.PoolingWarning, match="ignored I"):
        micefleet.impute(table, discover=[]).pool(formula)


def test_skip_logic_and_an_ignored_interaction_are_reported(run):
    formula = "sbp ~ packs + age * bmi"
    with pytest.warns(micefleet.PoolingWarning) as caught:
        pooled = run.pool(formula)
    pd.testing.assert_frame_equal(pooled, run.analyze(least_squares(formula)), rtol=1e-6)
    assert len(caught) == 2
    assert "age:bmi" in pooled.attrs["ignored_terms"]
    assert pooled.attrs["rows_left_out"] == [(run.complete(at).smoker == "no").sum() for at in range(2)]
