"""With no settings, imputed values match a hidden truth that is no straight line."""

import numpy as np
import pandas as pd
import pytest

import micefleet
from benchmarks.discovery import straight_table
from benchmarks.lifelike.laws import LAWS, SHAPES
from benchmarks.lifelike.trial import LIMIT


def completed(table, **settings):
    run = micefleet.impute(table, m=3, sweeps=5, **settings)
    return [run.complete(number) for number in range(run.m)]


@pytest.mark.parametrize("name", [law.__name__ for law in SHAPES])
def test_a_law_is_learnt(name):
    trial = LAWS[name](np.random.default_rng(7), 10_000)
    tables = completed(trial.table)
    assert all(abs(error) < LIMIT for error in trial.errors(tables).values()), trial.errors(tables)
    assert not trial.broken(tables)


@pytest.mark.parametrize("name", ["density", "two_modes", "rush_hours", "numbered_shops", "suppliers"])
def test_straight_lines_get_it_wrong(name):
    trial = LAWS[name](np.random.default_rng(7), 10_000)
    assert max(map(abs, trial.errors(completed(trial.table, discover=[])).values())) > LIMIT


def test_straight_lines_seldom_gain_a_shape_and_never_a_rule():
    runs = [
        micefleet.impute(straight_table(np.random.default_rng(seed), 400), m=1, sweeps=1)
        for seed in range(30)
    ]
    codes = [{note["code"] for note in column["notes"]} for run in runs for column in run.manifest["columns"]]
    assert sum("shapes" in each for each in codes) < 0.05 * 7 * len(runs)
    assert not any("rule" in each for each in codes)


@pytest.mark.parametrize("settings", [{}, {"discover": [], "analysis": {"formula": "y ~ arm"}}])
def test_a_clear_effect_among_more_columns_than_rows_is_not_shrunk(settings):
    effects = []
    for seed in range(6):
        rng, arm = np.random.default_rng(seed), np.arange(70) % 2
        table = pd.DataFrame(rng.normal(size=(70, 90))).add_prefix("w").assign(arm=arm)
        table["y"] = pd.Series(4 * arm + rng.normal(size=70)).mask(rng.random(70) < 0.4)
        effects.append(micefleet.impute(table, **settings).pool("y ~ arm").estimate["arm"])
    assert np.mean(effects) == pytest.approx(4, abs=0.3)


def test_a_category_that_two_numbers_decide_is_drawn_sharply():
    rng = np.random.default_rng(0)
    places, centres = rng.uniform(size=(4000, 2)), rng.uniform(size=(25, 2))
    truth = pd.Series(np.square(places[:, None] - centres).sum(axis=2).argmin(axis=1)).map("zone {}".format)
    hidden = rng.random(4000) < 0.1
    table = pd.DataFrame(places, columns=["east", "north"]).assign(zone=truth.mask(hidden))
    assert (completed(table)[0].zone == truth)[hidden].mean() > 0.85


def test_counts_and_a_straight_line_of_them_do_not_drive_each_other_up():
    rng = np.random.default_rng(3)
    need = rng.normal(size=3000)
    table = pd.DataFrame(
        {"bill": need + 0.3 * rng.normal(size=3000), "calls": rng.poisson(np.exp(1.2 * need))}
    )
    table = table.mask(rng.random(table.shape) < 0.35)
    for method in ("poisson", "negbin"):
        tables = completed(table, methods={"continuous": "norm", "count": method}, discover=[])
        assert max(each.calls.max() for each in tables) < 10 * table.calls.max()


def test_a_skewed_column_with_a_bent_mean_gets_its_logarithm():
    rng = np.random.default_rng(0)
    age = rng.uniform(18, 85, 5000).round()
    pay = pd.Series(rng.lognormal(8 - ((age - 50) / 30) ** 2, 0.4))
    gaps = rng.random(5000) < 0.4
    run = micefleet.impute(pd.DataFrame({"age": age, "pay": pay.mask(gaps)}), m=1)
    assert "log scale" in run.summary()
    errors = (np.log(run.complete(0).pay) - 8 + ((age - 50) / 30) ** 2)[gaps]
    assert (errors.mean(), errors.std()) == pytest.approx((0, 0.4), abs=0.03)


def test_an_interaction_with_gaps_on_both_sides_keeps_its_size():
    rng = np.random.default_rng(0)
    x, z, noise = rng.standard_normal((3, 30_000))
    table = pd.DataFrame({"x": x, "z": z, "y": 0.5 * (x + z + x * z) + noise})
    run = micefleet.impute(table.mask(rng.random(table.shape) < [0, 0.3, 0.3]), m=3)
    assert "drawn to suit the interaction in the model of y" in run.summary()
    assert run.pool("y ~ x * z").estimate["x:z"] == pytest.approx(0.5, abs=0.02)


def test_a_spread_is_found_wherever_a_mean_of_mere_noise_happens_to_point():
    for seed in range(25):
        rng = np.random.default_rng(seed)
        angle, other = rng.standard_normal((2, 3000))
        table = pd.DataFrame({"angle": angle, "other": other, "drag": angle**2 + rng.standard_normal(3000)})
        table["angle"] = table.angle.mask(gaps := rng.random(3000) < 0.3)
        drawn = micefleet.impute(table, m=2).complete(1)[gaps]
        assert drawn.drag.corr(drawn.angle**2) > 0.65, seed


def test_a_curve_does_not_run_away_where_many_gaps_lie_beyond_every_observed_row():
    rng = np.random.default_rng(0)
    age = rng.uniform(16, 95, 6000)
    pay = np.exp(3 + 0.6 * ((age.clip(max=65) - 40) / 25) ** 2 + 0.3 * rng.standard_normal(6000))
    table = pd.DataFrame({"age": age, "pay": np.where(age > 65, np.nan, pay)})
    for each in completed(table):
        assert each.pay[age > 80].mean() == pytest.approx(pay[age > 80].mean(), rel=0.2)
