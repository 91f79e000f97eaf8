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


def test_a_season_follows_its_own_games_and_not_its_share_of_a_career():
    rng = np.random.default_rng(0)
    games = rng.integers(20, 160, 600)
    season = rng.poisson(games)
    full = pd.DataFrame({"games": games, "season": season, "career": season + rng.geometric(1 / 500, 600)})
    table, rules, completed = imputed(full, rng, season=0.3)
    assert "season <= career" in rules
    errors = pd.concat(each.season - full.season for each in completed)[table.season.isna()]
    # Two draws from the true law differ by 13, as a root mean square.
    assert np.sqrt(np.mean(errors**2)) < 16


def test_the_share_of_a_large_amount_is_not_taken_from_a_small_one():
    rng = np.random.default_rng(0)
    tries = np.ceil(np.exp(rng.uniform(0, 6.5, 500))).astype(int)
    full = pd.DataFrame({"tries": tries, "hits": rng.binomial(tries, 0.5)})
    table, rules, completed = imputed(full, rng, hits=0.3)
    assert rules == ["hits <= tries"]
    shares = pd.concat(each.hits / each.tries for each in completed)[table.hits.isna() & (tries > 200)]
    # The true shares have a standard deviation of 0.03 there.
    assert (shares - 0.5).abs().max() < 0.15


def houses(rng):
    feet = rng.integers(700, 4000, 900)
    paid = (feet * rng.uniform(40, 140, 900)).round(-1)
    asked = (paid * rng.uniform(0.8, 1.1, 900)).round(-2)
    ratios = {"per_foot": (paid / feet).round(2), "percent": (100 * paid / asked).round(2)}
    return pd.DataFrame({"feet": feet, "asked": asked, "paid": paid + 0.0, **ratios})


def test_two_ratios_are_written_so_that_no_column_cancels():
    rng = np.random.default_rng(0)
    full = houses(rng)
    _, rules, completed = imputed(full, rng, feet=0.3, per_foot=0.3, paid=0.3)
    assert [len(set(rule.split()) & set(full)) for rule in rules] == [3, 3]
    assert all(each.feet.between(350, 8000).all() for each in completed)


def test_a_column_that_cancels_in_a_declared_equation_is_not_solved_for():
    rng = np.random.default_rng(0)
    full = pd.DataFrame(rng.uniform(10, 90, (600, 2)), columns=["rate", "people"])
    full = full.eval("cases = rate * people").eval("tenth = people / 10")
    table = full.mask(pd.DataFrame(dict.fromkeys(["rate", "cases"], rng.random(600) < 0.3)), axis=0).fillna(
        full[["people", "tenth"]]
    )
    columns = {"cases": {"derive": "rate * people"}, "tenth": {"derive": "cases / rate / 10"}}
    rates = micefleet.impute(table, m=1, sweeps=3, columns=columns).complete(0).rate[table.rate.isna()]
    assert rates.between(5, 95).all()
    assert rates.std() == pytest.approx(full.rate.std(), rel=0.2)


def test_the_day_of_the_month_is_no_exact_sum():
    days = pd.date_range("2001-01-01", periods=1500)
    full = pd.DataFrame({"month": days.month, "of_year": days.dayofyear, "of_month": days.day})
    _, rules, _ = imputed(full, np.random.default_rng(0), of_month=0.2)
    assert not [rule for rule in rules if "==" in rule]


def test_a_draw_does_not_make_a_level_common_where_it_never_occurs():
    rng = np.random.default_rng(0)
    size = np.exp(rng.uniform(0, 7, 900))
    full = pd.DataFrame({"size": size, "empty": rng.random(900) < 0.5 * (size < 3), "bulk": size**2})
    table = full.assign(empty=full["empty"].astype("boolean").mask(rng.random(900) < 0.3))
    run = micefleet.impute(table, m=20, sweeps=1, discover=[])
    large = table["empty"].isna() & (size > 100)
    assert max(run.complete(number)["empty"][large].mean() for number in range(20)) < 0.1
