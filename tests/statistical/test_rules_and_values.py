"""A rule that is found must not make the values under it worse."""

import numpy as np
import pandas as pd
import pytest

import micefleet
from tests.statistical.test_exact_rules import rules_of


def imputed(full, rng, **shares):
    table = full.assign(**{name: full[name].mask(rng.random(len(full)) < p) for name, p in shares.items()})
    run = micefleet.impute(table, m=3, sweeps=5)
    return table, rules_of(run), [run.complete(number) for number in range(run.m)]


def test_a_season_is_drawn_from_its_games_and_its_hits_as_a_share_of_its_tries():
    rng = np.random.default_rng(0)
    games, skill = rng.integers(20, 160, 600), rng.uniform(0.05, 0.95, 600)
    tries = rng.poisson(games)
    full = pd.DataFrame({"games": games, "tries": tries, "career": tries + rng.geometric(1 / 500, 600)})
    full = full.assign(skill=skill, hits=rng.binomial(tries, skill))
    table = full.assign(**{name: full[name].mask(rng.random(600) < 0.2) for name in ("tries", "hits")})
    run = micefleet.impute(table, m=1, sweeps=1)
    assert {"tries <= career", "hits <= tries"} <= set(rules_of(run))
    assert {name for name in run.audit().column if "/" in name} == {"hits / tries"}


def test_the_share_of_a_large_amount_is_not_taken_from_a_small_one():
    rng = np.random.default_rng(0)
    tries = np.ceil(np.exp(rng.uniform(0, 6.5, 500))).astype(int)
    full = pd.DataFrame({"tries": tries, "hits": rng.binomial(tries, 0.5)})
    table, rules, completed = imputed(full, rng, hits=0.3)
    assert rules == ["hits <= tries"]
    shares = pd.concat(each.hits / each.tries for each in completed)[table.hits.isna() & (tries > 200)]
    # The true shares have a standard deviation of 0.03 there.
    assert (shares - 0.5).abs().max() < 0.15


def test_a_large_amount_takes_no_spike_that_only_small_ones_have():
    rng = np.random.default_rng(0)
    tries, strain = np.ceil(np.exp(rng.uniform(0, 6.5, 1500))).astype(int), rng.standard_normal(1500)
    hits = np.where((tries < 20) & (3 * strain > rng.logistic(size=1500)), tries, rng.binomial(tries, 0.5))
    gaps = rng.random(1500) < 0.2
    strain[gaps & (tries > 200)] += 12
    table = pd.DataFrame({"tries": tries, "strain": strain, "hits": np.where(gaps, np.nan, hits)})
    run = micefleet.impute(table, m=3, sweeps=2)
    assert max((run.complete(number).hits / tries)[tries > 200].max() for number in range(3)) < 0.8


def test_a_step_that_is_left_no_rows_is_not_fitted_again():
    rng = np.random.default_rng(0)
    tries = rng.integers(1, 400, 800)
    full = pd.DataFrame({"tries": tries, "hits": rng.binomial(tries, 0.7), "age": rng.normal(size=800)})
    run = micefleet.impute(full.assign(hits=full.hits.mask(rng.random(800) < 0.2), age=full.age[100:]), m=3)
    own, share = (run.audit(chain=0, column=name).query("sweep > 0") for name in ("hits", "hits / tries"))
    assert not own.cells.any() and len(set(map(str, own.drawn))) == 1
    assert share.cells.all() and len(set(map(str, share.drawn))) == len(share)
    assert run.diagnostics().converged


def assert_like_the_truth(full, completed):
    for each in completed:
        beyond = np.maximum(each - full.max(), full.min() - each) / (full.max() - full.min())
        assert (beyond < 1.5).all().all()
        assert (each.std() / full.std()).between(0.85, 1.15).all()


@pytest.mark.parametrize("seed", [0, 1])
def test_two_ratios_of_one_price_keep_the_size_of_a_house_real(seed):
    rng = np.random.default_rng(seed)
    feet = rng.integers(700, 4000, 900)
    paid = (feet * rng.uniform(40, 140, 900)).round(-1)
    asked = (paid * rng.uniform(0.8, 1.1, 900)).round(-2)
    ratios = {"per_foot": (paid / feet).round(2), "percent": (100 * paid / asked).round(2)}
    full = pd.DataFrame({"feet": feet, "asked": asked, "paid": paid, **ratios})
    _, rules, completed = imputed(full, rng, feet=0.3, per_foot=0.3, paid=0.3)
    assert len([rule for rule in rules if "==" in rule]) == 2
    assert_like_the_truth(full, completed)


@pytest.mark.parametrize(
    "formulas",
    [
        "p = b + c; q = b / a; r = b / p; s = r / b",
        "p = c * a; q = b - p; r = b * p",
        "p = c - a; q = b / a; r = p * a; s = r - b",
        "p = c / b; q = b + c; r = c * p",
        "p = c * b; q = c * a; r = p + q; s = q / b",
    ],
)
def test_equations_that_share_columns_leave_no_gap_and_no_wild_value(formulas):
    rng = np.random.default_rng(0)
    full = pd.DataFrame(np.exp(rng.normal([2, 3.5, 5], 0.3, (1200, 3))).round(1), columns=list("abc"))
    for formula in formulas.split("; "):
        full = full.eval(formula).round(3)
    assert_like_the_truth(full, imputed(full, rng, **dict.fromkeys(full, 0.25))[2])


def test_a_difference_holds_to_its_last_digit_beside_whole_numbers():
    rng = np.random.default_rng(0)
    full = pd.DataFrame({"quota": rng.integers(5, 95, 900), "sold": rng.gamma(4, 5, 900).round(1)})
    full = full.assign(short=(full.quota - full.sold).round(1))
    for each in imputed(full, rng, quota=0.3, sold=0.3, short=0.3)[2]:
        np.testing.assert_allclose(each.short, each.quota - each.sold, atol=1e-6)


def test_a_column_that_cancels_in_a_declared_equation_is_not_solved_for():
    rng = np.random.default_rng(0)
    full = pd.DataFrame(rng.uniform(10, 90, (600, 2)), columns=["rate", "people"])
    full = full.eval("cases = rate * people").eval("tenth = people / 10")
    gaps = rng.random(600) < 0.3
    table = full.assign(rate=full.rate.mask(gaps), cases=full.cases.mask(gaps))
    columns = {"cases": {"derive": "rate * people"}, "tenth": {"derive": "cases / rate / 10"}}
    rates = micefleet.impute(table, m=1, sweeps=3, columns=columns).complete(0).rate[table.rate.isna()]
    assert rates.between(5, 95).all()
    assert rates.std() == pytest.approx(full.rate.std(), rel=0.2)


def test_the_day_of_the_month_is_no_exact_sum():
    days = pd.date_range("2001-01-01", periods=1500)
    full = pd.DataFrame({"month": days.month, "of_year": days.dayofyear, "of_month": days.day})
    _, rules, _ = imputed(full, np.random.default_rng(0), of_month=0.2)
    assert not [rule for rule in rules if "==" in rule]
