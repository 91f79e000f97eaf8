"""Bounds, skip logic, derived columns, terms and deltas, each against a known truth."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import micefleet
from tests.tables import draws, hide, linear_table

BOTH = pytest.mark.parametrize("method", ["norm", "pmm"])


def test_bounded_draws_follow_the_truncated_normal():
    table = hide(linear_table(20_000)[["y"]])
    run = micefleet.impute(table, m=1, columns={"y": {"method": "norm", "bounds": [1.5, 3]}})
    mean, sd = run.audit().drawn.iloc[-1].values()
    truncated = stats.truncnorm((1.5 - mean) / sd, (3 - mean) / sd, mean, sd)
    assert stats.kstest(draws(run, table, "y")[0], truncated.cdf).pvalue > 0.001


@BOTH
@pytest.mark.parametrize("bounds", [[0, 2], [None, -1], [40, 41]])
def test_draws_keep_within_fixed_bounds_without_piling_up(method, bounds):
    table = hide(linear_table(2000))
    # For the gaps alone, since bounds that exclude nearly every observed value are refused.
    own = [
        None if each is None else f"where(gap, {each}, {far})"
        for each, far in zip(bounds, (-99, 99), strict=True)
    ]
    columns = {"y": {"method": method, "bounds": own, "exclude": ["gap"]}}
    drawn = draws(micefleet.impute(table.assign(gap=table.y.isna()), columns=columns), table, "y")
    assert (bounds[0] is None or drawn.min() >= bounds[0]) and drawn.max() <= bounds[1]
    assert pd.Series(drawn.ravel()).value_counts(normalize=True).iloc[0] < 0.15
    assert method == "norm" or bounds == [40, 41] or set(drawn.ravel()) <= set(table.y)


@BOTH
def test_a_bound_from_another_column_holds_whichever_is_missing(method):
    truth = linear_table(2000).assign(high=lambda t: t.y + t.z.abs() / 4).drop(columns="z")
    table = hide(truth, columns=["y", "high"])
    run = micefleet.impute(
        table, sweeps=5, methods={"continuous": method}, columns={"y": {"bounds": [None, "high"]}}
    )
    for number in range(run.m):
        assert (run.complete(number).eval("y < high")).all()


@pytest.mark.parametrize("method", ["norm", "pmm", "poisson"])
def test_bounded_counts_and_dates_are_legal(method):
    rng = np.random.default_rng(0)
    start = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=1500), unit="D")
    truth = pd.DataFrame(
        {
            "n": pd.array(rng.poisson(4, 1500), "Int64"),
            "start": start,
            "end": start + pd.to_timedelta(rng.poisson(1, 1500), unit="D"),
        }
    )
    table = hide(truth, columns=["n", "end"])
    columns = {
        "n": {"method": method, "bounds": [1.5, 6]},
        "end": {"method": "norm", "bounds": ["start", "2025-01-01"]},
    }
    run = micefleet.impute(table, sweeps=3, columns=columns)
    assert set(draws(run, table, "n").ravel()) == {2, 3, 4, 5, 6}
    assert (run.complete(0).end >= truth.start).all() and (run.complete(0).end.dt.hour == 0).all()


def smokers(rows=6000, otherwise=np.nan):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(rows)
    smokes, habit = x + rng.logistic(size=rows) > 0.5, rng.standard_normal(rows)
    packs = np.where(smokes, 5 + x / 2 + 0.7 * habit, otherwise)
    years = np.where(smokes, 20 + 3 * habit + rng.standard_normal(rows), otherwise)
    truth = pd.DataFrame({"packs": packs, "years": years, "x": x, "smoker": np.where(smokes, "yes", "no")})
    table = hide(truth, 0.15, columns=["packs", "years", "smoker"])
    table.loc[rng.random(rows) < 0.2, ["smoker", "packs", "years"]] = None
    return truth, table


@pytest.mark.parametrize("otherwise", [None, 0])
def test_skip_logic_follows_the_current_gate(otherwise):
    truth, table = smokers(otherwise=np.nan if otherwise is None else 0)
    rule = {"only_where": 'smoker == "yes"', "otherwise": otherwise}
    run = micefleet.impute(table, sweeps=8, columns={"packs": rule, "years": rule})
    blank = table[["smoker", "packs", "years"]].isna().all(axis=1)
    for number in range(run.m):
        completed = run.complete(number)
        assert ((completed.packs > 0) == (completed.smoker == "yes")).all()
        assert completed.packs.isna().any() == (otherwise is None)
        drawn = completed[blank & (completed.smoker == "yes")]
        assert drawn.years.mean() == pytest.approx(20, abs=0.7)
        assert drawn.years.corr(drawn.packs) == pytest.approx(
            truth.query("smoker == 'yes'")[["years", "packs"]].corr().iloc[0, 1], abs=0.1
        )
    assert run.audit(column="smoker").predictors[0] == ["x"]
    share = np.mean([(run.complete(number).smoker == "yes").mean() for number in range(run.m)])
    assert share == pytest.approx((truth.smoker == "yes").mean(), abs=0.012)
    assert ("outside only_where" in run.summary()) == (otherwise is None)


def test_a_numeric_gate_is_restricted_by_an_observed_answer():
    rng = np.random.default_rng(0)
    age = rng.integers(5, 80, 2000)
    table = hide(
        pd.DataFrame(
            {"age": age, "hours": pd.Series(rng.integers(1, 60, 2000), dtype="Int16").where(age >= 70)}
        ),
        columns=["age", "hours"],
    )
    completed = micefleet.impute(table, sweeps=3, columns={"hours": {"only_where": "age >= 70"}}).complete(0)
    assert (completed.hours.notna() == (completed.age >= 70)).all() and completed.hours.dtype == "Int16"


def bodies():
    rng = np.random.default_rng(0)
    height = rng.normal(1.7, 0.1, 3000)
    truth = pd.DataFrame({"height": height, "weight": 45 * height + rng.normal(0, 9, 3000)})
    truth["bmi"] = truth.weight / truth.height**2
    return truth.assign(sbp=90 + truth.bmi + rng.normal(0, 4, 3000))


@BOTH
@pytest.mark.parametrize("recorded", ["with its sources", "never", "by itself"])
def test_a_derived_column_is_true_in_every_row(method, recorded):
    table = hide(bodies(), 0.2, columns=["height", "weight", "sbp", "bmi"])
    if recorded != "by itself":
        table["bmi"] = table.weight / table.height**2 if recorded == "with its sources" else np.nan
    run = micefleet.impute(
        table, sweeps=5, methods={"continuous": method}, columns={"bmi": {"derive": "weight / height ** 2"}}
    )
    completed = run.complete(1)
    np.testing.assert_allclose(completed.bmi, completed.weight / completed.height**2, rtol=1e-8)
    assert (
        "bmi" not in run.audit(column="weight").predictors[0]
        and "bmi" in run.audit(column="sbp").predictors[0]
    )
    assert run.pool("sbp ~ bmi").estimate["bmi"] == pytest.approx(1, abs=0.08)


def test_bounds_on_a_derived_column_restrict_its_sources():
    table = hide(bodies(), columns=["weight"]).assign(bmi=np.nan, heavy=None)
    columns = {
        "bmi": {"derive": "weight / height ** 2", "bounds": [24, 30]},
        "heavy": {"derive": "bmi > 27", "levels": ["no", "yes"]},
    }
    completed = micefleet.impute(table, sweeps=2, columns=columns).complete(0)
    assert completed.bmi[table.weight.isna()].between(24, 30).all()
    assert ((completed.heavy == "yes") == (completed.bmi > 27)).all()


@pytest.mark.parametrize("term", ["I(x ** 2)", "bs(x, df=5)", "poly(x, 2)"])
def test_terms_let_a_model_follow_a_curve(term):
    truth = linear_table(4000).assign(y=lambda t: t.y + t.x**2)
    table = hide(truth)
    run = micefleet.impute(table, columns={"y": {"method": "norm", "predictors": [".", term]}})
    assert run.audit().fitted[0]["sigma"] == pytest.approx(0.5, rel=0.05) and not run.audit().fallback.any()


def test_terms_follow_the_current_values():
    table = hide(linear_table(500), columns=["x", "z", "y"])
    run = micefleet.impute(table, m=1, sweeps=2, columns={"y": {"predictors": ["x:z"]}})
    rows = run.complete(0)[table.y.notna()]
    assert run.audit(sweep=2, column="y").fitted[0]["x:z"] == pytest.approx(
        np.polyfit(rows.x * rows.z, rows.y, 1)[0], abs=1e-5
    )


def test_predictors_can_be_excluded_or_selected():
    table = hide(linear_table())
    assert micefleet.impute(table, columns={"y": {"exclude": ["x"]}}).audit().predictors[0] == ["z"]
    assert micefleet.impute(table, max_predictors=1).audit().predictors[0] == ["x"]
    assert micefleet.impute(table, columns={"y": {"predictors": []}}).audit().predictors[0] == []


@pytest.mark.parametrize(
    ("family", "method", "binary"),
    [("gaussian", "pmm", False), ("gaussian", "norm", True), ("binomial", "norm", False)],
)
def test_declaring_the_analysis_removes_most_of_an_interactions_bias(family, method, binary):
    truth, rng = linear_table(20_000), np.random.default_rng(7)
    if binary:
        truth["z"] = (truth.z > 0) * 1.0
    signal = (truth.x + truth.z) / 2 + truth.x * truth.z
    truth["y"] = (
        signal + rng.standard_normal(20_000)
        if family == "gaussian"
        else (signal + rng.logistic(size=20_000) > 0) * 1.0
    )
    table, formula = hide(truth, columns=["x", "z"]), "y ~ x * z"
    settings = {"m": 3, "sweeps": 10, "methods": {"continuous": method}}
    with pytest.warns(micefleet.PoolingWarning, match="x:z"):
        plain = micefleet.impute(table, discover=[], **settings).pool(formula, family).estimate["x:z"]
    with warnings.catch_warnings():
        warnings.simplefilter("error", micefleet.PoolingWarning)
        run = micefleet.impute(table, analysis={"formula": formula, "family": family}, **settings)
        declared = run.pool(formula, family).estimate["x:z"]
    assert abs(declared - 1) < 0.2 * abs(plain - 1)


@BOTH
def test_held_out_rows_are_filled_but_shape_nothing(method):
    table = hide(linear_table().assign(test=np.arange(600) >= 400), columns=["z", "y"])
    changed = table.assign(y=table.y + 100 * table.test)
    one, other = (
        micefleet.impute(each, sweeps=3, fit_where="not test", methods={"continuous": method}).complete(0)
        for each in (table, changed)
    )
    pd.testing.assert_frame_equal(one[:400], other[:400])
    assert not one.isna().any().any()


def test_cells_can_be_imputed_although_observed():
    truth = linear_table()
    table = truth.assign(y=truth.y.mask(truth.index % 5 == 0, 999))
    completed = micefleet.impute(table, columns={"y": {"reimpute": "y > 100"}}).complete(0)
    assert completed.y[table.y != 999].equals(truth.y[table.y != 999]) and completed.y.corr(truth.y) > 0.9


@pytest.mark.parametrize(("method", "whole"), [("norm", False), ("pmm", False), ("pmm", True)])
def test_a_delta_shifts_values(method, whole):
    table = hide(linear_table(8000).assign(y=lambda t: (3 * t.y).round() if whole else t.y))
    shifted, plain = (
        draws(micefleet.impute(table, columns={"y": {"method": method, "delta": delta}}), table, "y")
        for delta in (0.4, 0)
    )
    assert (shifted - plain).mean() == pytest.approx(0.4, abs=0.02)
    assert (shifted % 1 == 0).all() == whole


def test_a_delta_shifts_log_odds():
    table = hide(pd.DataFrame({"y": np.arange(40_000) % 4 == 0}).convert_dtypes())
    assert draws(
        micefleet.impute(table, columns={"y": {"delta": np.log(3)}}), table, "y"
    ).mean() == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize(("noise", "needed"), [(0.2, True), (3, False)])
def test_rows_that_miss_both_columns_of_a_close_interaction_need_more_sweeps(noise, needed):
    truth = linear_table(5000)
    truth["y"] = truth.x + truth.z + truth.x * truth.z + np.random.default_rng(1).normal(0, noise, 5000)
    run = micefleet.impute(
        hide(truth, 0.5, columns=["x", "z"]), m=1, sweeps=10, analysis={"formula": "y ~ x * z"}
    )
    assert any("miss both" in finding.message for finding in run.diagnostics().findings) == needed
