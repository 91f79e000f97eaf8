import numpy as np
import pandas as pd
import pytest

import micefleet
from benchmarks.convergence import slow_pair, well_mixed


def slow_pairs(table, **settings):
    return micefleet.impute(table, m=1, sweeps=1, **settings)._stored.plan.slow_pairs


def test_a_slow_pair_needs_more_sweeps_the_surer_its_link():
    few, many = slow_pairs(slow_pair(1_000, 0)), slow_pairs(slow_pair(50_000, 0))
    assert (few["x"].partner, few["y"].partner, few["x"].share) == ("y", "x", pytest.approx(20 / 510))
    assert 80 < few["x"].sweeps < many["x"].sweeps <= 160


@pytest.mark.parametrize(
    "change",
    [lambda y: 1e9 - 1e6 * y, lambda y: y.gt(0).where(y.notna()).astype("boolean")],
    ids=["other units", "binary"],
)
def test_a_link_is_found_in_other_forms(change):
    table = slow_pair(4_000, 0)
    assert slow_pairs(table.assign(y=change(table.y)))["y"].sweeps > 10


def test_unrelated_columns_are_not_held_up():
    table = slow_pair(4_000, 0)
    noise = np.random.default_rng(1).standard_normal(len(table))
    assert not slow_pairs(table.assign(y=noise + 0 * table.y))


def test_columns_that_are_never_observed_together_are_not_held_up():
    table = slow_pair(4_000, 0)
    assert not slow_pairs(table.assign(y=table.y.where(table.x.isna())))


def test_many_gaps_at_random_are_not_slow():
    assert not slow_pairs(well_mixed(5_000, 4, 0.7, 0))


@pytest.mark.parametrize("options", [{"exclude": ["x"]}, {"method": "sample"}])
def test_a_pair_that_does_not_predict_both_ways_is_not_slow(options):
    assert not slow_pairs(slow_pair(1_000, 0), columns={"y": options})


def test_the_finding_names_the_partner_and_the_sweeps():
    run = micefleet.impute(slow_pair(1_000, 0), m=1, sweeps=10)
    message = next(each.message for each in run.diagnostics().findings if each.code == "not_converged")
    needed = run._stored.plan.slow_pairs["x"].sweeps
    assert f"only 3.9% of its observed rows also have 'y', so their link takes at least {needed}" in message
    assert "coefficient y" in run.report()


@pytest.mark.parametrize(
    ("others", "settings"),
    [
        ({"x": np.nan, "y": np.nan}, {"columns": {name: {"only_where": "used"} for name in "xy"}}),
        ({"x": 0, "y": 0}, {"columns": {name: {"only_where": "used", "otherwise": 0} for name in "xy"}}),
        ({"x": 1, "y": 1}, {"fit_where": "used"}),
    ],
    ids=["closed gate", "closed gate with a value", "held out"],
)
def test_rows_that_no_model_learns_from_do_not_hide_a_slow_pair(others, settings):
    rest = pd.DataFrame(others | {"used": False}, index=range(1_000))
    table = pd.concat([slow_pair(1_000, 0).assign(used=True), rest], ignore_index=True)
    plan = micefleet.impute(table, m=1, sweeps=1, **settings)._stored.plan
    assert plan.slow_pairs["x"].sweeps == pytest.approx(slow_pairs(slow_pair(1_000, 0))["x"].sweeps, abs=2)
    assert plan.steps["x"].target.overlap <= 0.04


def test_rare_levels_that_coincide_by_chance_are_no_link():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(np.where(rng.random((3_000, 30)) < 0.05, "yes", "no"))
    assert not slow_pairs(table.mask(rng.random(table.shape) < 0.9))
